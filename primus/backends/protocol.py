"""What a backend gives the launcher, and what it gives the training loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from primus.config.schema import RunConfig

if TYPE_CHECKING:
    import torch

    from primus.data.protocol import Batch


class Description(Protocol):
    """A backend's `description` module. It never imports torch, and tests keep it true."""

    PACKAGES: tuple[str, ...]
    """The distributions whose versions a result records."""

    def check(self, config: RunConfig) -> list[str]:
        """Refuses what the backend cannot run, and returns notes for the user."""

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        """The run in the backend's own terms, by dotted name."""


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    lr: float


class Engine(Protocol):
    """One rank's part of the model and its optimizer. All ranks make each call together."""

    data_rank: int
    """Which share of the global batch this rank works on."""
    facts: dict[str, Any]
    """What was really built, for `result.json`."""
    notes: list[str]
    """What the user should know about it."""

    def step(self, batches: Sequence[Batch]) -> StepResult:
        """One optimizer step."""

    def evaluate(self, batches: Sequence[Batch]) -> float:
        """The mean loss over all ranks' batches. It changes nothing."""

    def weights(self) -> dict[str, torch.Tensor]:
        """The live tensors, to save or to load into, under names that do not depend on the layout."""

    def optimizer_state(self) -> dict[str, torch.Tensor]:
        """Likewise for the optimizer."""

    def load_pretrained(self, folder: Path) -> None:
        """Takes the weights of a Hugging Face model folder."""

    def resume_at(self, steps_done: int) -> None:
        """Brings the schedule, and whatever follows from the weights, in line with what was loaded."""


class EngineModule(Protocol):
    """A backend's `engine` module."""

    def build(self, config: RunConfig, device: torch.device) -> Engine:
        """Called once the process group is up."""

    def to_hugging_face(
        self, config: RunConfig, weights: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Saved weights under their names in `transformers`, reading one at a time."""
