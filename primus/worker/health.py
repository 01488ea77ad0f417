"""Notices spikes in the loss and the gradient norm, and a run that has diverged. All ranks judge alike."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from primus.config.schema.training import Health

WINDOW = 50
_ENOUGH_STEPS, _LAST_STEPS, _SPIKES_KEPT = 20, 5, 100
_LOSS_RISE, _LOSS_FLOOR, _NORM_FACTOR = 0.1, 0.1, 4
"""The least that is a spike, however steady the run is: a share of the loss, nats, and a multiple of the norm."""
_FAR_FACTOR, _FAR_FLOOR = 2, 1
_SIGMAS_PER_MAD = 1.4826


@dataclass
class Watch:
    """A checkpoint holds it, so that a resumed run judges as an undisturbed one does."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    lowest: float | None = None
    """That the window's median loss has been."""
    has_diverged: bool = False
    """From when its last few steps are far above that, until they are back at it."""
    spikes: list[dict[str, Any]] = field(default_factory=list)
    """The newest ones."""
    recoveries: int = 0

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def with_steps_of(self, other: "Watch") -> "Watch":
        return replace(other, spikes=self.spikes, recoveries=self.recoveries)

    def spike_in(self, loss: float, norm: float, settings: Health) -> str | None:
        """In words."""
        if not (math.isfinite(loss) and math.isfinite(norm)):
            return f"the loss is {loss} and the gradient norm {norm}".replace("nan", "NaN")
        if not self.losses:
            return None
        usual, spread = _median_and_sigma(self.losses)
        if len(self.losses) < _ENOUGH_STEPS:
            limit, norm_limit = _far_above(max(self.losses)), math.inf
        else:
            limit = usual + max(settings.sigmas * spread, _LOSS_RISE * abs(usual), _LOSS_FLOOR)
            middle, spread = _median_and_sigma([math.log(each + 1e-12) for each in self.norms])
            norm_limit = math.exp(min(middle + max(settings.sigmas * spread, math.log(_NORM_FACTOR)), 700))
        if loss > limit:
            return f"the loss is {loss:.4g}, against a recent {usual:.4g}"
        if norm > norm_limit:
            return f"the gradient norm is {norm:.4g}, against a recent {statistics.median(self.norms):.4g}"
        return None

    def add_step(self, loss: float, norm: float) -> None:
        self.losses, self.norms = [*self.losses, loss][-WINDOW:], [*self.norms, norm][-WINDOW:]
        usual = statistics.median(self.losses)
        self.lowest = usual if self.lowest is None else min(self.lowest, usual)
        self.has_diverged = self._lately > (self.lowest if self.has_diverged else _far_above(self.lowest))

    def add_spike(self, step: int, what: str, action: str, **more: int) -> None:
        self.spikes = [*self.spikes, {"step": step, "what": what, "action": action, **more}][-_SPIKES_KEPT:]

    def describe_divergence(self) -> str:
        return f"its loss is near {self._lately:.4g}, and has been {self.lowest:.4g}"

    @property
    def _lately(self) -> float:
        return statistics.median(self.losses[-_LAST_STEPS:])


def _far_above(loss: float) -> float:
    return loss + (_FAR_FACTOR - 1) * abs(loss) + _FAR_FLOOR


def _median_and_sigma(values: Sequence[float]) -> tuple[float, float]:
    """From the median absolute deviation, which earlier spikes do not inflate."""
    middle = statistics.median(values)
    return middle, _SIGMAS_PER_MAD * statistics.median(abs(each - middle) for each in values)
