"""Tells whether local text or tokens are those that a checkpoint was trained on.

A text has one hash when it is cached as a single file, and another when it is cached in parts. A checkpoint may know it
by either.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.cache.megatron_hashes import content_hash, unhashed_files
from primus.data.cache.store import intact_index, joined_hash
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
from primus.data.text.prepare import TokenisedText, count_samples, prepare_texts, tokenised
from primus.data.text.sources import training_sources
from primus.data.tokenizer import needs_network, tokenizer_of
from primus.errors import Refusal
from primus.plugins import task_of
from primus.runs.checkpoints import checkpoint_dir, read_position
from primus.runs.folder import RunFolder

_IN_PARTS = "parts-"
_BYTES_ON_A_LOGIN_NODE = 2**32


def fingerprint_of(texts: Sequence[TokenisedText]) -> str:
    """Returns the fingerprint of the texts, which starts with `parts-` if any of them is cached in parts."""
    return _IN_PARTS * any(text.is_in_parts for text in texts) + joined_hash(text.fingerprint for text in texts)


def content_suffix(config: Config) -> str:
    """Returns the end of a fingerprint that hashes all of Megatron's files, or an empty text if there are none.

    The rest of the fingerprint covers only a sample of their ids.
    """
    hashes = [content_hash(config.data, source) for source in _megatron_sources_to_hash(config)]
    return WITH_CONTENTS + joined_hash(hashes) if hashes else ""


def matches_contents(config: Config, saved: str) -> bool:
    """Returns whether Megatron's files hold what a saved fingerprint says, if it has a hash of their contents."""
    return WITH_CONTENTS not in saved or saved.endswith(content_suffix(config))


def unhashed_parts(config: Config) -> list[Part]:
    """Returns the files that `content_suffix` would have to read, as parts that ranks and cores can divide."""
    return [
        Part(Source(source.key, source.path, (file,), ()), file.parent, stamp(file).size, is_whole=False)
        for source in _megatron_sources_to_hash(config)
        for file in unhashed_files(config.data, source)
    ]


def _megatron_sources_to_hash(config: Config) -> list[Source]:
    """Returns the sources in Megatron's format, or none for a job that nobody resumes, which is spared reading them."""
    task = task_of(config)
    may_resume = task.only_prepares or (task.trains and not (task.mirrors or config.rehearse))
    return [each for each in training_sources(config.data) if each.is_indexed and may_resume]


def matches_fingerprint(texts: Sequence[TokenisedText], saved: str) -> bool:
    """Returns whether the texts have a saved fingerprint, leaving aside its hash of Megatron's files."""
    saved = saved.partition(WITH_CONTENTS)[0]
    if saved.startswith(_IN_PARTS):
        return saved == fingerprint_of(texts)
    return saved == joined_hash(
        cache.concatenated_sha256(text.folder) if text.folder and text.is_in_parts else text.fingerprint
        for text in texts
    )


def with_current_fingerprints(position: MixedPosition, texts: Sequence[TokenisedText]) -> MixedPosition:
    """Returns the position with each text's hash as a single file replaced by its hash in parts.

    Finding the former reads all of a text, so it is done only for a text with as many samples as one in the position.
    """
    orders, as_json = [*position.get("earlier_orders", ()), *position.get("orders", ())], json.dumps(position)
    for text in (each for each in texts if each.is_in_parts and each.fingerprint not in as_json):
        listed = ((count, order["seq_len"]) for order in orders for _, count in order["texts"])
        if text.folder and any(count == count_samples(text.training, seq_len) for count, seq_len in listed):
            as_json = as_json.replace(cache.concatenated_sha256(text.folder), text.fingerprint)
    return json.loads(as_json)


def hash_ahead(config: Config) -> None:
    """Computes every hash that the loaders will need, so that only one rank reads the files, and with no time limit."""
    content_suffix(config)
    folder = RunFolder(config.folder)
    for step in folder.saved_steps()[-1:]:
        position = read_position(checkpoint_dir(folder, step))
        if not (saved := position.get("identity", {}).get("fingerprint", _IN_PARTS)).startswith(_IN_PARTS):
            texts, _ = prepare_texts(config, training_sources(config.data))
            if "orders" in position:
                with_current_fingerprints(cast(MixedPosition, position), texts)
            elif position["identity"]["settings"].get("data.kind") == "text":
                matches_fingerprint(texts, saved)


def require_same_text(config: RunConfig, trained: Data, fingerprint: str) -> None:
    """Refuses a resume on changed text, as far as that can be told without tokenising all of it."""
    data, sources = config.data, training_sources(config.data)
    if config.dry_run and needs_network(data.tokenizer, data.tokenizer_revision):
        return
    if all(source.is_indexed or intact_index(cache.cache_folder(data, source)) for source in sources):
        if not matches_fingerprint(tokenised(config, sources), fingerprint):
            raise changed_data()
        is_quick = config.runs_here or sum(part.bytes for part in unhashed_parts(config)) <= _BYTES_ON_A_LOGIN_NODE
        if is_quick and not config.dry_run and not matches_contents(config, fingerprint):
            raise changed_data()
    elif data.kind == "text":  # tokenising all of it may be a job for the cluster, so only its start is compared
        require_same_tokens(config, trained, _first_pieces)


def require_same_tokens(config: RunConfig, trained: Data, texts: Callable[[Data], Iterable[list[Piece]]]) -> None:
    """Refuses a resume if `texts` give other tokens with the present settings than with the checkpoint's."""
    if config.dry_run and needs_network(config.data.tokenizer, config.data.tokenizer_revision):
        return

    def tokens(data: Data) -> list[Tokens]:
        heads, tokenizer = list(texts(data)), tokenizer_of(data)
        return [np.concatenate([np.empty(0, np.uint32), *encode_documents(tokenizer, head)]) for head in heads]

    now = tokens(config.data)
    try:
        then = tokens(trained)
    except Refusal:  # the files or the tokenizer that it was trained with may have moved
        return
    for then_head, now_head in zip(then, now, strict=False):
        shared = max(min(len(then_head), len(now_head)) - 1, 0)  # the start of a file may end within a document
        if not np.array_equal(then_head[:shared], now_head[:shared]):
            raise changed_data()


def _first_pieces(data: Data) -> Iterator[list[Piece]]:
    for source in training_sources(data):
        with open_reading(source.files[0], data.field) as reading:
            yield list(itertools.islice(read_pieces(reading), PIECES_SAMPLED))
