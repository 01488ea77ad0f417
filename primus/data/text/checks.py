"""The quick checks of local files and of the tokenizer that a launch makes, for every source of text."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.data.conversations.hints import first_record, suggesting_chat_source
from primus.data.readers.discovery import Source
from primus.data.readers.documents import open_reading, read_pieces
from primus.data.readers.files import listed_paths
from primus.data.text.sources import eval_source
from primus.data.tokenizer import BYTES, load_tokenizer, needs_network
from primus.data.versions import rules_of
from primus.errors import Refusal

FILES_SAMPLED = 4
"""How many of a source's files a launch opens."""
PIECES_SAMPLED = 20
"""How many pieces or records a launch reads from the start of such a file."""


def check_files(config: RunConfig, training: list[Source], check_start: Callable[[Source, Data], None]) -> None:
    """Checks the training sources and `data.eval_path`, and calls `check_start` to check the first records of each."""
    sources = [*training, evaluation] if (evaluation := eval_source(config.data)) else training
    _check_no_file_is_shared(sources)
    for source in sources:
        _check_nothing_is_written_into(source, config)
        if rules_of(config.data).checks_first_records:
            check_start(source, config.data)


def unchecked_tokenizer(data: Data) -> list[str]:
    """Lists the tokenizer if an offline check cannot load it."""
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
    """Refuses a file that is in two sources, since it could be held out of one and trained on in the other."""
    if len(sources) < 2:
        return
    owners: dict[Path, Source] = {}
    for source in sources:
        for file in source.files:
            owner = owners.setdefault(file.resolve(), source)
            if owner is not source:
                raise Refusal(f"{file} is in both {owner} and {source}. Move it, or narrow one of them with a glob.")


def _check_nothing_is_written_into(source: Source, config: RunConfig) -> None:
    """Refuses a source that is the run's folder or contains the cache, whose files would be read as text.

    A run's folder deeper inside the source is fine: it is recognised by its files, and skipped.
    """
    folder, cache = Path(source.path).resolve(), config.data.cache_dir
    if not folder.is_dir():
        return
    if config.run.dir and Path(config.run.dir).resolve() == folder:
        raise Refusal(f"run.dir is {source} itself, so its files would be read as text. Choose another run.dir.")
    # A relative path with a part that starts with a dot either leaves the folder or is hidden, and so is not read.
    if cache and "/." not in "/" + os.path.relpath(Path(cache).resolve() / "file", folder):
        raise Refusal(
            f"data.cache_dir={cache} is inside {source}, so its files would be read as text. "
            f"Set data.cache_dir to a folder elsewhere, or narrow {source.key} with a glob."
        )


def sampled_files(source: Source) -> tuple[Path, ...]:
    """Returns up to `FILES_SAMPLED` of a source's files, evenly spread."""
    return source.files[:: -(-len(source.files) // FILES_SAMPLED)]


def check_first_records(source: Source, data: Data) -> None:
    """Reads the start of a few files, and refuses a source that cannot be read or is seen to hold no text."""
    has_text = False
    for file in sampled_files(source):
        first = partial(first_record, file, data.field)
        with suggesting_chat_source(first, data.field, str(file)), open_reading(file, data.field) as reading:
            pieces = list(itertools.islice(read_pieces(reading), PIECES_SAMPLED))
        has_text |= len(pieces) == PIECES_SAMPLED or any(piece.text for piece in pieces)
    if len(source.files) <= FILES_SAMPLED and not has_text:
        raise source.holds_no_text()


def check_tokenizer(config: RunConfig, offline: bool) -> None:
    """Refuses a tokenizer that cannot be loaded, or that has ids beyond the model's vocabulary."""
    name, model = config.data.tokenizer, config.model
    if offline and needs_network(name, config.data.tokenizer_revision):
        return
    tokenizer = load_tokenizer(config.data)
    # A published tokenizer may end in added tokens that its model lacks, as Gemma 3's has one for images. The training
    # step fails if such a token occurs.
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
