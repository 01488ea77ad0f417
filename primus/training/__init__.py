"""What engines share: the step, FSDP, FP8, LoRA, activation checkpointing, generation, optimizers and export."""
