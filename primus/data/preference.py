"""Prompts with a chosen and a rejected answer, and the file that keeps their scores under a run's starting weights."""

from __future__ import annotations

import zipfile
from typing import TYPE_CHECKING

from primus.config.schema import RunConfig
from primus.config.schema.data import Data
from primus.data.chat import CHAT_KEYS, Chat
from primus.data.loaders.base import Loader

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from primus.data.chat.packing import Examples

_LR_FACTOR = 1 / 20
"""The default learning rate, as a fraction of that for chats."""


class Preference(Chat):
    name, objective = "preference", "dpo"
    keys = CHAT_KEYS

    def train_on(self, data: Data) -> str:
        return "completion"

    def learning_rate(self, config: RunConfig) -> float:
        return super().learning_rate(config) * _LR_FACTOR

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.chat.loader import PackedLoader

        examples = self.examples(config)
        return PackedLoader(config, dp_rank, examples, self.read_reference(examples))

    def read_reference(self, examples: Examples) -> NDArray[np.float32] | None:
        """Returns the stored scores of every pair, `[pairs, 2]`, or None if their file is missing or damaged."""
        import numpy as np

        try:
            with np.load(examples.reference_file()) as stored:
                return stored["log_probabilities"]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def write_reference(self, config: RunConfig, scores: dict[int, list[float]]) -> None:
        """Stores the two scores of each pair, given by the pair's number. A pair too long for a sample gets NaN."""
        import io

        import numpy as np

        from primus.io.files import write_atomically

        examples, content = self.examples(config), io.BytesIO()
        table = np.full((len(examples.sizes), 2), np.nan, np.float32)
        table[list(scores)] = list(scores.values())
        np.savez(content, log_probabilities=table)
        examples.reference_file().parent.mkdir(exist_ok=True)
        write_atomically(examples.reference_file(), content.getvalue())
