"""Finds the settings that tell some runs apart."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from primus.config.convert import format_value
from primus.config.keys import effect_of
from primus.config.schema.effects import HELD, NOTHING
from primus.errors import Refusal
from primus.runs.sweep import REMOVED, read_points

Flat = dict[str, Any]
_DERIVED_FROM = {
    "train.global_batch_size": ("train.local_batch_size", "train.grad_accum", "nodes", "gpus_per_node", "parallelism"),
    "parallelism.dp_": ("nodes", "gpus_per_node", "parallelism"),
    "optimizer.warmup_steps": ("train.steps", "train.epochs", "train.tokens"),
    "train.steps": ("train.epochs", "train.tokens"),
    "train.keep_gathered": ("",),
    "train.defer_reduction": ("",),
    "train.fuse_projections": ("",),
    "checkpoint.on_stop": ("checkpoint.every",),
    "data.holdout": ("eval.every",),
}
"""The keys that each derived key follows from. It serves for runs that recorded no given keys."""


def swept_keys(root: Path) -> list[str]:
    """Returns the keys that the sweep in `root` varies, or none if there is no sweep."""
    try:
        points = [dict(each.lstrip("+~").partition("=")[::2] for each in point) for point in read_points(root)]
    except Refusal:
        return []
    return [key for key in _varying(points) if key != REMOVED]


def differing_keys(flats: Sequence[Flat]) -> list[str]:
    """Returns the keys that differ. Another model or GPU counts as one difference, however many keys it sets."""
    keys = [key for key in _varying(flats) if effect_of(key) not in (NOTHING, HELD)]
    groups = [key.removesuffix(".name") for key in keys if key.endswith(".name")]
    of_groups = [key for key in keys if (group := key.partition(".")[0]) in groups and _follows(key, [group], flats)]
    return groups + [key for key in keys if key not in of_groups]


def chosen_keys(keys: Sequence[str], flats: Sequence[Flat], given: Sequence[Collection[str]]) -> list[str]:
    """Returns `keys` without those that only follow from another, so that one override is one column."""

    def is_derived(key: str) -> bool:
        sources = next((sources for prefix, sources in _DERIVED_FROM.items() if key.startswith(prefix)), ())
        is_implied = bool(sources) and any(other.startswith(sources) for other in keys if other != key)
        if not all(given) or key == "train.steps":  # a length in epochs sets it too
            return is_implied or (all(given) and not any(key in each for each in given))
        return not any(key in each for each in given)

    kept = [key for key in keys if not is_derived(key)]
    for key in keys:
        if key not in kept and not (kept and _follows(key, kept, flats)):
            kept.append(key)
    return [key for key in keys if key in kept]


def value_of(key: str, flat: Flat) -> Any:
    """Returns a key's value, or the name of a group's option."""
    return flat.get(f"{key}.name", flat.get(key))


def _follows(key: str, others: Sequence[str], flats: Sequence[Flat]) -> bool:
    """Returns whether runs that agree in `others` always agree in `key`."""
    pairs = {
        (tuple(format_value(value_of(other, flat)) for other in others), format_value(value_of(key, flat)))
        for flat in flats
    }
    return len(pairs) == len(dict(pairs))


def _varying(flats: Sequence[Flat]) -> list[str]:
    keys = dict.fromkeys(key for flat in flats for key in flat)
    return [key for key in keys if any(flat.get(key) != flats[0].get(key) for flat in flats)]
