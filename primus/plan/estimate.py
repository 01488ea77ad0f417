"""All that the planner says about a settled run, and the same as plain JSON."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from primus.backends import describe_backend
from primus.config.schema import RunConfig
from primus.data.video.shapes import clip_shape, latent_shape, tokens_per_sample
from primus.plan.arrange import changed
from primus.plan.auto import Candidate
from primus.plan.counts import flops_per_token, parameters, video_flops
from primus.plan.layout import describe_layout
from primus.plan.memory import Memory, largest_batch, measurable_gib
from primus.plan.published import has_published_runs, matching_run
from primus.plan.speed import speed_of

MEDIAN_MEMORY_ERROR, MEDIAN_SPEED_ERROR = 0.03, 0.10
"""Against the published runs, rounded up. A test keeps them true."""


@dataclass(frozen=True)
class Estimate:
    memory: Memory
    remedies: tuple[str, ...] = ()
    """Overrides, each of which would leave room where there is too little."""
    layouts: tuple[Candidate, ...] = ()
    """What `parallelism=auto` picked, and then the runners-up."""


def record(config: RunConfig, estimate: Estimate) -> dict[str, Any]:
    """What `result.json` keeps, to be held against what the run measures."""
    memory, published = estimate.memory, matching_run(config)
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


def document(config: RunConfig, estimate: Estimate) -> dict[str, Any]:
    """The answer to `task=plan`."""
    messages = describe_backend(config).collectives(config)
    return {
        "parameters": parameters(config.model),
        **_flops(config),
        "parallelism": dataclasses.asdict(config.parallelism),
        "local_batch_size": config.train.local_batch_size,
        "global_batch_size": config.global_batch_size,
        **record(config, estimate),
        "max_local_batch_size": largest_batch(changed(config, {"train.keep_gathered": False})),
        "remedies": list(estimate.remedies),
        "collectives": [dataclasses.asdict(each) | {"bytes": each.bytes} for each in messages],
        "layouts": [
            {
                "layout": describe_layout(each.config.parallelism),
                "local_batch_size": each.config.train.local_batch_size,
                "memory_gib": each.memory.total_gib,
                "relative_speed": each.relative_speed / estimate.layouts[0].relative_speed,
            }
            for each in estimate.layouts
        ],
    }


def _flops(config: RunConfig) -> dict[str, int]:
    if not config.model.is_video:
        return {"flops_per_token": flops_per_token(config.model, config.train.seq_len)}
    flops = video_flops(config, latent_shape(config.model, clip_shape(config)))
    return {"flops_per_token": flops // tokens_per_sample(config), "flops_per_sample": flops}


def _speed(config: RunConfig) -> dict[str, Any] | None:
    if (speed := speed_of(config)) is None:
        return None
    figures = dataclasses.asdict(speed) | {"median_error": MEDIAN_SPEED_ERROR if has_published_runs(config) else None}
    figures[f"{config.unit}_per_second_per_device"] = figures.pop("per_second_per_device")
    return figures
