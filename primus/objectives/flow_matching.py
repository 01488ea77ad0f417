"""Flow matching: the mean squared error of the predicted velocity from clean latents to noise."""

from __future__ import annotations

from typing import TYPE_CHECKING

from primus.config.schema import RunConfig
from primus.data.batches import VideoBatch
from primus.objectives import Objective, VideoModel

if TYPE_CHECKING:
    from torch import Tensor


class FlowMatching(Objective):
    name = "flow_matching"
    modality = "video"

    def count(self, batch: VideoBatch) -> int:
        return int(batch.counts.sum())

    def losses(self, config: RunConfig, model: VideoModel, batch: VideoBatch) -> dict[str, Tensor]:
        """A conditioning image is a first frame that stays clean, and is left out of the loss."""
        clean, noise, sigmas = map(model.tensor, (batch.latents, batch.noise, batch.sigmas))
        is_noisy = clean.new_ones(len(clean), clean.shape[2])
        is_noisy[:, 0] = model.tensor(~batch.starts_from_image)
        frame_sigmas = sigmas[:, None] * is_noisy
        noisy = clean.lerp(noise, frame_sigmas[:, None, :, None, None])
        # A timestep for each token takes far more memory than one for each sample.
        velocity = model.predict(batch, noisy, frame_sigmas if batch.starts_from_image.any() else sigmas)
        by_frame = (velocity.float() - (noise - clean)).square().mean((1, 3, 4))
        by_sample = (by_frame * is_noisy).sum(1) / is_noisy.sum(1)
        return {"loss": (by_sample * model.tensor(batch.counts)).sum()}
