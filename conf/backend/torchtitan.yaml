# TorchTitan: Llama 3, Qwen3 and DeepSeek V3.
# Its own options are +backend.overrides.SECTION.NAME=value, but for those that Primus has keys for.
