# @package _global_
# Mean squared error of the predicted velocity: a video model's default.
objective: flow_matching
