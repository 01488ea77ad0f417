# @package _global_
# AMD Instinct MI325X.
# Figures: AMD-AGI/Primus@fd1eeab (examples/hardware_configs).
defaults:
  - /hw/vendor/amd
  - _self_
hw:
  product: MI325X
  arch: gfx942
  memory_gib: 256
  compute_units: 304
  memory_tb_s: 6.0
  link_gb_s: 448
  bf16_tflops: 1307
  fp8_tflops: 2614
  precisions: [fp32, bf16, fp8, fp8_delayed, fp8_rowwise]
