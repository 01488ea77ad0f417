# @package _global_
# Time the collectives that this run would use, or those of collectives.sizes=1K..1G. It builds no model.
task: collectives
checkpoint:
  on_stop: false  # the task cannot resume part-way, so a time limit does not requeue it
