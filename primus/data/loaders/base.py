"""The base class of loaders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from primus.config.schema import RunConfig

if TYPE_CHECKING:
    from primus.data.batches import Batch
    from primus.data.video.batch import DiffusionBatch

Batches = Sequence["Batch | DiffusionBatch"]
PositionT = TypeVar("PositionT", bound=Mapping[str, Any], default=Any)
"""The type of a loader's position: a `TypedDict` of JSON values, which a checkpoint keeps as `position.json`."""
GOES_ON = "The data goes on where the parent left it."


class Loader(ABC, Generic[PositionT]):
    """One data-parallel rank's view of the data, with a position from which a run can resume or branch."""

    @abstractmethod
    def next_step(self) -> Batches:
        """Returns this rank's `train.grad_accum` batches of the next step."""

    @abstractmethod
    def held_out(self) -> Batches:
        """Returns this rank's evaluation batches: the same ones at each call, and as many on every rank.

        Rows that only fill up a batch have `IGNORED` labels.
        """

    @abstractmethod
    def position(self) -> PositionT:
        """Returns where the next step starts.

        A checkpoint merges the top-level keys of all ranks, so ranks that report a key must report the same value.
        """

    @abstractmethod
    def seek(self, position: PositionT) -> None:
        """Moves to the merged position of all ranks, which may have been saved under another layout.

        It raises `Refusal` if the position is one in other data.
        """

    def carry_over(self, position: PositionT, parent: RunConfig) -> list[str]:
        """Moves a branch to where its parent stopped, and returns notes for the user.

        It is called before the first step, with the parent's config, whose settings may differ from the branch's. If it
        raises `Refusal`, the data starts from its beginning. By default, a branch can go on only with the same data.
        """
        self.seek(position)
        return [GOES_ON]
