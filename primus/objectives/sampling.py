"""What is asked of an engine that samples from a language model, and what it gives back."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple


class SampleRequest(NamedTuple):
    """One prompt to continue."""

    prompt: Sequence[int]
    seed: int
    """The seed of this request's random numbers, so that the other requests of its batch do not change its tokens."""
    max_tokens: int
    temperature: float
    """The divisor of the logits. At 0 the likeliest token is always taken."""
    has_stopped: Callable[[list[int]], bool] | None = None
    """A test of the tokens sampled so far, which ends the completion when it returns True."""


class Completion(NamedTuple):
    """What the model wrote after one prompt."""

    tokens: list[int]
    """The sampled tokens, without the prompt's, and with those that stopped the completion."""
    log_probabilities: list[float]
    """Each token's log-probability at the request's temperature, or at a temperature of 1 if that was 0."""
    finish_reason: Literal["stop", "length"]
