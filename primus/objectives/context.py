"""What an objective's hooks are given: `PrepareContext` once at each start, and `BatchContext` at each step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from primus.config.schema import RunConfig
from primus.data.rank_group import RankGroup
from primus.objectives.sampling import Completion

if TYPE_CHECKING:
    import numpy as np
    import torch

    from primus.data.chat.prompts import Prompter


class ModelContext(Protocol):
    """What both contexts have. All ranks run a hook together."""

    @property
    def config(self) -> RunConfig: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def ranks(self) -> RankGroup:
        """This rank's number, and ways to gather a value from every rank and to show progress."""

    @property
    def data_rank(self) -> int:
        """The index of this rank's part of the global batch. Model-parallel ranks have the same index."""

    def infer(self, compute: Callable[[Any, Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """Returns `compute(model, batch)` without gradients, where `model` is what `Objective.losses` gets.

        Every rank must call it equally often.
        """


class PrepareContext(ModelContext, Protocol):
    """What `Objective.prepare` gets. The model is built, and has the random weights that the seed gives it."""

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run has saved a step, from which it is about to resume."""

    def load_starting_weights(self) -> None:
        """Gives the model the weights that the run began with, from `checkpoint.init_from`, if it has that key.

        A resumed run fails here if those weights have changed since its first start.
        """


class BatchContext(ModelContext, Protocol):
    """What `Objective.make_batches` gets.

    Its random numbers depend on the seed, the step, a sample's place in the global batch, and how many draws that
    place has had in this step. So a run that uses no others resumes bit for bit, and is the same under any layout.
    """

    @property
    def step(self) -> int:
        """The number of the step, from 1."""

    @property
    def places(self) -> Sequence[int]:
        """The place in the global batch of each of this rank's rows, batch after batch."""

    @property
    def text(self) -> Prompter:
        """The run's tokenizer and chat template, with `encode(prompt)`, `decode(tokens)` and `has_stopped(tokens)`."""

    def random(self, place: int) -> np.random.Generator:
        """Returns a generator of new random numbers for that place."""

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        max_tokens: int,
        places: Sequence[int] | None = None,
        temperature: float = 1.0,
        has_stopped: Callable[[list[int]], bool] | None = None,
    ) -> list[Completion]:
        """Continues each prompt's token ids with the current weights. Set `needs_sampling` for it.

        There is one prompt for each of `places`, which are this rank's own by default. Repeat a place to get several
        completions for it. A completion ends when `has_stopped(its tokens)` is true, at `max_tokens`, or when it
        fills a sample of `train.seq_len + 1` tokens with its prompt. Every rank must call this equally often.
        """

    def add_metric(self, name: str, values: Iterable[float]) -> None:
        """Adds the mean of all ranks' values to the step's metrics. Further calls with that name add more values."""
