"""Local text, in any of the formats that `documents` reads."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Data
from primus.data.base import DataSource, Loader, OnProgress
from primus.data.batches import Batch
from primus.data.conversations import first_record, pointing_to_chats
from primus.data.readers.documents import open_reading, read_pieces
from primus.data.readers.files import Source, listed_paths
from primus.data.text.sources import eval_source, training_sources
from primus.data.tokenizer import BYTES, load_tokenizer, needs_network
from primus.data.versions import rules_of
from primus.errors import Refusal
from primus.plugins import task_of

if TYPE_CHECKING:
    from primus.data.cache.prepare import DataSummary
    from primus.data.text.parts import Part

FILES_SAMPLED = 4
PIECES_SAMPLED = 20


class LocalText(DataSource):
    name, holds_out, preprocesses_on = "text", True, "host"
    keys: tuple[str, ...] = ("path", "field", "eval_path", "weights", "isolate_documents")
    tokenises_by_file = True

    def check(self, config: RunConfig, *, offline: bool) -> None:
        sources = training_sources(config.data)
        check_text_keys(config)
        check_files(config, sources, check_heads)
        check_tokenizer(config, offline)

    def unchecked(self, config: RunConfig) -> list[str]:
        return unchecked_tokenizer(config.data)

    def notes(self, config: RunConfig) -> list[str]:
        sources = [*training_sources(config.data), eval_source(config.data)]
        return [note for each in filter(None, sources) for note in each.notes()]

    def missing_parts(self, config: Config) -> list[Part]:
        from primus.data.cache.prepare import missing_parts

        return missing_parts(config, list(filter(None, [*training_sources(config.data), eval_source(config.data)])))

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary:
        from primus.data.cache.prepare import prepare_texts, summarise, tokenised

        if task_of(config).only_infers:  # any length can be scored
            return summarise(config, tokenised(config, training_sources(config.data), on_progress), None)
        return summarise(config, *prepare_texts(config, training_sources(config.data), on_progress))

    def look_up(self, config: Config) -> None:
        from primus.data.text.fingerprint import hash_ahead

        hash_ahead(config)

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        from primus.data.text.fingerprint import require_same_text

        require_same_text(config, trained, fingerprint)

    def would_hold_out_seen(self, config: RunConfig, parent: RunConfig, position: dict[str, Any]) -> bool:
        from primus.data.cache.prepare import would_hold_out_seen

        return would_hold_out_seen(config, parent, position)

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.text.loader import MixedLoader

        return MixedLoader(config, dp_rank)

    def every_batch(self, config: RunConfig, dp_rank: int) -> Sequence[Callable[[], Batch]]:
        from primus.data.loaders import shared_out, to_batches
        from primus.data.text.loader import every_sample

        def batch(samples: Sequence[Callable[[], Any]]) -> Batch:
            return to_batches(config, [read() for read in samples], 1)[0]

        return [partial(batch, samples) for samples in shared_out(config, dp_rank, every_sample(config))]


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
