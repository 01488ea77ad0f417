"""Text that is tokens already: Megatron's `.bin` and `.idx` files, or records with `input_ids`."""

from __future__ import annotations

import itertools
import os
import re
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from primus.config.places import absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Data
from primus.data.base import OnProgress
from primus.data.readers.files import INDEXED, Source, listed_paths
from primus.data.text import PIECES_SAMPLED, LocalText, check_files, check_text_keys, check_tokenizer, sampled_files
from primus.data.text.sources import training_sources
from primus.data.versions import rules_of
from primus.errors import Refusal
from primus.hardware.host import usable_cores

if TYPE_CHECKING:
    from primus.data.cache.prepare import DataSummary
    from primus.data.text.parts import Part

_CHECKED_ROWS = 2**24
"""A launch checks this many rows of each path's indexes. The rest are checked as the files are read through."""


class LocalTokens(LocalText):
    name = "tokens"

    def locate(self, path: str) -> str:
        return absolute(path) if os.path.lexists(f"{absolute(path)}.idx") else super().locate(path)

    def knows_tokenizer(self, data: Data) -> bool:
        return data.tokenizer != Data.tokenizer

    def check(self, config: RunConfig, *, offline: bool) -> None:
        missing = [path for path in listed_paths(config.data) if not any(map(os.path.lexists, (path, f"{path}.idx")))]
        if any(re.match(r"\d*\.?\d+( |$)", Path(path).name) for path in missing) and not config.data.weights:
            raise Refusal("data.path has weights among its paths. Give data.path=[a,b] data.weights=[0.3,0.7].")
        sources = training_sources(config.data)
        check_text_keys(config)
        check_files(config, sources, lambda source, _: _check_ids(config, source))
        if self.knows_tokenizer(config.data):
            check_tokenizer(config, offline)

    def missing_parts(self, config: Config) -> list[Part]:
        from primus.data.text.fingerprint import unread_parts

        return [*super().missing_parts(config), *unread_parts(config)]

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary:
        from primus.data.text.fingerprint import unread_parts
        from primus.data.text.workers import build_parts

        summary = super().prepare(config, on_progress)
        if config.runs_here and (parts := unread_parts(config)):  # a cluster's ranks share them out
            total = sum(part.bytes for part in parts)
            build_parts(
                config.data, parts, config.data.workers or usable_cores(), lambda done: on_progress(done, total)
            )
        return summary

    def inputs(self, config: RunConfig) -> list[str | None]:
        named = super().inputs(config)
        prefixes = [path.removesuffix(".bin").removesuffix(".idx") for path in filter(None, named)]
        return [*named, *(prefix + suffix for prefix in prefixes for suffix in INDEXED)]


def _check_ids(config: RunConfig, source: Source) -> None:
    """A sample of them. Records are checked in full as they go into the cache, and the rest as they are read."""
    from primus.data.tokens.contents import unread_files
    from primus.data.tokens.index_check import check_indexes
    from primus.data.tokens.indexed import highest_sampled, indexed_shards
    from primus.data.tokens.rows import highest_of, read_rows, require_in_vocabulary

    if source.is_indexed:
        shards, unread = indexed_shards(source), set(unread_files(config.data, source))
        if rules_of(config.data).checks_token_files:
            check_indexes([each for each in shards if each.file in unread], _CHECKED_ROWS)
            _require_documents(config, [each.file for each in shards if each.tokens and not each.documents])
        require_in_vocabulary(config, *highest_sampled(source))
        return
    for file in sampled_files(source):
        with closing(read_rows(file, config.data, [])) as rows:
            require_in_vocabulary(config, *highest_of(itertools.islice(rows, PIECES_SAMPLED)))


def _require_documents(config: RunConfig, without_any: list[Path]) -> None:
    if without_any and config.isolates_documents and config.data.tokenizer == Data.tokenizer:
        raise Refusal(
            f"The index of {without_any[0]} marks no documents, so data.isolate_documents=true would isolate none. "
            "Give data.tokenizer, whose end token then ends each."
        )
