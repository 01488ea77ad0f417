# Text that is tokens already: Megatron's .bin and .idx files, or Parquet or JSON Lines with input_ids.
kind: tokens
