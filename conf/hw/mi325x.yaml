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
  memory_tb_s: 6.0
  link_gb_s: 448
  bf16_tflops: 1307
  fp8_tflops: 2614
  precisions: [fp32, bf16, fp8, fp8_rowwise]
  env:
    # AMD's guide recommends these for faster attention on gfx942.
    PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32: "1"
    NVTE_CK_IS_V3_ATOMIC_FP32: "1"
