# @package _global_
# The settings that AMD's Megatron llama3_8b recipes share. `benchmark` applies only to data=mock, from scratch.
train:
  activation_checkpoint: none
backend:
  overrides:
    use_torch_fsdp2: false  # the weights fit, and the distributed optimizer sends them once a step
benchmark:
  train:
    steps: 50
  optimizer:
    lr: 1.0e-5
    warmup_steps: 2
    min_lr_factor: 0.0
