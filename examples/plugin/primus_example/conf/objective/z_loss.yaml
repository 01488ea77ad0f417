# @package _global_
# Cross-entropy, and a penalty that keeps the logits from drifting.
objective: z_loss
plugins:
  z_loss:
    coefficient: 1.0e-4
