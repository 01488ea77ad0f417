# TorchTitan: Llama 3, Qwen3 and DeepSeek V3.
# Any of its own options can be set as +backend.overrides.SECTION.NAME=value.
