# @package _global_
# Train the model.
task: train
