"""Refuses `precision.delayed` where a run could not keep a true history of its maxima."""

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plugins import backend_of

_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_SPLIT_BACKWARD = ("interleavedzerobubble", "zbvzerobubble", "dualpipev")
"""The pipeline schedules that ask only for the gradients of inputs and of weights, and so for no maxima."""
_OTHER_LAYERS = ("model.converters", "quantize.linear.float8.recipe_name")
"""TorchTitan's options that replace the layers that take delayed scales."""


def check_delayed_scaling(config: RunConfig) -> None:
    precision, overrides = config.precision, config.backend.overrides
    if not precision.delayed:
        return
    asked = "precision=fp8_delayed" if precision.name == "fp8_delayed" else "precision.delayed=true"
    if precision.scaling != "tensorwise":
        raise Refusal(f"{asked} needs one scale for each tensor. Use precision=fp8_delayed, and leave its scaling.")
    if backend_of(config).uses_transformer_engine:
        raise Refusal(
            f"{asked} saves its history in checkpoints, and backend={config.backend.name} cannot. Use precision=fp8 "
            "or backend=torchtitan. For a benchmark, add +backend.overrides.fp8_recipe=delayed to precision=fp8."
        )
    if not backend_of(config).delays_scales:
        raise Refusal(f"backend={config.backend.name} has no {asked}. Use precision=fp8.")
    if config.parallelism.tp > 1:
        raise Refusal(
            f"{asked} cannot be used with parallelism.tp, whose layers take their scales from the current tensor. "
            "Use precision=fp8, or parallelism.tp=1."
        )
    conflicts = {
        **dict.fromkeys(_OTHER_LAYERS, "chooses other FP8 layers"),
        "optimizer.early_step_in_backward": "would update the weights while the first step measures its maxima",
        f"{_SCHEDULE}_csv": "may split the backward pass, which would lose the maxima",
    }
    if str(overrides.get(_SCHEDULE)).lower() in _SPLIT_BACKWARD:
        conflicts[_SCHEDULE] = "splits the backward pass, which would lose the maxima"
    if key := next((key for key in conflicts if overrides.get(key)), None):
        raise Refusal(f"{asked} cannot be used with backend.overrides.{key}, which {conflicts[key]}. Leave one out.")
