# @package _global_
# Run rank 0 of the job on one device, with the other ranks simulated, to measure peak memory and compute time.
task: measure
