# @package _global_
# AMD Instinct MI350X.
# Figures: AMD-AGI/Primus@fd1eeab (examples/hardware_configs) and pytorch/torchtitan#4779; FP8 is taken as twice BF16.
defaults:
  - /hw/vendor/amd
  - _self_
hw:
  product: MI350X
  arch: gfx950
  memory_gib: 288
  compute_units: 256
  memory_tb_s: 8.0
  link_gb_s: 537.6
  bf16_tflops: 2300
  fp8_tflops: 4600
  precisions: [fp32, bf16, fp8, fp8_delayed, fp8_rowwise, mxfp8, mxfp4]
  env:
    PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32: "0"  # faster on gfx950, says Primus-Turbo's source
