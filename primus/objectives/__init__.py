"""Objectives: what training minimises.

The launcher imports these modules to check a config, so they import neither torch nor numpy as they load.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, Protocol

from primus.config.schema import Config, RunConfig
from primus.data.batches import Batch, VideoBatch
from primus.errors import Refusal
from primus.plugins import backend_of, family_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor


class LanguageModel(Protocol):
    """A language model as an objective sees it. Calls with the same batch share one forward pass."""

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """The array on this rank's device."""

    def cross_entropy(self, batch: Batch) -> Tensor:
        """Summed over the labels that are not `IGNORED`, by the kernel that `train.loss` names."""

    def log_probabilities(self, batch: Batch) -> Tensor:
        """Of each label, in its shape; 0 for one that is `IGNORED`. It takes a forward pass of its own."""

    def logits(self, batch: Batch) -> Tensor:
        """`[local_batch_size, seq_len, vocab_size]`, whole on every tensor-parallel rank. Set `needs_logits` for it."""


class VideoModel(Protocol):
    """A video model as an objective sees it."""

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """The array on this rank's device."""

    def predict(self, batch: VideoBatch, latents: Tensor, sigmas: Tensor) -> Tensor:
        """The output of the batch's expert for noisy latents, given a noise level for each sample or each frame."""


class Objective(ABC):
    """One stateless instance serves every run. The step divides each sum by the count over the global batch."""

    name: str
    modality = "language"
    """With `video`, it takes a `VideoModel` and a `VideoBatch` in place of a `LanguageModel` and a `Batch`."""
    needs_logits = False
    """Whether it calls `model.logits`, which makes `train.loss=plain` the default."""
    has_reference = False
    """Whether it measures the model against its starting weights. Only its gradients may then change the model."""

    @abstractmethod
    def count(self, batch: Any) -> int:
        """The number of units in the batch that the loss is a mean over, such as labels or clips."""

    @abstractmethod
    def losses(self, config: RunConfig, model: Any, batch: Any) -> dict[str, Tensor]:
        """Named sums over the batch, the same names every time. "loss" is minimised, and the others are logged."""

    def check(self, config: Config) -> None:
        """Refuses a run that cannot compute it."""
        key, layout = f"objective={self.name}", config.parallelism
        if self.modality != family_of(config).modality:
            raise Refusal(
                f"{key} is for {self.modality} models, and {config.model.name} is not one. "
                "Leave objective out, or use another model."
            )
        if self.modality == "video" or self.name == "next_token":
            return
        # Megatron's schedules and torch's pipeline schedules compute the cross-entropy themselves.
        if backend_of(config).computes_own_loss:
            raise Refusal(
                f"backend={config.backend.name} computes its own loss, and cannot run {key}. Use backend=torchtitan."
            )
        if layout.pp > 1:
            raise Refusal(f"A pipeline computes its own loss, and cannot run {key}. Use parallelism.pp=1.")
        if self.needs_logits and layout.cp > 1:
            raise Refusal(f"{key} needs the logits of whole sequences, which are split here. Use parallelism.cp=1.")
        if self.needs_logits and config.train.loss != "plain":
            raise Refusal(f"{key} needs the logits, which train.loss={config.train.loss} hides. Use train.loss=plain.")
