# Megatron Core: Llama 3, Qwen3 and DeepSeek V3. docs/reference/megatron.md says what it supports.
# Its own options can be set as +backend.overrides.NAME=value.
