# TorchTitan: Llama 3, Qwen3 and DeepSeek V3.
# Set its own options as +backend.overrides.SECTION.NAME=value, unless Primus has a key for them.
