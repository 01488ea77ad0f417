# The same work per GPU on more nodes. `report` gives the scaling efficiency.
overrides:
  - model=llama3_8b
  - launcher=slurm
  - train.steps=30
  - nodes=1,2,4,8
