# @package _global_
# Estimate memory, communication and speed. It needs no GPU, and starts nothing.
task: plan
