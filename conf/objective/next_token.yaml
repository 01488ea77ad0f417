# @package _global_
# Cross-entropy of each next token: a language model's default.
objective: next_token
