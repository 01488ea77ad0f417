"""Refuses `precision.output` where the output layer would not compute in FP8."""

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plugins import objective_of


def check_output_layer(config: RunConfig) -> None:
    if not config.precision.output:
        return
    if not (objective := objective_of(config)).is_cross_entropy:
        raise Refusal(
            f"precision.output=true is part of the fused cross-entropy, which {objective.chosen_by} does not use. "
            "Leave it out."
        )
    if not config.precision.scaling:
        raise Refusal(
            f"precision.output=true adds the output layer to a run's FP8 layers, and precision={config.precision.name} "
            "has none. Use precision=fp8, or precision.output=false."
        )
    if config.train.loss != "fused":
        raise Refusal(f"precision.output=true needs train.loss=fused, not {config.train.loss}. Change one of them.")
