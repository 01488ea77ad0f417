"""The base class of engines: what the training loop asks of a rank's model and optimizer.

The launching side names these types, so this module does not import torch.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.errors import RunFailure

if TYPE_CHECKING:
    import torch

    from primus.data.chat.prompts import Answer
    from primus.objectives.sampling import Completion, SampleRequest


@dataclass(frozen=True)
class StepResult:
    """The figures of one optimizer step. They are the same on every rank."""

    loss: float
    grad_norm: float
    lr: float
    metrics: dict[str, float] = field(default_factory=dict)
    """The global means of the objective's other terms, and the load of any experts."""


@dataclass(frozen=True)
class Samples:
    """What a model generated for the run's prompts. Every rank gets all ranks' samples."""

    answers: list[Answer] = field(default_factory=list)
    """A language model's answers, in the order of the prompts."""
    files: dict[Path, str] = field(default_factory=dict)
    """The files that a diffusion model wrote, each with its prompt."""


class Engine(ABC):
    """One rank's part of the model, and its optimizer. All ranks make each call together.

    A batch is whatever the run's data source makes, such as a `Batch` for a language model.
    """

    data_rank: int
    """The index of this rank's part of the global batch. Model-parallel ranks have the same index."""
    accepts: Callable[[float, float], bool] | None = None
    """The judge of each step, which the loop sets if `health.on_spike` may skip steps.

    `step` calls it before it updates anything, with the loss and the gradient norm. Those are the same on all ranks,
    and may not be finite. If it returns False, `step` returns its result and leaves no other trace.
    """
    arrived_at = 0.0
    """The `time.perf_counter()` just before the last step's first collective, by which a slow rank is found."""

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config, self._device, self._steps_done = config, device, 0
        self.facts: dict[str, Any] = {}
        """What was really built, for `result.json`."""
        self.notes: list[str] = []
        """What the user should know about the model that was built."""

    @abstractmethod
    def step(self, batches: Sequence[Any]) -> StepResult:
        """Takes one optimizer step on this rank's batches. It honours `accepts`, and sets `arrived_at`."""

    @abstractmethod
    def evaluate_terms(self, batches: Sequence[Any]) -> dict[str, float]:
        """Returns the mean of "loss" and of the objective's other terms over all ranks' batches. It changes nothing."""

    def evaluate(self, batches: Sequence[Any]) -> float:
        """Returns the mean loss over all ranks' batches."""
        return self.evaluate_terms(batches)["loss"]

    @abstractmethod
    def weights(self) -> dict[str, torch.Tensor]:
        """Returns the live weights, to save or to load into, under names that do not depend on the layout.

        Each is a whole tensor, a DTensor, or another tensor that PyTorch's distributed checkpoints can save and load.
        """

    @abstractmethod
    def optimizer_state(self) -> dict[str, torch.Tensor]:
        """Returns the optimizer's live tensors, in the same forms as `weights` and likewise named for any layout."""

    @abstractmethod
    def trained_parameters(self) -> dict[str, torch.Tensor]:
        """Returns the parameters that this rank trains, under the backend's names. It needs no other rank.

        A sharded parameter is a DTensor, or with Megatron this rank's slice. From the end of a step until the next one
        begins, `.grad` is the step's clipped gradient. It is None if the step did not use the parameter, or if the
        optimizer has freed it.
        """

    def resume_at(self, steps_done: int) -> None:
        """Brings the learning rate's schedule, and whatever follows from the weights, in line with what was loaded.

        A rollback loads a checkpoint and calls this between two steps.
        """
        self._steps_done = steps_done

    def load_pretrained(self, folder: Path) -> None:
        """Loads the weights of a Hugging Face model folder."""
        raise self._unsupported("start from a Hugging Face model")

    def infer(self, compute: Callable[[Any, Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """Returns `compute(model, batch)`, without gradients. `model` is the handle that an objective's loss gets."""
        raise self._unsupported("run an objective's own forward pass")

    def generate_samples(self, folder: Path, ranks: RankGroup) -> Samples:
        """Generates a sample for each of the run's prompts. Samples that are files go into `folder`, made if needed."""
        raise self._unsupported("generate samples")

    def sample(self, requests: Sequence[SampleRequest]) -> list[Completion]:
        """Continues each of this rank's prompts with the current weights, between two steps. It changes nothing.

        Ranks may have different numbers of prompts, even none.
        """
        raise self._unsupported("sample from the model")

    def _unsupported(self, action: str) -> RunFailure:
        return RunFailure(f"backend={self._config.backend.name} cannot {action}. Use another backend.")
