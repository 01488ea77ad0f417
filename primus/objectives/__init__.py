"""Objectives: what training minimises.

The launcher imports these modules to check a config, so they import neither torch nor numpy as they load.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from primus.config.schema import Config, RunConfig
from primus.data.batches import Batch
from primus.errors import Refusal
from primus.objectives.context import BatchContext, PrepareContext
from primus.plugins import backend_of, family_of

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

_LARGEST_EXPONENT = 700
"""A little below the exponent at which a float overflows."""


class LanguageModel(Protocol):
    """A language model as an objective sees it. Calls with the same batch share one forward pass."""

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """Copies the array to this rank's device."""

    def cross_entropy(self, batch: Batch) -> Tensor:
        """Returns the cross-entropy, summed over the labels that are not `IGNORED`. `train.loss` names its kernel."""

    def log_probabilities(self, batch: Batch) -> Tensor:
        """Returns each label's log-probability, or 0 where it is `IGNORED`. This takes a forward pass of its own."""

    def logits(self, batch: Batch) -> Tensor:
        """Returns the logits, `[local_batch_size, seq_len, vocab_size]`. Set `needs_logits` to use them.

        They are whole on every tensor-parallel rank.
        """


class Objective(ABC):
    """The base class of objectives. The step divides each sum of `losses` by the `count` of the global batch.

    The launcher uses one instance for every run. A rank serves one run, so `prepare` may keep what it loads on `self`.
    """

    name: str
    modality = "language"
    """The kind of model that it trains. With `video`, it gets a diffusion model and its batches."""
    needs_logits = False
    """Whether it calls `model.logits`, which makes `train.loss=plain` the default."""
    needs_sampling = False
    """Whether it calls `context.sample`, which rules out the backends and layouts that cannot generate text."""
    has_reference = False
    """Whether it measures the model against its starting weights.

    Those weights are then kept for as long as the run, and only the objective's gradients may change the model.
    """

    @property
    def is_cross_entropy(self) -> bool:
        """Whether its loss is the plain cross-entropy, which has a perplexity, and which any backend can compute."""
        return False

    @property
    def chosen_by(self) -> str:
        """The override that a message should suggest in order to train by this objective."""
        return f"objective={self.name}"

    @property
    def makes_batches(self) -> bool:
        """Whether it overrides `make_batches`."""
        return type(self).make_batches is not Objective.make_batches

    def prepare(self, context: PrepareContext) -> None:
        """Runs on every rank at each start, after the model is built and before any checkpoint is loaded."""

    def make_batches(self, context: BatchContext, batches: Sequence[Any]) -> Sequence[Any]:
        """Returns the batches that this step trains on, given the loader's.

        Every rank must return equally many, each in the loader's shape. `Batch.extras` carries arrays to `losses`.
        """
        return batches

    def make_eval_batches(self, context: BatchContext, batches: Sequence[Any]) -> Sequence[Any]:
        """Returns the batches that `eval.every` scores, given all of this rank's held-out batches.

        An objective that overrides `make_batches` can be evaluated only if it overrides this too. A row whose labels
        are all `IGNORED` only fills up its batch, and must not count. Each evaluation gets the same random numbers.
        """
        return batches

    @abstractmethod
    def count(self, batch: Any) -> int:
        """Returns the number of units in the batch that the loss is a mean over, such as labels or clips."""

    @abstractmethod
    def losses(self, config: RunConfig, model: Any, batch: Any) -> dict[str, Tensor]:
        """Returns named sums over the batch, under the same names each time. "loss" is minimised; all are logged."""

    def perplexity(self, loss: float) -> float | None:
        """Returns the perplexity of a mean loss, or None if the loss is not a cross-entropy."""
        return math.exp(min(loss, _LARGEST_EXPONENT)) if self.is_cross_entropy else None

    def check(self, config: Config) -> None:
        """Refuses a run that cannot compute this objective."""
        key, family = f"objective={self.name}", family_of(config)
        if self.modality != family.modality:
            raise Refusal(
                f"{key} is for {self.modality} models, and {config.model.name} is not one. "
                "Leave objective out, or use another model."
            )
        if config.eval.every and self.makes_batches and type(self).make_eval_batches is Objective.make_eval_batches:
            raise Refusal(
                f"{key} makes its own batches, and does not say how to evaluate them. "
                "Leave out eval.every, or give the objective a method named make_eval_batches."
            )
        if family.reads_tokens and not self.is_cross_entropy:
            self._check_own_loss(config)
        if self.needs_sampling:
            self._check_sampling(config)

    def check_scoring(self, config: Config) -> None:
        """Refuses `task=eval`, which scores the loader's batches as they are, if this objective cannot."""
        if self.makes_batches:
            raise Refusal(
                f"task=eval scores the data as it is, and objective={self.name} makes its own batches. "
                "Leave objective out."
            )

    def _check_own_loss(self, config: Config) -> None:
        key, layout = f"objective={self.name}", config.parallelism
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

    def _check_sampling(self, config: Config) -> None:
        samples = f"objective={self.name} samples from the model"
        if not backend_of(config).fine_tunes:
            raise Refusal(f"{samples}, which backend={config.backend.name} cannot do. Use backend=torchtitan.")
        if split := [name for name in ("tp", "pp", "cp") if getattr(config.parallelism, name) > 1]:
            raise Refusal(f"{samples}, which Primus cannot do under parallelism.{split[0]}. Use parallelism=fsdp.")
