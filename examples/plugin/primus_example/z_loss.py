"""An objective: cross-entropy with PaLM's z-loss, which pulls the softmax's normaliser towards 1.

The launcher loads this module too, so it does not import torch.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from primus import api

if TYPE_CHECKING:
    from torch import Tensor


class ZLoss(api.Objective):
    name = "z_loss"
    needs_logits = True

    @dataclass(frozen=True)
    class Settings:
        """The keys `plugins.z_loss.*`."""

        coefficient: float

    def count(self, batch: api.Batch) -> int:
        return int((batch.labels != api.IGNORED).sum())

    def losses(self, config: api.RunConfig, model: api.LanguageModel, batch: api.Batch) -> dict[str, "Tensor"]:
        coefficient = api.plugin_settings(config, self.name, self.Settings).coefficient
        cross_entropy = model.cross_entropy(batch)
        log_z = model.logits(batch).float().logsumexp(-1)
        z_loss = (log_z.square() * model.tensor(batch.labels != api.IGNORED)).sum()
        return {"loss": cross_entropy + coefficient * z_loss, "cross_entropy": cross_entropy, "z_loss": z_loss}
