# @package _global_
# This machine's CPU. The real backends run over Gloo, with a process in place of each GPU.
defaults:
  - override /precision: fp32
hw:
  device: cpu
  gpus: 1
  precisions: [fp32, bf16, fp8, fp8_delayed, fp8_rowwise, mxfp8, mxfp4]  # the narrow kinds are emulated
  env:
    # Keeps the ranks off any GPU that the machine has.
    CUDA_VISIBLE_DEVICES: ""
