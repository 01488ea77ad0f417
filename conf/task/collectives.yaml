# @package _global_
# Time this run's collectives, or collectives.sizes=1K..1G. It builds no model.
task: collectives
checkpoint:
  on_stop: false  # it would start again from the beginning, so a time limit does not requeue it
