"""What the backends' engines share: the step, FSDP, FP8, LoRA, activation checkpointing, generation and optimizers."""
