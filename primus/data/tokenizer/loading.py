"""Loads and saves a run's tokenizer: the built-in one for bytes, or any that transformers can read."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from primus.config.schema.training import Data
from primus.data.tokenizer import store
from primus.data.tokenizer.files import (
    BYTES,
    Files,
    find_files,
)
from primus.data.tokenizer.spec import Reading, byte_reading, earlier_fingerprint, earlier_reading
from primus.data.versions import rules_of

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    from primus.data.readers.token_ids import Tokens


@dataclass(frozen=True)
class Tokenizer:
    size: int
    """One more than the largest id."""
    eos_id: int
    bos_id: int | None
    encode: Callable[[Sequence[str]], list[Tokens]]
    """Each text's ids, with no special token added. Uses every core."""
    prefix: Sequence[int] = ()
    """The ids that it puts before a text by itself. In some, `bos_id` opens a turn of a chat instead."""
    eos_text: str | None = None
    """Given, a document that has its own markers gets no second ones."""
    added_at_end: int = 0
    """How many of the last ids are added tokens, which only their own spelling gives."""

    @property
    def opening(self) -> list[int]:
        """What goes before a document. A `bos` that is also `eos` is there already."""
        return [] if list(self.prefix) == [self.eos_id] else list(self.prefix)


def load_tokenizer(data: Data) -> Tokenizer:
    if data.tokenizer == BYTES:
        return Tokenizer(size=257, eos_id=256, bos_id=None, encode=_encode_bytes)
    reading = spec_of(data)
    engine, settings = reading.engine(), reading.settings
    engine.encode_special_tokens = reading.splits_special_tokens
    size, added = max(engine.get_vocab().values()) + 1, engine.get_added_tokens_decoder()
    return Tokenizer(
        size=size,
        added_at_end=sum(1 for _ in itertools.takewhile(added.__contains__, range(size - 1, -1, -1))),
        eos_id=engine.token_to_id(settings["eos_token"]),
        bos_id=engine.token_to_id(settings.get("bos_token") or ""),
        encode=partial(_encode, engine),
        prefix=reading.prefix,
        eos_text=settings["eos_token"],
    )


def tokenizer_of(data: Data) -> Tokenizer:
    """Returns the tokenizer with the markers that the run's reader version puts around a document of text."""
    tokenizer, adjust = load_tokenizer(data), rules_of(data).adjust_markers
    return adjust(tokenizer) if adjust else tokenizer


def engine_and_settings(data: Data) -> tuple[Any, dict[str, Any]]:
    """Returns a `tokenizers.Tokenizer`, and its `tokenizer_config.json` with each special token as text."""
    reading = spec_of(data)
    return reading.engine(), dict(reading.settings)


def tokenizer_files(data: Data) -> Files:
    return {} if data.tokenizer == BYTES else find_files(data.tokenizer, data.tokenizer_revision)


def tokenizer_fingerprint(data: Data) -> str:
    """Returns a hash that changes whenever the ids could."""
    if not (files := tokenizer_files(data)):
        return BYTES
    return (
        store.read(data.tokenizer, files).fingerprint
        if rules_of(data).uses_tokenizer_class
        else earlier_fingerprint(files)
    )


def spec_of(data: Data) -> Reading:
    if not (files := tokenizer_files(data)):
        return byte_reading()
    if rules_of(data).uses_tokenizer_class:
        return store.read(data.tokenizer, files).reading
    return earlier_reading(data.tokenizer, files)


def _encode_bytes(texts: Sequence[str]) -> list[Tokens]:
    import numpy as np

    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _encode(engine: Any, texts: Sequence[str]) -> list[Tokens]:
    import numpy as np

    encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
    return [np.array(encoding.ids, np.uint32) for encoding in encodings]
