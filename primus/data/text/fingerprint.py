"""Tells whether local text or tokens are those that a checkpoint was trained on."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Data
from primus.data.cache.megatron_hashes import contents_of, unread_files
from primus.data.cache.store import joined_hash, whole_index
from primus.data.loaders.identity import WITH_CONTENTS, changed_data
from primus.data.readers.discovery import Source
from primus.data.readers.documents import Piece, open_reading, read_pieces
from primus.data.readers.files import stamp
from primus.data.readers.token_ids import Tokens
from primus.data.text import cache
from primus.data.text.checks import PIECES_SAMPLED
from primus.data.text.encoding import encode_documents
from primus.data.text.parts import Part
from primus.data.text.position import MixedPosition
from primus.data.text.prepare import Text, count_samples, prepare_texts, tokenised
from primus.data.text.sources import training_sources
from primus.data.tokenizer import needs_network, tokenizer_of
from primus.errors import Refusal
from primus.plugins import task_of
from primus.runs.checkpoints import checkpoint_dir, read_position
from primus.runs.folder import RunFolder

_IN_PARTS = "parts-"
_BYTES_ON_A_LOGIN_NODE = 2**32


def fingerprint_of(texts: Sequence[Text]) -> str:
    return _IN_PARTS * any(text.is_in_parts for text in texts) + joined_hash(text.fingerprint for text in texts)


def contents_in_place(config: Config) -> str:
    """Returns what a fingerprint gains for Megatron's files, of which the rest knows only samples."""
    hashes = [contents_of(config.data, source) for source in _read_in_place(config)]
    return WITH_CONTENTS + joined_hash(hashes) if hashes else ""


def has_contents(config: Config, saved: str) -> bool:
    return WITH_CONTENTS not in saved or saved.endswith(contents_in_place(config))


def unread_parts(config: Config) -> list[Part]:
    """Returns the files that `contents_in_place` would have to read."""
    return [
        Part(Source(source.key, source.path, (file,), ()), file.parent, stamp(file).size, is_whole=False)
        for source in _read_in_place(config)
        for file in unread_files(config.data, source)
    ]


def _read_in_place(config: Config) -> list[Source]:
    """A job that nobody resumes is spared the reading."""
    task = task_of(config)
    may_resume = task.only_prepares or (task.trains and not (task.mirrors or config.rehearse))
    return [each for each in training_sources(config.data) if each.is_indexed and may_resume]


def has_fingerprint(texts: Sequence[Text], saved: str) -> bool:
    """A checkpoint may know a text that is now in parts from a cache that held it whole."""
    saved = saved.partition(WITH_CONTENTS)[0]
    if saved.startswith(_IN_PARTS):
        return saved == fingerprint_of(texts)
    return saved == joined_hash(
        cache.sha256_as_one(text.folder) if text.folder and text.is_in_parts else text.fingerprint for text in texts
    )


def with_present_names(position: MixedPosition, texts: Sequence[Text]) -> MixedPosition:
    """Likewise in a position. Only a text with as many samples as one that it lists is read to find out."""
    orders, spelled = [*position.get("earlier_orders", ()), *position.get("orders", ())], json.dumps(position)
    for text in (each for each in texts if each.is_in_parts and each.fingerprint not in spelled):
        sizes = ((count, count_samples(text.training, own["seq_len"])) for own in orders for _, count in own["texts"])
        if text.folder and any(then == now for then, now in sizes):
            spelled = spelled.replace(cache.sha256_as_one(text.folder), text.fingerprint)
    return json.loads(spelled)


def hash_ahead(config: Config) -> None:
    """Reads whatever the loaders will hash, so that one rank does, and with no time limit."""
    contents_in_place(config)
    folder = RunFolder(config.folder)
    for step in folder.saved_steps()[-1:]:
        position = read_position(checkpoint_dir(folder, step))
        if not (saved := position.get("identity", {}).get("fingerprint", _IN_PARTS)).startswith(_IN_PARTS):
            texts, _ = prepare_texts(config, training_sources(config.data))
            if "orders" in position:
                with_present_names(cast(MixedPosition, position), texts)
            elif position["identity"]["settings"].get("data.kind") == "text":
                has_fingerprint(texts, saved)


def require_same_text(config: RunConfig, trained: Data, fingerprint: str) -> None:
    data, sources = config.data, training_sources(config.data)
    if config.dry_run and needs_network(data.tokenizer, data.tokenizer_revision):
        return
    if all(source.is_indexed or whole_index(cache.cache_folder(data, source)) for source in sources):
        if not has_fingerprint(tokenised(config, sources), fingerprint):
            raise changed_data()
        is_quick = config.runs_here or sum(part.bytes for part in unread_parts(config)) <= _BYTES_ON_A_LOGIN_NODE
        if is_quick and not config.dry_run and not has_contents(config, fingerprint):
            raise changed_data()
    elif data.kind == "text":  # tokenising it all may be a job for the cluster, so its start stands for it
        require_same_tokens(config, trained, _first_pieces)


def require_same_tokens(config: RunConfig, trained: Data, texts: Callable[[Data], Iterable[list[Piece]]]) -> None:
    """Refuses a resume if the texts give other tokens than they did with the settings that were trained with."""
    if config.dry_run and needs_network(config.data.tokenizer, config.data.tokenizer_revision):
        return

    def tokens(data: Data) -> list[Tokens]:
        heads, tokenizer = list(texts(data)), tokenizer_of(data)
        return [np.concatenate([np.empty(0, np.uint32), *encode_documents(tokenizer, head)]) for head in heads]

    now = tokens(config.data)
    try:
        then = tokens(trained)
    except Refusal:  # what it was trained with may have moved
        return
    for then_head, now_head in zip(then, now, strict=False):
        shared = max(min(len(then_head), len(now_head)) - 1, 0)  # the start of a file may end within a document
        if not np.array_equal(then_head[:shared], now_head[:shared]):
            raise changed_data()


def _first_pieces(data: Data) -> Iterator[list[Piece]]:
    for source in training_sources(data):
        with open_reading(source.files[0], data.field) as reading:
            yield list(itertools.islice(read_pieces(reading), PIECES_SAMPLED))
