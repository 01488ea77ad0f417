"""Refuses data that cannot work, quickly and before anything is written."""

import dataclasses
import glob
import itertools
import os
from pathlib import Path

from primus.config.places import absolute, name_or_absolute
from primus.config.schema import RunConfig
from primus.config.schema.training import Data
from primus.data.documents import open_reading, read_pieces
from primus.data.files import Source, eval_source, listed_paths, training_sources
from primus.data.hub import dataset
from primus.data.video.manifest import check_clips
from primus.errors import Refusal

FILES_SAMPLED = 4
PIECES_SAMPLED = 20

KINDS_BY_KEY = {
    "path": ("text", "hub", "video"),
    "field": ("text", "hub", "video"),
    "eval_path": ("text", "hub", "video"),
    "weights": ("text",),
    "min_frames": ("video",),
    "buckets": ("video",),
    "subset": ("hub",),
    "split": ("hub",),
    "eval_split": ("hub",),
}


def absolute_paths(data: Data) -> Data:
    """The same data, found from any working folder. Names on the Hugging Face Hub stay as they are."""
    locate = name_or_absolute if data.kind == "hub" else _absolute_pattern
    paths = tuple(map(locate, listed_paths(data)))
    return dataclasses.replace(
        data,
        path=paths[0] if isinstance(data.path, str) else paths or None,
        eval_path=data.eval_path and _absolute_pattern(data.eval_path),
        cache_dir=data.cache_dir and absolute(data.cache_dir),
        tokenizer=data.tokenizer if data.tokenizer == "bytes" else name_or_absolute(data.tokenizer),
    )


def check_data(config: RunConfig, *, offline: bool) -> None:
    """With `offline`, whatever only the network could tell is left unchecked."""
    data = config.data
    _check_keys_fit_the_kind(data)
    if data.kind == "mock":
        return
    if data.kind == "video":
        check_clips(config)
        return
    if data.kind == "text":
        sources = training_sources(data)
        _check_text_keys(config)
    else:
        sources = []
        _check_hub_keys(config)
    if evaluation := eval_source(data):
        sources.append(evaluation)
    _check_no_file_is_shared(sources)
    for source in sources:
        _check_nothing_is_written_into(source, config)
        if data.reader_version > 1:  # otherwise the run has its tokens already, read by earlier rules
            _check_heads(source, data.field)
    streams = data.kind == "hub" and (dataset.is_local(data) or not offline)
    if streams:
        dataset.require_access(data)
    _check_tokenizer(config, offline)
    if streams:  # Last, since importing `datasets` takes seconds.
        dataset.open_split(data, data.split)
        if config.eval.every and not evaluation:
            dataset.open_split(data, data.eval_split)


def _absolute_pattern(pattern: str) -> str:
    """What is put in front of a glob is escaped, so that only what the user typed can match."""
    literal = absolute(pattern)
    if os.path.lexists(literal):
        return literal
    first, _, rest = pattern.partition("/")
    base, rest = (absolute(first), rest) if first.startswith("~") else (absolute("."), pattern)
    return str(Path(glob.escape(base), rest))


def _check_keys_fit_the_kind(data: Data) -> None:
    for key, kinds in KINDS_BY_KEY.items():
        if data.kind not in kinds and getattr(data, key) != getattr(Data, key):
            options = " or ".join(f"data={kind}" for kind in kinds)
            raise Refusal(f"data.{key} has no effect with data={data.kind}. Use {options}, or leave it out.")


def _check_text_keys(config: RunConfig) -> None:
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


def _check_hub_keys(config: RunConfig) -> None:
    data = config.data
    if len(listed_paths(data)) > 1:
        raise Refusal("data=hub streams one dataset. Give one data.path, or mix local files with data=text.")
    if config.eval.every and not data.eval_path and data.eval_split == data.split:
        raise Refusal(
            f"data.eval_split={data.eval_split} is the split that is trained on. "
            "Name another, or give local text as data.eval_path."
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


def _check_heads(source: Source, column: str | None) -> None:
    stride = -(-len(source.files) // FILES_SAMPLED)
    has_text = False
    for file in source.files[::stride]:
        with open_reading(file, column) as reading:
            pieces = list(itertools.islice(read_pieces(reading), PIECES_SAMPLED))
        has_text |= len(pieces) == PIECES_SAMPLED or any(piece.text for piece in pieces)
    if stride == 1 and not has_text:
        raise source.holds_no_text()


def _check_tokenizer(config: RunConfig, offline: bool) -> None:
    # Imported late so that a missing file is refused without waiting for numpy.
    from primus.data.tokenizer import BYTES, load_tokenizer, needs_network

    name, model = config.data.tokenizer, config.model
    if offline and needs_network(name):
        return
    size = load_tokenizer(name).size
    if size > model.vocab_size:
        smaller = "" if name == BYTES else ", or a smaller tokenizer such as data.tokenizer=bytes"
        raise Refusal(
            f"data.tokenizer={name} has {size:,} tokens, more than {model.name}'s vocabulary of "
            f"{model.vocab_size:,}. Use model.vocab_size={size} or more{smaller}."
        )
