"""The quick checks of local files and of the tokenizer that a launch makes, for every source of text."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from primus.config.schema import RunConfig
from primus.config.schema.training import Data
from primus.data.conversations.hints import first_record, pointing_to_chats
from primus.data.readers.discovery import Source
from primus.data.readers.documents import open_reading, read_pieces
from primus.data.readers.files import listed_paths
from primus.data.text.sources import eval_source
from primus.data.tokenizer import BYTES, load_tokenizer, needs_network
from primus.data.versions import rules_of
from primus.errors import Refusal

if TYPE_CHECKING:
    pass

FILES_SAMPLED = 4
PIECES_SAMPLED = 20


def check_files(config: RunConfig, training: list[Source], check_start: Callable[[Source, Data], None]) -> None:
    """Of those sources, and of `data.eval_path`."""
    sources = [*training, evaluation] if (evaluation := eval_source(config.data)) else training
    _check_no_file_is_shared(sources)
    for source in sources:
        _check_nothing_is_written_into(source, config)
        if rules_of(config.data).checks_first_records:
            check_start(source, config.data)


def unchecked_tokenizer(data: Data) -> list[str]:
    return [f"data.tokenizer={data.tokenizer}"] if needs_network(data.tokenizer, data.tokenizer_revision) else []


def check_text_keys(config: RunConfig) -> None:
    data = config.data
    paths = listed_paths(data)
    if data.weights is not None and len(data.weights) != len(paths):
        raise Refusal(
            f"data.weights has {len(data.weights)} entries and data.path has {len(paths)}. "
            "Give one weight for each path, as in data.path=[books,code] data.weights=[3,1]."
        )
    if config.eval.every and not (data.holdout or data.eval_path):
        raise Refusal(
            "eval.every is set, but data.holdout=0 leaves nothing to evaluate on. "
            "Set data.holdout=0.01 or data.eval_path, or eval.every=0."
        )


def _check_no_file_is_shared(sources: list[Source]) -> None:
    """A file in two sources could be held out of one and trained on in the other."""
    if len(sources) < 2:
        return
    owners: dict[Path, Source] = {}
    for source in sources:
        for file in source.files:
            owner = owners.setdefault(file.resolve(), source)
            if owner is not source:
                raise Refusal(f"{file} is in both {owner} and {source}. Move it, or narrow one of them with a glob.")


def _check_nothing_is_written_into(source: Source, config: RunConfig) -> None:
    """A run's folder further down is known by its files, and passed over."""
    folder, cache = Path(source.path).resolve(), config.data.cache_dir
    if not folder.is_dir():
        return
    if config.run.dir and Path(config.run.dir).resolve() == folder:
        raise Refusal(f"run.dir is {source} itself, so its files would be read as text. Choose another run.dir.")
    # A way there that starts with `..` leaves the folder, and a hidden folder is not read.
    if cache and "/." not in "/" + os.path.relpath(Path(cache).resolve() / "file", folder):
        raise Refusal(
            f"data.cache_dir={cache} is inside {source}, so its files would be read as text. "
            f"Set data.cache_dir to a folder elsewhere, or narrow {source.key} with a glob."
        )


def sampled_files(source: Source) -> tuple[Path, ...]:
    return source.files[:: -(-len(source.files) // FILES_SAMPLED)]


def check_heads(source: Source, data: Data) -> None:
    has_text = False
    for file in sampled_files(source):
        first = partial(first_record, file, data.field)
        with pointing_to_chats(first, data.field, str(file)), open_reading(file, data.field) as reading:
            pieces = list(itertools.islice(read_pieces(reading), PIECES_SAMPLED))
        has_text |= len(pieces) == PIECES_SAMPLED or any(piece.text for piece in pieces)
    if len(source.files) <= FILES_SAMPLED and not has_text:
        raise source.holds_no_text()


def check_tokenizer(config: RunConfig, offline: bool) -> None:
    name, model = config.data.tokenizer, config.model
    if offline and needs_network(name, config.data.tokenizer_revision):
        return
    tokenizer = load_tokenizer(config.data)
    # Published models have such tokens, as Gemma 3 has one for images. The step watches for them.
    unused = tokenizer.added_at_end if model.hf.source else 0
    if max(tokenizer.size - unused, 1 + max([tokenizer.eos_id, *tokenizer.opening])) > model.vocab_size:
        smaller = "" if name == BYTES else ", or a smaller tokenizer such as data.tokenizer=bytes"
        way_out = f"Use model.vocab_size={tokenizer.size} or more{smaller}"
        if config.checkpoint.init_from:
            way_out = "Use the tokenizer that the weights were trained with, or resize their embedding in transformers"
        raise Refusal(
            f"data.tokenizer={name} has {tokenizer.size:,} tokens, more than {model.name}'s vocabulary of "
            f"{model.vocab_size:,}. {way_out}."
        )
