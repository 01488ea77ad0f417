"""The former place of these names, until their callers have moved."""

from primus.data.chat.tokenizer import ChatTokenizer as ChatTokenizer
