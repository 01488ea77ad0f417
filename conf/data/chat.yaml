# Conversations: OpenAI messages, ShareGPT, Alpaca, or prompt and completion. data.path is files or a dataset.
kind: chat
