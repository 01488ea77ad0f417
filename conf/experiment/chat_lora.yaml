# @package _global_
# A LoRA on your own conversations: give data.path.
defaults:
  - override /model: HuggingFaceTB/SmolLM2-135M-Instruct
  - override /data: chat
data:
  path: ???
lora:
  rank: 16
train:
  epochs: 4
