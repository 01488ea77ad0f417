"""Which GPUs are here, and the environment they run in."""
