"""Notices spikes in the loss and the gradient norm, and a run that has diverged. All ranks reach one verdict."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from primus.config.schema.training import Health
from primus.runs.metrics import far_above

WINDOW = 50
_ENOUGH_STEPS, _LEVEL_STEPS, _LAST_STEPS, _SPIKES_KEPT = 20, 10, 5, 100
_LOSS_FACTOR, _LOSS_FLOOR, _NORM_FACTOR = 1.1, 0.1, 4
"""The smallest rise that is a spike, however steady the run is: a factor and a margin for the loss, and a factor
for the gradient norm."""
_RECOVERED = 0.05
"""A run has recovered once its loss is within this fraction of its lowest."""
_SIGMAS_PER_CHANGE = 1.4826 / math.sqrt(2)
"""The standard deviation of normal noise, as a multiple of the median change from one value to the next."""


@dataclass
class Watch:
    """A run's recent losses and gradient norms, and its spikes.

    A checkpoint holds this record, so that a resumed run judges its steps as an unbroken run would.
    """

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    lowest: float | None = None
    """The lowest that the window's median loss has been."""
    peak: float | None = None
    """The highest loss since the last few steps rose far above `lowest`. It is None once the loss is back there."""
    spikes: list[dict[str, Any]] = field(default_factory=list)
    """The newest spikes, as `result.json` lists them."""
    recoveries: int = 0
    healthy_step: int | None = None
    """The newest checkpoint that was saved with no sign of a divergence, which takes some steps to be sure of."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def with_steps_of(self, other: "Watch") -> "Watch":
        """Returns the other record's losses and norms, with this record's spikes and count of recoveries."""
        return replace(other, spikes=self.spikes, recoveries=self.recoveries)

    def spike_in(self, loss: float, norm: float, settings: Health) -> str | None:
        """Returns a description of the spike that a step with these figures would be, or None if it is no spike."""
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return f"the loss is {loss:.4g} and the gradient norm {norm:.4g}".replace("nan", "NaN")
        if not self.losses:
            return None
        usual_loss, usual_norm = (statistics.median(each[-_LEVEL_STEPS:]) for each in (self.losses, self.norms))
        if len(self.losses) < _ENOUGH_STEPS:
            loss_limit, norm_limit = far_above(max(self.losses)), math.inf
        else:
            loss_limit = max(usual_loss * _factor(self.losses, settings), _slightly_above(usual_loss))
            norm_limit = usual_norm * max(_factor(self.norms, settings), _NORM_FACTOR)
        if loss > loss_limit:
            return f"the loss is {loss:.4g}, against a recent {usual_loss:.4g}"
        return f"the gradient norm is {norm:.4g}, against a recent {usual_norm:.4g}" if norm > norm_limit else None

    def add_step(self, loss: float, norm: float) -> None:
        self.losses, self.norms = [*self.losses, loss][-WINDOW:], [*self.norms, norm][-WINDOW:]
        usual = statistics.median(self.losses)
        self.lowest = usual if self.lowest is None else min(self.lowest, usual)
        if max(usual, self._lately) <= self.lowest + _RECOVERED * abs(self.lowest):
            self.peak = None
        elif self.has_diverged or self._lately > far_above(self.lowest):
            self.peak = max(self.peak or loss, *self.losses[-_LAST_STEPS:])

    @property
    def has_diverged(self) -> bool:
        return self.peak is not None

    def note_save(self, step: int, settings: Health, *, is_last: bool) -> None:
        """Takes the step as healthy unless the loss has just jumped, or has crept up and may be about to diverge."""
        if self.lowest is None or self.has_diverged:
            return
        earlier = Watch(self.losses[:-_LAST_STEPS], self.norms[:-_LAST_STEPS])
        has_jumped = earlier.spike_in(max(self.losses[-_LAST_STEPS:]), max(self.norms[-_LAST_STEPS:]), settings)
        level = statistics.median(self.losses[-(WINDOW if is_last else _LEVEL_STEPS) :])  # noise must not mark the end
        if not has_jumped and level <= _slightly_above(self.lowest):
            self.healthy_step = step

    def add_spike(self, step: int, what: str, action: str, **more: int) -> None:
        self.spikes = [*self.spikes, {"step": step, "what": what, "action": action, **more}][-_SPIKES_KEPT:]

    def describe_divergence(self) -> str:
        return f"its loss rose from {self.lowest:.4g} to {self.peak:.4g}"

    @property
    def _lately(self) -> float:
        return statistics.median(self.losses[-_LAST_STEPS:])


def _slightly_above(loss: float) -> float:
    return max(loss * _LOSS_FACTOR, loss + _LOSS_FLOOR)


def _factor(values: Sequence[float], settings: Health) -> float:
    """Returns the factor that amounts to `health.sigmas` standard deviations of the values' logarithm.

    The deviation is estimated from the median change between steps, which neither a trend nor a spike inflates.
    """
    logarithms = [math.log(max(each, 1e-12)) for each in values]
    change = statistics.median(abs(after - before) for before, after in itertools.pairwise(logarithms))
    return math.exp(min(settings.sigmas * _SIGMAS_PER_CHANGE * change, 700))
