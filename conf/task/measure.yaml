# @package _global_
# Run rank 0 of the job on one device, with the other ranks mirrored: its peak memory and compute time.
task: measure
