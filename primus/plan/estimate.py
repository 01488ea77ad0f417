"""All that the planner says about a resolved run, and the same as plain JSON."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from primus.backends import describe_backend
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.families import parameters
from primus.plan.auto import Candidate
from primus.plan.derive import describe_layout
from primus.plan.memory import Memory, largest_batch, measurable_gib
from primus.plan.published import has_published_runs, matching_run
from primus.plan.speed import speed_of
from primus.plugins import family_of

MEDIAN_MEMORY_ERROR, MEDIAN_SPEED_ERROR = 0.03, 0.10
"""Against the published runs, rounded up. A test keeps them true."""


@dataclass(frozen=True)
class Plan:
    """A run that has passed its checks, and what it will cost."""

    config: RunConfig
    memory: Memory
    notes: tuple[str, ...] = ()
    """What the user should know before it starts."""
    remedies: tuple[str, ...] = ()
    """Overrides, each of which would leave room where there is too little."""
    layouts: tuple[Candidate, ...] = ()
    """What `parallelism=auto` picked, and then the runners-up."""

    @property
    def parameters(self) -> int:
        return parameters(self.config.model)

    @property
    def memory_gib(self) -> float:
        """The estimated peak of one device."""
        return self.memory.total_gib

    @property
    def fits(self) -> bool | None:
        """None if the device's memory is unknown."""
        return self.memory.fits

    def changed(self, changes: Mapping[str, Any]) -> "Plan":
        """With other values for keys that do not bear on the estimates."""
        return dataclasses.replace(self, config=updated(self.config, changes))


def record(plan: Plan) -> dict[str, Any]:
    """What `result.json` keeps, to be held against what the run measures."""
    config, memory, published = plan.config, plan.memory, matching_run(plan.config)
    return {
        "memory_gib": {"total": memory.total_gib, **memory.parts},
        "peak_memory_gib": measurable_gib(config, memory),
        "capacity_gib": memory.capacity_gib,
        "fits": memory.fits,
        "speed": _speed(config),
        "published": published
        and {
            "source": published.source,
            "loss": published.settings["train.loss"],
            "tokens_per_second_per_device": published.tokens_per_second_per_device,
            "peak_memory_gib": published.peak_memory_gib,
            "out_of_memory": published.out_of_memory,
        },
    }


def plan_document(plan: Plan) -> dict[str, Any]:
    """The answer to `task=plan`."""
    config = plan.config
    messages = describe_backend(config).collectives(config)
    return {
        "parameters": parameters(config.model),
        **family_of(config).flops(config),
        "parallelism": dataclasses.asdict(config.parallelism),
        "local_batch_size": config.train.local_batch_size,
        "global_batch_size": config.global_batch_size,
        **record(plan),
        "max_local_batch_size": largest_batch(updated(config, {"train.keep_gathered": False})),
        "remedies": list(plan.remedies),
        "collectives": [dataclasses.asdict(each) | {"bytes": each.bytes} for each in messages],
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


def _speed(config: RunConfig) -> dict[str, Any] | None:
    if (speed := speed_of(config)) is None:
        return None
    figures = dataclasses.asdict(speed) | {"median_error": MEDIAN_SPEED_ERROR if has_published_runs(config) else None}
    figures[f"{config.unit}_per_second_per_device"] = figures.pop("per_second_per_device")
    return figures
