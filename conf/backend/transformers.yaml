# transformers' own classes, for any causal language model. docs/models.md says what it supports.
