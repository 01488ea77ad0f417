"""The source `data=tokens`: text that is already token ids, in Megatron's `.bin` and `.idx` files or as `input_ids`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from primus.config.places import absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.base import DataSummary, OnProgress
from primus.data.readers.files import INDEXED, listed_paths
from primus.data.text import LocalText
from primus.data.text.checks import check_files, check_text_keys, check_tokenizer
from primus.data.text.sources import training_sources
from primus.data.tokens.checks import check_ids
from primus.errors import Refusal
from primus.hardware.host import usable_cores

if TYPE_CHECKING:
    from primus.data.text.parts import Part


class LocalTokens(LocalText):
    """The source of token ids. Megatron's files are read in place, and records go through the token cache."""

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
        check_files(config, sources, lambda source, _: check_ids(config, source))
        if self.knows_tokenizer(config.data):
            check_tokenizer(config, offline)

    def missing_parts(self, config: Config) -> list[Part]:
        from primus.data.text.fingerprint import unhashed_parts

        return [*super().missing_parts(config), *unhashed_parts(config)]

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary:
        from primus.data.text.fingerprint import unhashed_parts
        from primus.data.text.workers import build_parts

        summary = super().prepare(config, on_progress)
        if config.runs_here and (parts := unhashed_parts(config)):  # on a cluster, the ranks divide this work
            total = sum(part.bytes for part in parts)
            build_parts(
                config.data, parts, config.data.workers or usable_cores(), lambda done: on_progress(done, total)
            )
        return summary

    def inputs(self, config: RunConfig) -> list[str | None]:
        named = super().inputs(config)
        prefixes = [path.removesuffix(".bin").removesuffix(".idx") for path in filter(None, named)]
        return [*named, *(prefix + suffix for prefix in prefixes for suffix in INDEXED)]
