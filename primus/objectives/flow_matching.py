"""Flow matching: the mean squared error of the predicted velocity from clean latents to noise."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from primus.config.schema import RunConfig
from primus.objectives import Objective

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

    from primus.data.video.batch import DiffusionBatch


class DiffusionModel(Protocol):
    """A diffusion model as an objective sees it."""

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """Returns the array on this rank's device."""

    def predict(self, batch: DiffusionBatch, latents: Tensor, sigmas: Tensor) -> Tensor:
        """Returns the output of the batch's expert for those noisy latents, given the batch's conditioning.

        `sigmas` has a noise level for each sample, or for each frame of each sample.
        """


class FlowMatching(Objective):
    name = "flow_matching"
    modality = "video"

    def count(self, batch: DiffusionBatch) -> int:
        return int(batch.counts.sum())

    def losses(self, config: RunConfig, model: DiffusionModel, batch: DiffusionBatch) -> dict[str, Tensor]:
        """Returns the sum of the samples' mean errors. A frame that the model is given clean is left out."""
        clean, noise, sigmas = map(model.tensor, (batch.latents, batch.noise, batch.sigmas))
        is_noisy = model.tensor(batch.is_noisy).to(clean.dtype)
        frame_sigmas = sigmas[:, None] * is_noisy
        noisy = clean.lerp(noise, frame_sigmas[:, None, :, None, None])
        # A timestep for each token takes far more memory than one for each sample.
        velocity = model.predict(batch, noisy, sigmas if batch.is_noisy.all() else frame_sigmas)
        by_frame = (velocity.float() - (noise - clean)).square().mean((1, 3, 4))
        by_sample = (by_frame * is_noisy).sum(1) / is_noisy.sum(1)
        return {"loss": (by_sample * model.tensor(batch.counts)).sum()}
