"""Language models, on Megatron Core."""
