"""Finds, loads and saves tokenizers, the built-in one for bytes and Hugging Face's, and encodes documents with them."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from primus.config.schema.training import Data
from primus.data.documents import Piece
from primus.data.files import unreadable
from primus.data.hub_access import ask_the_hub, cache_folder, explaining_the_hub, probe, sole_downloader
from primus.data.hub_failures import Unreachable, Unwritable, http_status
from primus.data.loaders import Tokens
from primus.errors import Refusal

END_OF_TEXT = "<|endoftext|>"
USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
BYTES = "bytes"
"""The built-in tokenizer, which has no files."""
DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
NAMES = (SPECIAL_TOKENS, CHAT_TEMPLATE, SETTINGS, DEFINITION)
"""In the order of their download, so that no other process takes a part of them for the whole."""
BATCH_CHARS = 2**20
BATCH_PIECES = 4096
_taken_as_cached: set[Path] = set()
"""The cached tokenizers that this process could not complete from the Hub, and does not ask about again."""


@dataclass(frozen=True)
class Tokenizer:
    size: int
    """One more than the largest id."""
    eos_id: int
    bos_id: int | None
    encode: Callable[[Sequence[str]], list[Tokens]]
    """Each text's ids, with no special token added. Uses every core."""
    adds_bos: bool = True
    """Whether it puts `bos_id` before a text by itself. In some, that token opens a turn of a chat instead."""
    eos_text: str | None = None
    """Given, a document that has its own markers gets no second ones."""
    added_at_end: int = 0
    """How many of the last ids are added tokens, which only their own spelling gives."""

    @property
    def opening(self) -> list[int]:
        """What goes before a document. A `bos` that is also `eos` is there already."""
        return [self.bos_id] if self.adds_bos and self.bos_id is not None and self.bos_id != self.eos_id else []


def load_tokenizer(name: str) -> Tokenizer:
    if name == BYTES:
        return Tokenizer(size=257, eos_id=256, bos_id=None, encode=_encode_bytes)
    engine, settings = _load(name)
    bos_id, stated = engine.token_to_id(settings.get("bos_token") or ""), settings.get("add_bos_token")
    size, added = max(engine.get_vocab().values()) + 1, engine.get_added_tokens_decoder()
    return Tokenizer(
        size=size,
        added_at_end=sum(1 for _ in itertools.takewhile(added.__contains__, range(size - 1, -1, -1))),
        eos_id=engine.token_to_id(settings["eos_token"]),
        bos_id=bos_id,
        encode=partial(_encode, engine),
        adds_bos=stated if isinstance(stated, bool) else engine.encode("").ids[:1] == [bos_id],
        eos_text=settings["eos_token"],
    )


def tokenizer_of(data: Data) -> Tokenizer:
    """As the run's readers use it. Version 1 marked every document, with any `bos` that the tokenizer names."""
    tokenizer = load_tokenizer(data.tokenizer)
    return tokenizer if data.reader_version > 1 else replace(tokenizer, adds_bos=True, eos_text=None)


def engine_and_settings(name: str) -> tuple[Any, dict[str, Any]]:
    """A `tokenizers.Tokenizer`, and its `tokenizer_config.json` with each special token as text."""
    return _byte_engine() if name == BYTES else _load(name)


def save_tokenizer(name: str, folder: Path, chat_template: str | None = None) -> None:
    """Writes what `transformers.AutoTokenizer.from_pretrained(folder)` needs to give the same ids."""
    engine, settings = engine_and_settings(name)
    if chat_template:
        settings = {key: settings[key] for key in settings if key not in ("chat_template", "split_special_tokens")}
    # A model's own class may rebuild parts of the definition; the generic one takes it as it is.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.pop("auto_map", None)
    folder.mkdir(parents=True, exist_ok=True)
    engine.save(str(folder / DEFINITION))
    (folder / SETTINGS).write_text(json.dumps(settings, indent=2))
    if chat_template:
        (folder / CHAT_TEMPLATE).write_text(chat_template, "utf-8")
    elif name != BYTES and (template := find_files(name).get(CHAT_TEMPLATE)):
        shutil.copyfile(template, folder / CHAT_TEMPLATE)


