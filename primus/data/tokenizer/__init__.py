"""Loads and saves a run's tokenizer: the built-in one for bytes, or any that transformers can read."""

from __future__ import annotations

import itertools
import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.config.schema.training import Data
from primus.data.tokenizer import store
from primus.data.tokenizer.conversion import GENERIC_CLASS
from primus.data.tokenizer.files import BYTES as BYTES
from primus.data.tokenizer.files import CHAT_TEMPLATE as CHAT_TEMPLATE
from primus.data.tokenizer.files import (
    DEFINITION,
    MODEL_SETTINGS,
    MORE_TEMPLATES,
    OLDER_FILES,
    Files,
    content_of,
    has_code,
    in_folder,
)
from primus.data.tokenizer.files import SETTINGS as SETTINGS
from primus.data.tokenizer.files import find_files as find_files
from primus.data.tokenizer.files import has_tokenizer as has_tokenizer
from primus.data.tokenizer.files import needs_network as needs_network
from primus.data.tokenizer.files import stated_settings as stated_settings
from primus.data.tokenizer.reading import Reading, byte_reading, earlier_fingerprint, earlier_reading
from primus.data.versions import rules_of
from primus.errors import Refusal

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    from primus.data.loaders import Tokens

_OF_ANOTHER_READING = ("auto_map", "added_tokens_decoder", "fix_mistral_regex")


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
    reading = _reading(data)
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
    reading = _reading(data)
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


def tokenizer_copy(data: Data) -> dict[str, bytes]:
    """Returns the contents of a folder that gives the same ids wherever it is, under any release of transformers."""
    files = tokenizer_files(data)
    contents = _contents(files)
    if files and rules_of(data).uses_tokenizer_class:
        contents[store.READING] = store.dump(store.read(data.tokenizer, files), files)
    return contents


def save_tokenizer(data: Data, folder: Path, chat_template: str | None = None) -> None:
    """Writes the files from which `AutoTokenizer.from_pretrained(folder)` gives the run's ids.

    They are the tokenizer's own if that is so beside the `config.json` in the folder, which can change the class.
    """
    reading, files = _reading(data), tokenizer_files(data)
    contents, present = _contents(files), _contents(in_folder(folder))
    if DEFINITION in contents and present.get(DEFINITION) == contents[DEFINITION]:
        contents = {name: each for name, each in present.items() if name in OLDER_FILES} | contents
    if chat_template:
        reading = replace(reading, splits_special_tokens=False)
        if contents.get(CHAT_TEMPLATE, str(reading.settings.get("chat_template")).encode()) != chat_template.encode():
            contents = {name: each for name, each in contents.items() if "chat_template" not in name}
            contents[CHAT_TEMPLATE] = chat_template.encode()
            if "chat_template" in (stated := stated_settings(files)):  # some programs read that field first
                del stated["chat_template"]
                contents[SETTINGS] = json.dumps(stated, indent=2).encode()
    _replace_files(folder, contents)
    if (
        has_code(files) and rules_of(data).uses_tokenizer_class
    ):  # its own class reads it, and an export runs no such code
        return
    if files and (folder / MODEL_SETTINGS).is_file():
        with suppress(Refusal):
            if store.read_anew(str(folder), in_folder(folder)).reading.encodes_as(reading):
                return
    templates = {name: each for name, each in contents.items() if "chat_template" in name}
    _replace_files(folder, templates | _generic_files(reading, has_template=CHAT_TEMPLATE in templates))


def _contents(files: Files) -> dict[str, bytes]:
    return {name: content_of(file) for name, file in files.items()}


def _generic_files(reading: Reading, *, has_template: bool) -> dict[str, bytes]:
    """A model's own class may rebuild parts of the definition; the generic one takes it as it is."""
    dropped = (*_OF_ANOTHER_READING, "split_special_tokens", *(["chat_template"] if has_template else []))
    settings = {key: value for key, value in reading.settings.items() if key not in dropped}
    settings |= {"tokenizer_class": GENERIC_CLASS}
    settings |= {"split_special_tokens": True} if reading.splits_special_tokens else {}
    return {DEFINITION: reading.engine().to_str().encode(), SETTINGS: json.dumps(settings, indent=2).encode()}


def _replace_files(folder: Path, contents: dict[str, bytes]) -> None:
    for name, file in in_folder(folder).items():
        if not name.endswith(".py"):  # the model's own code may import it
            file.unlink()
    shutil.rmtree(folder / MORE_TEMPLATES, ignore_errors=True)
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _reading(data: Data) -> Reading:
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
