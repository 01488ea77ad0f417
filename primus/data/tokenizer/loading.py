"""Loads the tokenizer that `data.tokenizer` names."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from primus.config.schema.data import Data
from primus.data.tokenizer import store
from primus.data.tokenizer.files import (
    BYTES,
    Files,
    find_files,
)
from primus.data.tokenizer.spec import TokenizerSpec, byte_spec, plain_fingerprint, plain_spec
from primus.data.versions import rules_of

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    from primus.data.readers.token_ids import Tokens


@dataclass(frozen=True)
class Tokenizer:
    """What it takes to turn documents into token ids."""

    size: int
    """One more than the largest id."""
    eos_id: int
    bos_id: int | None
    encode: Callable[[Sequence[str]], list[Tokens]]
    """The function that gives each text's ids, with no special token added. It uses every core."""
    prefix: Sequence[int] = ()
    """The ids that the tokenizer puts before every text. They may lack `bos_id`, which in some opens a chat's turn."""
    eos_text: str | None = None
    """The end token as text. If it is given, markers that a document already has are not added a second time."""
    added_at_end: int = 0
    """How many of the last ids are added tokens, which occur only where a text contains them literally."""

    @property
    def opening(self) -> list[int]:
        """Returns the ids to put before a document.

        A `bos` that is also `eos` is left out, since the last document's is there.
        """
        return [] if list(self.prefix) == [self.eos_id] else list(self.prefix)


def load_tokenizer(data: Data) -> Tokenizer:
    if data.tokenizer == BYTES:
        return Tokenizer(size=257, eos_id=256, bos_id=None, encode=_encode_bytes)
    spec = spec_of(data)
    engine, settings = spec.engine(), spec.settings
    engine.encode_special_tokens = spec.splits_special_tokens
    size, added = max(engine.get_vocab().values()) + 1, engine.get_added_tokens_decoder()
    return Tokenizer(
        size=size,
        added_at_end=sum(1 for _ in itertools.takewhile(added.__contains__, range(size - 1, -1, -1))),
        eos_id=engine.token_to_id(settings["eos_token"]),
        bos_id=engine.token_to_id(settings.get("bos_token") or ""),
        encode=partial(_encode, engine),
        prefix=spec.prefix,
        eos_text=settings["eos_token"],
    )


def tokenizer_of(data: Data) -> Tokenizer:
    """Returns the tokenizer with the markers that the run's reader version puts around a document of text."""
    tokenizer, adjust = load_tokenizer(data), rules_of(data).adjust_markers
    return adjust(tokenizer) if adjust else tokenizer


def engine_and_settings(data: Data) -> tuple[Any, dict[str, Any]]:
    """Returns a `tokenizers.Tokenizer`, and its `tokenizer_config.json` with each special token as text."""
    spec = spec_of(data)
    return spec.engine(), dict(spec.settings)


def tokenizer_files(data: Data) -> Files:
    """Returns the tokenizer's files. The built-in tokenizer has none."""
    return {} if data.tokenizer == BYTES else find_files(data.tokenizer, data.tokenizer_revision)


def tokenizer_fingerprint(data: Data) -> str:
    """Returns a hash that changes whenever the ids could."""
    if not (files := tokenizer_files(data)):
        return BYTES
    return (
        store.read(data.tokenizer, files).fingerprint
        if rules_of(data).uses_tokenizer_class
        else plain_fingerprint(files)
    )


def spec_of(data: Data) -> TokenizerSpec:
    """Returns all that decides the tokenizer's ids, as the run's reader version reads its files."""
    if not (files := tokenizer_files(data)):
        return byte_spec()
    if rules_of(data).uses_tokenizer_class:
        return store.read(data.tokenizer, files).spec
    return plain_spec(data.tokenizer, files)


def _encode_bytes(texts: Sequence[str]) -> list[Tokens]:
    import numpy as np

    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _encode(engine: Any, texts: Sequence[str]) -> list[Tokens]:
    import numpy as np

    encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
    return [np.array(encoding.ids, np.uint32) for encoding in encodings]
