# @package _global_
task: roll_call
