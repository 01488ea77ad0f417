# Bandwidth by message size, inside a node and across the network. `report` plots each operation.
overrides:
  - task=collectives
  - launcher=slurm
  - collectives.sizes=1M..1G
  - nodes=1,2,4,8
