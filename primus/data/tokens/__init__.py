"""Text that is tokens already: Megatron's `.bin` and `.idx` files, or records with `input_ids`."""

import itertools
import os
import re
from contextlib import closing
from pathlib import Path

from primus.config.places import absolute
from primus.config.schema import RunConfig
from primus.config.schema.training import Data
from primus.data.files import INDEXED, Source, listed_paths, training_sources
from primus.data.text import PIECES_SAMPLED, LocalText, check_files, check_text_keys, check_tokenizer, sampled_files
from primus.errors import Refusal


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

    def inputs(self, config: RunConfig) -> list[str | None]:
        named = super().inputs(config)
        prefixes = [path.removesuffix(".bin").removesuffix(".idx") for path in filter(None, named)]
        return [*named, *(prefix + suffix for prefix in prefixes for suffix in INDEXED)]


def _check_ids(config: RunConfig, source: Source) -> None:
    """A sample of them. Records are checked in full as they go into the cache, and the rest as they are read."""
    from primus.data.tokens.indexed import highest_sampled
    from primus.data.tokens.rows import highest_of, read_rows, require_in_vocabulary

    if source.is_indexed:
        require_in_vocabulary(config, *highest_sampled(source))
        return
    for file in sampled_files(source):
        with closing(read_rows(file, config.data.field, [])) as rows:
            require_in_vocabulary(config, *highest_of(itertools.islice(rows, PIECES_SAMPLED)))
