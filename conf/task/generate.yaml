# @package _global_
# Write an answer or a video for each prompt, with the weights of checkpoint.init_from.
task: generate
checkpoint:
  on_stop: false  # the task cannot resume part-way, so a time limit does not requeue it
