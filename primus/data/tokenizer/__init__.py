"""Loads and saves a run's tokenizer: the built-in one for bytes, or any that transformers can read.

In this package, an *engine* is a `tokenizers.Tokenizer`, and its *definition* is the JSON that it is built from.
"""

from primus.data.tokenizer.files import BYTES, find_files, has_tokenizer, needs_network
from primus.data.tokenizer.loading import (
    Tokenizer,
    engine_and_settings,
    load_tokenizer,
    tokenizer_files,
    tokenizer_fingerprint,
    tokenizer_of,
)
from primus.data.tokenizer.saving import save_tokenizer, tokenizer_copy

__all__ = [
    "BYTES",
    "Tokenizer",
    "engine_and_settings",
    "find_files",
    "has_tokenizer",
    "load_tokenizer",
    "needs_network",
    "save_tokenizer",
    "tokenizer_copy",
    "tokenizer_files",
    "tokenizer_fingerprint",
    "tokenizer_of",
]