def tokenizer_fingerprint(name: str) -> str:
    """Changes whenever the ids could, and is far quicker than loading."""
    if name == BYTES:
        return BYTES
    files = find_files(name)
    contents = (_read(files[file]) for file in (DEFINITION, SETTINGS, SPECIAL_TOKENS) if file in files)
    return hashlib.sha256(b"\0".join(contents)).hexdigest()


def _encode_bytes(texts: Sequence[str]) -> list[Tokens]:
    return [np.frombuffer(text.encode(), np.uint8) for text in texts]


def _encode(engine: Any, texts: Sequence[str]) -> list[Tokens]:
    encodings = engine.encode_batch_fast(texts, add_special_tokens=False)
    return [np.array(encoding.ids, np.uint32) for encoding in encodings]


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    import tokenizers

    files = find_files(name)
    definition = _read(files[DEFINITION])
    try:
        engine = tokenizers.Tokenizer.from_buffer(definition)
        settings = _settings(files)
    except (ValueError, TypeError, KeyError) as error:
        raise Refusal(f"data.tokenizer={name} cannot be loaded ({error}). Save or download its files again.") from None
    # Some definitions come with these switched on, and would cut or pad every document.
    engine.no_truncation()
    engine.no_padding()
    ends = [settings.get("eos_token"), *USUAL_END_TOKENS]
    settings["eos_token"] = next((end for end in ends if end and engine.token_to_id(end) is not None), None)
    if not settings["eos_token"]:
        raise Refusal(
            f"data.tokenizer={name} has no end-of-text token to put between documents. "
            f"Name one of its tokens as eos_token in its {SETTINGS}."
        )
    return engine, settings


