# @package _global_
# AMD Instinct MI300X.
# Figures: AMD-AGI/Primus@fd1eeab (examples/hardware_configs).
defaults:
  - /hw/vendor/amd
  - _self_
hw:
  product: MI300X
  arch: gfx942
  memory_gib: 192
  compute_units: 304
  memory_tb_s: 5.3
  link_gb_s: 448
  # rccl-tests' all_reduce on eight GPUs with RCCL 2.22, from ROCm's blog post on xGMI and RCCL.
  busbw_reference: [[1, 66.9], [16, 197], [128, 295], [1024, 315], [16384, 319]]
  bf16_tflops: 1307
  fp8_tflops: 2614
  precisions: [fp32, bf16, fp8, fp8_delayed, fp8_rowwise]
