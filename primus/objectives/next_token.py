"""Next-token prediction: the mean cross-entropy over all labels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from primus.config.schema import RunConfig
from primus.data.batches import IGNORED, Batch
from primus.objectives import LanguageModel, Objective

if TYPE_CHECKING:
    from torch import Tensor


class NextToken(Objective):
    name = "next_token"

    @property
    def is_cross_entropy(self) -> bool:
        return type(self).losses is NextToken.losses  # a subclass may minimise something else

    def count(self, batch: Batch) -> int:
        return int((batch.labels != IGNORED).sum())

    def losses(self, config: RunConfig, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        return {"loss": model.cross_entropy(batch)}