def _settings(files: dict[str, Path]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in (SPECIAL_TOKENS, SETTINGS):
        settings |= json.loads(_read(files[file])) if file in files else {}
    # A token is given either as its text or as an object that holds it.
    spelled_out = [key for key, value in settings.items() if key.endswith("_token") and isinstance(value, dict)]
    return settings | {key: settings[key]["content"] for key in spelled_out}


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise unreadable(file, error) from None


def _byte_engine() -> tuple[Any, dict[str, Any]]:
    """The byte tokenizer as a byte-level BPE with no merges."""
    from tokenizers import Tokenizer as Engine
    from tokenizers import decoders, models, pre_tokenizers

    # Byte-level vocabularies spell a printable byte as itself, and the others in order from U+0100.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    engine = Engine(models.BPE(vocabulary, merges=[]))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    engine.decoder = decoders.ByteLevel()
    engine.add_special_tokens([END_OF_TEXT])
    return engine, {"eos_token": END_OF_TEXT, "split_special_tokens": True}


def find_files(name: str) -> dict[str, Path]:
    """What is cached is not checked against the Hub, so a tokenizer cannot change under a run."""
    files = _in_folder(name) if Path(name).is_absolute() or Path(name).exists() else _from_the_hub(name)
    if DEFINITION not in files:
        raise Refusal(
            f"data.tokenizer={name} has no {DEFINITION}. Name a model or folder that has one; "
            "transformers writes it with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    return files


def needs_network(name: str) -> bool:
    return not (name == BYTES or Path(name).is_absolute() or Path(name).exists() or _in_cache(name)[1])


def _in_folder(name: str) -> dict[str, Path]:
    path = Path(name)
    if not path.exists():
        raise Refusal(f"data.tokenizer={name} does not exist. Give bytes, a folder or a Hugging Face name.")
    folder = path if path.is_dir() else path.parent
    files = {file: folder / file for file in NAMES if (folder / file).is_file()}
    return files if path.is_dir() else files | {DEFINITION: path}


def _from_the_hub(name: str) -> dict[str, Path]:
    files, whole = _in_cache(name)
    if whole:
        return files
    if DEFINITION in files:  # it will serve without the Hub, so the ranks do not take turns to wait for a timeout
        try:
            return ask_the_hub("data.tokenizer", name, partial(_download, name))
        except (Unreachable, Unwritable):
            _taken_as_cached.add(files[DEFINITION])
            return files
    with sole_downloader("data.tokenizer", name):
        files, _ = _in_cache(name)
        return files if DEFINITION in files else ask_the_hub("data.tokenizer", name, partial(_download, name))


def _in_cache(name: str) -> tuple[dict[str, Path], bool]:
    """Returns the files that the cache has, and whether there is nothing left to ask the Hub."""
    from huggingface_hub import try_to_load_from_cache

    with explaining_the_hub("data.tokenizer", name):
        # Each is a path, or a mark that the Hub has no such file, or None if it was never asked for.
        known = {file: try_to_load_from_cache(name, file) for file in reversed(NAMES)}
    files = {file: Path(path) for file, path in known.items() if isinstance(path, str)}
    if DEFINITION in files and known[SETTINGS] is not None:
        return files, True
    if DEFINITION not in files:
        files = _of_another_commit(name)
        if isinstance(try_to_load_from_cache(name, DEFINITION), str):  # another process has just finished its download
            return _in_cache(name)
    return files, files.get(DEFINITION) in _taken_as_cached


def _of_another_commit(name: str) -> dict[str, Path]:
    """Returns the files of a commit that was cached without its branch, unless the cached commits disagree."""
    snapshots = [file.parent for file in cache_folder(name).glob(f"snapshots/*/{DEFINITION}") if file.is_file()]
    copies = [_in_folder(str(snapshot)) for snapshot in snapshots]
    return copies[0] if len({frozenset(file.resolve() for file in each.values()) for each in copies}) == 1 else {}


def _download(name: str) -> dict[str, Path]:
    from huggingface_hub import errors, hf_hub_download

    try:
        probe(name, DEFINITION, None)
    except errors.EntryNotFoundError:
        return {}
    files = {}
    for file in NAMES:
        try:
            files[file] = Path(hf_hub_download(name, file))
        except errors.EntryNotFoundError as error:
            if http_status(error) != 404:
                raise
    return files


@dataclass
class Ends:
    """What decides how some documents' tokens join those before and after them."""

    opens_with_eos: bool | None = None
    adds_eos: bool = False


def encode_documents(tokenizer: Tokenizer, pieces: Iterable[Piece], ends: Ends | None = None) -> Iterator[Tokens]:
    """Each document as `[bos] tokens eos`, a batch at a time. A marker that the text has is not added again."""
    opening, eos = np.array(tokenizer.opening, np.uint32), np.array([tokenizer.eos_id], np.uint32)
    needs_eos, ends = False, ends or Ends()
    for batch in _batches(piece for piece in pieces if piece.text):
        parts: list[Tokens] = []
        encoded = tokenizer.encode([piece.context + piece.text for piece in batch])
        for piece, tokens in zip(batch, encoded, strict=True):
            if piece.context:
                parts.append(_without_context(tokenizer, piece, tokens))
            else:
                first = tokens[0] if tokenizer.eos_text and len(tokens) else None
                if ends.opens_with_eos is None:
                    ends.opens_with_eos = bool(first == tokenizer.eos_id)
                if needs_eos and first != tokenizer.eos_id:
                    parts.append(eos)
                parts += [tokens] if first in tokenizer.opening else [opening, tokens]
            needs_eos = not _ends_with_eos(tokenizer, piece, tokens)
        yield np.concatenate(parts)
    if needs_eos:
        ends.adds_eos = True
        yield eos


def _ends_with_eos(tokenizer: Tokenizer, piece: Piece, tokens: Tokens) -> bool:
    """Chat templates put a line break after it."""
    ending = tokenizer.eos_text
    return bool(ending and (piece.context + piece.text).rstrip().endswith(ending) and tokenizer.eos_id in tokens)


def _without_context(tokenizer: Tokenizer, piece: Piece, tokens: Tokens) -> Tokens:
    """A piece is encoded behind its context because some tokenizers put a space before any text."""
    (context,) = tokenizer.encode([piece.context])
    if np.array_equal(tokens[: len(context)], context):
        return tokens[len(context) :]
    # A token spans the cut, so dropping the context's share would lose text.
    return tokenizer.encode([piece.text])[0]


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    chars = 0
    for piece in pieces:
        batch.append(piece)
        chars += len(piece.text)
        if chars >= BATCH_CHARS or len(batch) >= BATCH_PIECES:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
