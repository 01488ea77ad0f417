# @package _global_
# Write a video for each prompt, with the weights of checkpoint.init_from.
task: generate
