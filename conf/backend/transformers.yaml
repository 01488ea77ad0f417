# The transformers library, for any causal language model. docs/reference/models.md says what it supports.
