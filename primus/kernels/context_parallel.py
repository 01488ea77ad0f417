"""Chooses between Ulysses and ring attention for a language model's `parallelism.cp`. This module imports no torch."""

from primus.config.schema import Config
from primus.errors import Refusal
from primus.kernels.head_shares import HeadShares, head_shares
from primus.plugins import backend_of, family_of, objective_of

_RING_OPTIONS = "parallelism.context_parallel_"
"""The prefix of TorchTitan's own options for its ring attention."""


def uses_ring(config: Config) -> bool:
    """Returns whether TorchTitan's ring attention splits the samples.

    `auto` takes it only for its own options, or where Ulysses would have to pad the heads.
    """
    layout, chosen = config.parallelism, config.kernels.context
    if layout.cp == 1 or not family_of(config).is_causal or chosen == "ulysses":
        return False
    pads_heads = bool(config.model.n_heads // layout.tp % layout.cp)
    return chosen == "ring" or bool(_ring_options(config)) or (pads_heads and not _ring_obstacle(config))


def uses_ulysses(config: Config) -> bool:
    return config.parallelism.cp > 1 and not uses_ring(config)


def shares_of(config: Config) -> HeadShares:
    """Returns the heads of one rank, as the keys of `model` state them. A ring divides no heads."""
    model, layout = config.model, config.parallelism
    ranks = 1 if uses_ring(config) else layout.cp
    return head_shares(model.n_heads // layout.tp, model.kv_heads // layout.tp, ranks)


def exchanged_values(config: Config) -> tuple[int, int]:
    """Returns the values that Ulysses sends for each of a rank's tokens: to attention, and back from it."""
    shares, (key_size, value_size) = shares_of(config), config.model.head_sizes
    inputs = shares.heads * key_size + shares.kv_heads * (key_size + value_size)
    return shares.ranks * inputs, shares.ranks * shares.heads * value_size


def check_context_parallelism(config: Config) -> list[str]:
    """Refuses a split that cannot work. Returns a note if Ulysses has to pad the heads."""
    cp, options = config.parallelism.cp, _ring_options(config)
    if cp == 1:
        return []
    if family_of(config).is_causal and (length := config.train.seq_len) % (2 * cp):  # a pair may take two rows
        raise Refusal(f"train.seq_len={length} cannot be split for this layout. Use a multiple of {2 * cp}.")
    if options and config.kernels.context == "ulysses":
        raise Refusal(f"{options[0]} is for ring attention, and kernels.context=ulysses was given. Leave one out.")
    if (config.kernels.context == "ring" or options) and (obstacle := _ring_obstacle(config)):
        way_out = f"Leave out {options[0]}, and use" if options else "Use"
        raise Refusal(f"Ring attention {obstacle}. {way_out} kernels.context=ulysses.")
    heads = config.model.n_heads // config.parallelism.tp
    if uses_ring(config) or not family_of(config).is_causal or not heads % cp:
        return []
    padded = shares_of(config).heads * cp
    return [
        f"parallelism.cp={cp} does not divide {heads} attention heads, so they are padded to {padded}, and attention "
        f"does {padded / heads - 1:.0%} more work."
    ]


def _ring_options(config: Config) -> list[str]:
    return [f"backend.overrides.{name}" for name in config.backend.overrides if name.startswith(_RING_OPTIONS)]


def _ring_obstacle(config: Config) -> str | None:
    """Returns the reason that the run cannot use ring attention, or None if it can."""
    kernel = config.kernels.attention
    obstacles = {
        "needs backend=torchtitan": not backend_of(config).builds_own_models,
        "needs GPUs": config.on_cpu,
        "cannot keep packed documents apart": config.isolates_documents,
        "cannot generate text": config.generates or objective_of(config).needs_sampling,
        f"cannot use kernels.attention={kernel}": kernel == "sdpa_math" or not kernel.startswith(("auto", "sdpa")),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
