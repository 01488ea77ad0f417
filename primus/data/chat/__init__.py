"""The source `data=chat`: conversations from local files or from a dataset on the Hub."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.config.convert import updated
from primus.config.places import absolute_pattern
from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.base import DataSource, DataSummary, Limit, OnProgress
from primus.data.batches import Batch
from primus.data.chat.checks import check_chats
from primus.data.chat.pinning import unchecked_names
from primus.data.chat.sources import chat_sources, first_examples
from primus.data.loaders.base import Loader
from primus.data.loaders.identity import changed_data
from primus.data.readers.files import format_of, listed_paths
from primus.data.text.sources import eval_source
from primus.data.tokenizer import engine_and_settings
from primus.errors import Refusal
from primus.plugins import task_of

if TYPE_CHECKING:  # it imports numpy and Jinja, which a refusal should not wait for
    from primus.data.chat.packing import Examples

SAMPLES_IN_TRAINING = 4
"""How many of the data's conversations `generate.every` answers, if the user gives no prompts."""
CHAT_KEYS: tuple[str, ...] = ("path", "field", "eval_path", "subset", "split", "reasoning", "max_left_out")
CHAT_KEYS += ("pack", "group_by_length")
_LORA_LR, _AT_WIDTH, _HIGHEST_LR = 2e-4, 4096, 1e-3
"""The usual learning rate for the adapter of an 8B model, that model's width, and the most that a narrower one gets."""
_FEW_STEPS, _SHORTEST_SAMPLE = 100, 128


class Chat(DataSource):
    """The source of conversations, which are rendered through a chat template and packed into samples."""

    name, holds_out, preprocesses_on, packs = "chat", True, "host", True
    keys: tuple[str, ...] = (*CHAT_KEYS, "train_on", "isolate_documents")
    defaults: Mapping[str, Any] = {"train.epochs": 1, "optimizer.weight_decay": 0.0, "optimizer.min_lr_factor": 0.0}

    def train_on(self, data: Data) -> str:
        """Returns which tokens count in the loss: a value of `data.train_on`, or `completion` for a pair's answers."""
        return data.train_on

    def locate(self, path: str) -> str:
        """Returns a dataset's name on the Hub as it is, and any other path as an absolute one."""
        is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not format_of(Path(path))
        return path if is_name and not Path(path).parent.exists() else absolute_pattern(path)

    def check(self, config: RunConfig, *, offline: bool) -> None:
        check_chats(config, self.train_on(config.data), offline=offline)

    def unchecked(self, config: RunConfig) -> list[str]:
        names = [f"the dataset {source.path}" for source in chat_sources(config.data) if not source.files]
        return names + unchecked_names(config)

    def notes(self, config: RunConfig) -> list[str]:
        return [
            note
            for each in filter(None, [*chat_sources(config.data), eval_source(config.data)])
            for note in each.notes()
        ]

    def examples(self, config: Config, on_progress: OnProgress = lambda done, total: None) -> Examples:
        """Returns the tokenised conversations, after tokenising those that the cache lacks."""
        from primus.data.chat.prepare import prepare_examples

        return prepare_examples(config, chat_sources(config.data), self.train_on(config.data), on_progress)

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary:
        from primus.data.chat.prepare import summarise

        return summarise(self.examples(config, on_progress))

    def added_tokens(self, config: Config) -> dict[int, str]:
        """Returns the tokenizer's added tokens that occur in the training conversations, by their ids."""
        added = engine_and_settings(config.data)[0].get_added_tokens_decoder()
        used = set[int]().union(*(each.token_ids() for each in self.examples(config).training_sources))
        return {number: added[number].content for number in sorted(used & added.keys())}

    def learning_rate(self, config: RunConfig) -> float:
        """Returns a rate for LoRA that falls with the model's width, or a tenth of that for all the weights."""
        for_lora = float(f"{min(_LORA_LR * _AT_WIDTH / config.model.dim, _HIGHEST_LR):.2g}")
        return for_lora / (1 if config.lora.rank else 10)

    def fitted_seq_len(self, config: RunConfig, limit: Callable[[], Limit], on_progress: OnProgress) -> int:
        """Returns a length that holds the longest conversation for which there is room.

        If all conversations fit already, the length is halved for as long as they still fit and an epoch has few steps.
        A small set would otherwise make only a step or two.
        """
        examples, seq_len = self.examples(config, on_progress), config.train.seq_len
        if examples.record_sizes.max() > seq_len:
            room, advice = limit()
            examples = self.examples(updated(config, {"train.seq_len": room}), on_progress)
            examples.require_few_left_out(advice)
            if (longest := int(examples.record_sizes[examples.record_sizes <= room].max())) > seq_len:
                return min(room, -(-longest // _SHORTEST_SAMPLE) * _SHORTEST_SAMPLE)
        if task_of(config).only_infers:
            return seq_len
        shortest = max(examples.record_sizes[examples.record_sizes <= seq_len].max(), _SHORTEST_SAMPLE)
        while seq_len % 256 == 0 and seq_len // 2 >= shortest:
            if config.data.pack and examples.sizes.sum() >= _FEW_STEPS * config.global_batch_size * seq_len:
                break
            seq_len //= 2
        return seq_len

    def prompts(self, config: RunConfig) -> list[Any]:
        source = eval_source(config.data) or chat_sources(config.data)[0]
        examples = first_examples(config.data, source, self.train_on(config.data))
        firsts = (example.conversations[0] for example in examples)
        return [each for each in firsts if each.answers and each.answers[0]][:SAMPLES_IN_TRAINING]

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        if not config.dry_run and self.examples(config).fingerprint() != fingerprint:
            raise changed_data()

    def would_hold_out_seen(self, config: RunConfig, parent: RunConfig, position: dict[str, Any]) -> bool:
        branch = self.examples(config)
        if 0 < branch.holdout.bound <= position.get("holdout_below", 0):
            return False
        with suppress(Refusal):
            if (of_parent := self.examples(parent)).fingerprint() == position["identity"]["fingerprint"]:
                trained_on = of_parent.holdout.identities(of_parent.split[0])
                return not trained_on.isdisjoint(branch.holdout.identities(branch.split[1]))
        return not set(listed_paths(config.data)).isdisjoint(listed_paths(parent.data))  # the parent's data has changed

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.chat.loader import PackedLoader

        return PackedLoader(config, dp_rank, self.examples(config))

    def every_batch(self, config: RunConfig, dp_rank: int) -> Sequence[Callable[[], Batch]]:
        examples = self.examples(config)
        rows = examples.rows(sorted(itertools.chain(*examples.split)))
        return [partial(examples.batch, *each) for each in examples.shared_out(dp_rank, rows)]
