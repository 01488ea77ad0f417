# @package _global_
# Check every node, and name any that is slow or broken. It builds no model.
task: preflight
train:
  timeout_seconds: 180  # for one check, so that a dead link does not hold the nodes for long
checkpoint:
  on_stop: false  # the task cannot resume part-way, so a time limit does not requeue it
