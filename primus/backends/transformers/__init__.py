"""The classes of `transformers`, for any causal language model, under FSDP2."""
