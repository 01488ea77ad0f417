"""What the training loop asks of a rank's model and optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from primus.data.rank_group import RankGroup

if TYPE_CHECKING:
    import torch

    from primus.data.chat.prompts import Answer


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    lr: float
    metrics: dict[str, float] = field(default_factory=dict)
    """The global means of the objective's other terms, and the load of any experts."""


class Engine(Protocol):
    """One rank's part of the model and its optimizer. All ranks make each call together.

    A batch is a `Batch` for a language model and a `VideoBatch` for a video model.

    Two attributes are optional for a plug-in, and `TorchEngine` has both.

    - `accepts: Callable[[float, float], bool] | None` is set by the loop, if the description sets `REJECTS_STEPS`.
      `step` then calls it with the loss and the gradient norm, which are the same on all ranks and may not be finite,
      before it updates anything. If it returns False, `step` returns its result and leaves no other trace.
    - `arrived_at: float` is `time.perf_counter()` just before the last step's first collective. It shows a slow rank.
    """

    data_rank: int
    """Which share of the global batch this rank works on."""
    facts: dict[str, Any]
    """What was really built, for `result.json`."""
    notes: list[str]
    """What the user should know about it."""

    def step(self, batches: Sequence[Any]) -> StepResult:
        """One optimizer step."""

    def evaluate(self, batches: Sequence[Any]) -> float:
        """The mean loss over all ranks' batches. It changes nothing."""

    def weights(self) -> dict[str, torch.Tensor]:
        """The live tensors, to save or to load into, under names that do not depend on the layout.

        Each is whole, a DTensor, or another tensor that PyTorch's distributed checkpoints can save and load.
        """

    def optimizer_state(self) -> dict[str, torch.Tensor]:
        """Likewise for the optimizer."""

    def load_pretrained(self, folder: Path) -> None:
        """Takes the weights of a Hugging Face model folder."""

    def resume_at(self, steps_done: int) -> None:
        """Brings the schedule, and whatever follows from the weights, in line with what was loaded.

        A rollback loads and calls it between two steps.
        """


class VideoEngine(Engine, Protocol):
    def generate(self, folder: Path, share: RankGroup) -> dict[Path, str]:
        """Writes a video for each of the config's prompts. Returns every rank's files, with their prompts."""


class LanguageEngine(Engine, Protocol):
    """That of a backend whose description sets `FINE_TUNES`. It also takes `Batch.positions`, and has LoRA."""

    def answer(self, share: RankGroup) -> list[Answer]:
        """To each of the config's prompts."""

    def infer(self, compute: Callable[[Any, Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """`compute(model, batch)` without gradients, with the model as an objective sees it."""
