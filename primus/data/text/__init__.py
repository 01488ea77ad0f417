"""The source `data=text`: local files of text, in any format that `readers.documents` reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.base import DataSource, DataSummary, OnProgress
from primus.data.batches import Batch
from primus.data.loaders.base import Loader
from primus.data.text.checks import (
    check_files,
    check_first_records,
    check_text_keys,
    check_tokenizer,
    unchecked_tokenizer,
)
from primus.data.text.sources import eval_source, training_sources
from primus.plugins import task_of

if TYPE_CHECKING:
    from primus.data.text.parts import Part


class LocalText(DataSource):
    """The source of local text, which is tokenised into the token cache before a run starts."""

    name, holds_out, preprocesses_on = "text", True, "host"
    keys: tuple[str, ...] = ("path", "field", "eval_path", "weights", "isolate_documents")
    tokenises_by_file = True

    def check(self, config: RunConfig, *, offline: bool) -> None:
        sources = training_sources(config.data)
        check_text_keys(config)
        check_files(config, sources, check_first_records)
        check_tokenizer(config, offline)

    def unchecked(self, config: RunConfig) -> list[str]:
        return unchecked_tokenizer(config.data)

    def notes(self, config: RunConfig) -> list[str]:
        sources = [*training_sources(config.data), eval_source(config.data)]
        return [note for each in filter(None, sources) for note in each.notes()]

    def missing_parts(self, config: Config) -> list[Part]:
        from primus.data.text.prepare import missing_parts

        return missing_parts(config, list(filter(None, [*training_sources(config.data), eval_source(config.data)])))

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary:
        from primus.data.text.prepare import prepare_texts, summarise, tokenised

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
        from primus.data.text.prepare import would_hold_out_seen

        return would_hold_out_seen(config, parent, position)

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.text.loader import MixedLoader

        return MixedLoader(config, dp_rank)

    def every_batch(self, config: RunConfig, dp_rank: int) -> Sequence[Callable[[], Batch]]:
        from primus.data.loaders.batching import shared_out, to_batches
        from primus.data.text.loader import every_sample

        def batch(samples: Sequence[Callable[[], Any]]) -> Batch:
            return to_batches(config, [read() for read in samples], 1)[0]

        return [partial(batch, samples) for samples in shared_out(config, dp_rank, every_sample(config))]
