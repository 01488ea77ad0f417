"""The process that each rank runs: its start-up, the training loop, and its checkpoints."""
