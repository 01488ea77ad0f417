"""The estimates of a resolved run, as a `Plan` and as JSON."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from primus.config.convert import to_flat, updated
from primus.config.schema import Request, RunConfig
from primus.families import parameters
from primus.families.network import network_of
from primus.plan.accuracy import accuracy_of
from primus.plan.auto import Candidate
from primus.plan.contenders import leanest
from primus.plan.derive import describe_layout
from primus.plan.measurements import basis_of
from primus.plan.memory import Memory, largest_batch, measurable_gib
from primus.plan.published import nearest_published
from primus.plan.speed import has_peaks, relative_speed, speed_of, speed_record
from primus.plan.tunable import POLICY, untuned_settings
from primus.plan.tune import tuning_done, what_tuning_gives
from primus.plugins import backend_of, family_of
from primus.runs.checkpoints import Lease

_CLEAR_GAIN = 1.02


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks, and what it will cost."""

    config: RunConfig
    memory: Memory
    notes: tuple[str, ...] = ()
    """Warnings that the user should see before the run starts."""
    find_remedies: Callable[[], Iterable[str]] = field(default=tuple, repr=False, compare=False)
    layouts: tuple[Candidate, ...] = ()
    """The layout that `parallelism=auto` picked, followed by the next best ones."""
    request: Request | None = None
    """The request that the plan was resolved from. It says which keys tuning may change."""
    lease: Lease | None = field(default=None, repr=False, compare=False)
    """The lease that keeps the run's starting checkpoint from being pruned until the run's folder is claimed."""

    @functools.cached_property
    def remedies(self) -> tuple[str, ...]:
        """Returns overrides that would each make room if memory is short. Finding them takes many estimates."""
        return tuple(self.find_remedies())

    @property
    def given(self) -> frozenset[str]:
        """Returns the keys that the user set."""
        return self.request.given if self.request else frozenset()

    @property
    def parameters(self) -> int:
        return parameters(self.config.model)

    @property
    def memory_gib(self) -> float:
        """Returns the estimated peak memory of one device."""
        return self.memory.total_gib

    @property
    def fits(self) -> bool | None:
        """Returns whether the run is estimated to fit in memory, or None if the device's memory is unknown."""
        return self.memory.fits

    def changed(self, changes: Mapping[str, Any]) -> "Plan":
        """Returns the plan with some keys changed. The estimates stay, so those keys must not affect them."""
        return replace(self, config=updated(self.config, changes))


def record(plan: Plan) -> dict[str, Any]:
    """Returns the estimates that `result.json` keeps, to be compared with what the run measures."""
    config, memory = plan.config, plan.memory
    return {
        "memory_gib": {"total": memory.total_gib, **memory.parts},
        "peak_memory_gib": measurable_gib(config, memory),
        "capacity_gib": memory.capacity_gib,
        "fits": memory.fits,
        "speed": _speed(config),
        "tuned": tuning_done(config),
        "measurement": _measurement(plan),
        "nearest_published": nearest_published(config),
    }


def plan_document(plan: Plan, *, with_tuning: bool = True) -> dict[str, Any]:
    """Returns the JSON answer to `task=plan`. Estimating `tune=true` takes most of the time, so a sweep skips it."""
    config = plan.config
    return {
        "parameters": parameters(config.model),
        "active_parameters": network_of(config.model).active if config.model.n_moe_layers else None,
        **family_of(config).flops(config),
        "parallelism": asdict(config.parallelism),
        "local_batch_size": config.train.local_batch_size,
        "global_batch_size": config.global_batch_size,
        **record(plan),
        "accuracy": {"memory": accuracy_of(config, "memory"), "speed": accuracy_of(config, "speed")},
        "max_local_batch_size": max_local_batch_size(config),
        "tuning": tuning(plan) if with_tuning else None,
        "remedies": list(plan.remedies),
        "collectives": [asdict(each) | {"bytes": each.bytes} for each in backend_of(config).collectives(config)],
        "layouts": [
            {
                "layout": describe_layout(each.config.parallelism),
                "local_batch_size": each.config.train.local_batch_size,
                "memory_gib": each.memory.total_gib,
                "relative_speed": each.relative_speed / plan.layouts[0].relative_speed,
            }
            for each in plan.layouts
        ],
        "notes": list(plan.notes),
    }


def max_local_batch_size(config: RunConfig) -> int | None:
    """Returns the largest local batch that fits, with the other keys that tuning would adjust at their leanest."""
    config = updated(config, {"train.keep_gathered": False, "train.defer_reduction": "none"})
    return largest_batch(leanest(config, untuned_settings(config).keys() & POLICY) if config.tune else config)


def tuning(plan: Plan) -> dict[str, Any] | None:
    """Returns what `tune=true` would change and gain, or None if the gain is small or the run does not fit as it is."""
    config = plan.config
    if not (plan.request and has_peaks(config.hw) and plan.fits and (tuned := what_tuning_gives(plan.request, config))):
        return None
    gain, before, after = relative_speed(tuned) / relative_speed(config), to_flat(config), to_flat(tuned)
    changes = {key: value for key, value in after.items() if key.startswith("train.") and value != before[key]}
    return {"relative_speed": gain, "changes": changes} if gain > _CLEAR_GAIN else None


def _speed(config: RunConfig) -> dict[str, Any] | None:
    if (speed := speed_of(config)) is None:
        return None
    return speed_record(config, speed) | {"median_error": accuracy_of(config, "speed")["median_error"]}


def _measurement(plan: Plan) -> dict[str, Any] | None:
    """Describes the measurement that the plan is based on, and which figures it sets, or returns None."""
    if not (basis := basis_of(plan.config)):
        return None
    found = basis.measurement
    return {
        "file": str(basis.file),
        "time": found.time,
        "differs_in": basis.differs_in,
        "peak_memory_gib": found.peak_memory_gib,
        "compute_seconds": found.compute_seconds,
        "sets_memory": plan.memory.is_measured,
        "sets_speed": has_peaks(plan.config.hw) and bool(found.planned_compute_seconds),
    }
