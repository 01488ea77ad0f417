# @package _global_
# NVIDIA H200 SXM.
# Figures: TorchTitan's get_peak_flops and NVIDIA's data sheet.
defaults:
  - /hw/vendor/nvidia
  - _self_
hw:
  product: H200$
  arch: sm90
  memory_gib: 140.4  # what the driver reports of its "141 GB"
  memory_tb_s: 4.8
  link_gb_s: 450
  bf16_tflops: 989
  fp8_tflops: 1979
  precisions: [fp32, bf16, fp8, fp8_delayed, fp8_rowwise]
