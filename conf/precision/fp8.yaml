# FP8 linear layers with one scale per tensor, and FSDP gathers their weights in FP8.
scaling: tensorwise
all_gather: true
