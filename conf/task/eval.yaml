# @package _global_
# Score the weights of checkpoint.init_from on all of data.path, and train nothing.
task: eval
checkpoint:
  on_stop: false  # the task cannot resume part-way, so a time limit does not requeue it
