# @package _global_
# Fine-tuning as AMD runs it: 81 frames of 480x832, a batch of 1 and a shift of 5. Add checkpoint.init_from and data.
data:
  frames: 81
  height: 480
  width: 832
flow:
  shift: 5
train:
  local_batch_size: 1
  activation_checkpoint: selective
benchmark:
  train:
    steps: 30
