"""What one forward pass of one rank takes, as numpy arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    import numpy as np
    from numpy.typing import NDArray


IGNORED = -100
"""A label that counts for nothing in the loss."""

# The extras of a batch of preference pairs. A pair is two documents: its prompt with each of its two answers.
ANSWERS = "answers"
"""Each token's document. Number `2 * n` is the chosen answer of the batch's pair `n`, and padding comes last."""
PAIRS = "pairs"
"""Each pair's number in the data."""
REFERENCE = "reference"
"""The answers' log-probabilities under the starting weights, `[pairs, 2]`. It is absent until they are scored."""


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass of one rank. `inputs`, `labels` and `positions` are `[local_batch_size, seq_len]`.

    Unpacked pairs have twice the rows at half the length, and `data.group_by_length` makes the rows shorter.
    To change a batch, use `dataclasses.replace`, which keeps its other fields.
    """

    inputs: NDArray[np.int64]
    labels: NDArray[np.int64]
    """The token that should follow each input, or `IGNORED`."""
    positions: NDArray[np.int64] | None = field(default=None, kw_only=True)
    """Each token's position in its document. It is None unless the run isolates documents."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict, kw_only=True)
    """Any other arrays that the objective or the model needs, by name and of any shape."""
    step: StepCounts | None = field(default=None, kw_only=True)
    """The counts of the whole step. It is None if samples have no padding, since the counts are then constant."""


class StepCounts(NamedTuple):
    """The size of a step's global batch, without its padding."""

    tokens: int
    trained_tokens: int
    """The number of labels that count in the loss."""
    attention_span: float
    """The mean, over the tokens, of the length of a token's document."""
    tokens_so_far: int
    """The tokens of this step and of all steps before it."""
