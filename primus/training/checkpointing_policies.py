"""The rungs of activation checkpointing, and which layer takes which. Imports no torch."""

import functools

from primus.config.schema import Config

POLICIES = ("full", "attention", "projections", "gemms", "none")
"""Each keeps more than the one before: a block's input; attention's output; those of the GEMMs around attention;
those of all GEMMs; whatever the backward pass reads."""


def layer_policies(config: Config) -> tuple[str, ...]:
    return _spread(config.train.activation_checkpoint, config.train.lighter_layers, config.model.n_layers)


@functools.lru_cache(maxsize=256)
def _spread(rung: str, lighter: int, layers: int) -> tuple[str, ...]:
    """Evenly, so that every stage of a pipeline has its share. The last layer is the first to get one."""
    steps = ((index + 1) * lighter // layers - index * lighter // layers for index in range(layers))
    return tuple(POLICIES[POLICIES.index(rung) + 1] if step else rung for step in steps)


def describe_policies(config: Config) -> str:
    rung, lighter = config.train.activation_checkpoint, config.train.lighter_layers
    words = f"{rung.replace('none', 'no')} activation checkpointing"
    return (
        f"{words} ({layer_policies(config)[-1]} in {lighter} of {config.model.n_layers} layers)" if lighter else words
    )
