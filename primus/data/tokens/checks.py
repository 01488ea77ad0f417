"""The quick checks of token ids that a launch makes."""

import itertools
from contextlib import closing
from pathlib import Path

from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.data.readers.discovery import Source
from primus.data.text.checks import PIECES_SAMPLED, sampled_files
from primus.data.versions import rules_of
from primus.errors import Refusal

_CHECKED_ROWS = 2**24
"""How many rows of each path's indexes a launch checks. The rest are checked when the files are hashed."""


def check_ids(config: RunConfig, source: Source) -> None:
    """Checks a sample of a source's ids against the model's vocabulary, and a sample of Megatron's indexes.

    Records are checked in full as they go into the cache, and Megatron's ids as they are read.
    """
    from primus.data.cache.megatron_hashes import unhashed_files
    from primus.data.readers.megatron import highest_sampled, indexed_shards
    from primus.data.readers.megatron_index import check_indexes
    from primus.data.readers.token_records import highest_id, read_rows, require_in_vocabulary

    is_strict = rules_of(config.data).checks_token_files
    if source.is_indexed:
        shards, unhashed = indexed_shards(source), set(unhashed_files(config.data, source))
        if is_strict:
            check_indexes([each for each in shards if each.file in unhashed], _CHECKED_ROWS)
            _require_documents(config, [each.file for each in shards if each.tokens and not each.documents])
        require_in_vocabulary(config, *highest_sampled(source))
        return
    for file in sampled_files(source):
        with closing(read_rows(file, config.data, [], checks_masks=is_strict)) as rows:
            require_in_vocabulary(config, *highest_id(itertools.islice(rows, PIECES_SAMPLED)))


def _require_documents(config: RunConfig, without_any: list[Path]) -> None:
    if without_any and config.isolates_documents and config.data.tokenizer == Data.tokenizer:
        raise Refusal(
            f"The index of {without_any[0]} marks no documents, so data.isolate_documents=true would isolate none. "
            "Give data.tokenizer, whose end token then ends each."
        )
