"""The activation checkpointing policies, and which layer takes which. This module imports no torch."""

import functools

from primus.config.schema import Config

POLICIES = ("full", "attention", "projections", "gemms", "none")
"""The policies, from the least memory to the least recomputation.

`full` keeps only a block's input. `attention` also keeps attention's output, `projections` the outputs of the GEMMs
around attention, and `gemms` the outputs of all GEMMs. `none` keeps whatever the backward pass reads.
"""
KEEP_EXCHANGES = ("projections", "gemms", "none")
"""The policies under which a language model's block does not repeat the exchanges of Ulysses."""


def layer_policies(config: Config) -> tuple[str, ...]:
    """Returns the checkpointing policy of each layer."""
    return _spread(config.train.activation_checkpoint, config.train.lighter_layers, config.model.n_layers)


@functools.lru_cache(maxsize=256)
def _spread(policy: str, lighter: int, layers: int) -> tuple[str, ...]:
    """Gives `lighter` of the layers the next policy, which recomputes less.

    Those layers are spread evenly, so that every pipeline stage gets some. The last layer is always among them.
    """
    steps = ((index + 1) * lighter // layers - index * lighter // layers for index in range(layers))
    return tuple(POLICIES[POLICIES.index(policy) + 1] if step else policy for step in steps)


def describe_policies(config: Config) -> str:
    policy, lighter = config.train.activation_checkpoint, config.train.lighter_layers
    words = f"{policy.replace('none', 'no')} activation checkpointing"
    return (
        f"{words} ({layer_policies(config)[-1]} in {lighter} of {config.model.n_layers} layers)" if lighter else words
    )
