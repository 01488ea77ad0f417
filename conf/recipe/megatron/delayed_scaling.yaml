# @package _global_
# AMD's FP8 settings (AMD-AGI/Primus@fd1eeab, primus/configs/modules/megatron/trainer_base.yaml).
# For benchmarks only: a checkpoint does not hold the history of scales.
benchmark:
  backend:
    overrides:
      fp8_recipe: delayed
      fp8_amax_history_len: 1024
      fp8_amax_compute_algo: max
