# Wan 2.2 TI2V 5B on one node and on two. Choose the GPU with hw=NAME.
overrides:
  - model=wan2.2_ti2v_5b
  - launcher=slurm
  - nodes=1,2
