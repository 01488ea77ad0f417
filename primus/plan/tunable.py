"""Says whether a run can be tuned, which of its keys tuning may change, and what it has changed."""

import re
from collections.abc import Collection
from operator import attrgetter
from typing import TypeVar

from primus.config.convert import format_value, updated
from primus.config.schema import Config, RunConfig
from primus.plan.capabilities import unplanned_options
from primus.plan.memory import capacity_gib
from primus.plugins import plugins_in_use, task_of
from primus.runs.tuning import Settings

BATCH, ACCUMULATION, CHECKPOINT = "train.local_batch_size", "train.grad_accum", "train.activation_checkpoint"
LIGHTER, GATHERED, DEFERRED = "train.lighter_layers", "train.keep_gathered", "train.defer_reduction"
FUSED, AUTO, UNTUNED = "train.fuse_projections", "plan.auto_checkpoint", "plan.untuned"
SPLIT, POLICY, RESHARDING = (BATCH, ACCUMULATION), (CHECKPOINT, LIGHTER), (GATHERED, DEFERRED)
DISPATCH = "kernels.dispatch"
"""The one key outside `train` that a back-off may set, if it was `auto`."""
C = TypeVar("C", bound=Config)
_DEPENDS_ON_THE_PASS = re.compile(r"dropout$|jitter|aux_loss|z_loss|load_balancing")
"""Matches the native options that draw noise, or add a loss, for each forward pass."""


def why_not_planned(config: Config) -> str | None:
    """Returns the reason that the planner cannot pick settings for the run, as the end of a sentence, or None."""
    if capacity_gib(config) is None:
        return f"needs to know the memory of hw={config.hw.name}. Set hw.memory_gib."
    if name := next(iter(unplanned_options(config)), None):
        return f"rests on the planner, which does not follow backend.overrides.{name}. Drop one."
    return None


def is_tuned_by_default(config: Config) -> bool:
    """Returns whether a run that says nothing of `tune` is tuned.

    A CPU's memory is the whole machine's, and a plug-in may need memory that the planner does not know of.
    """
    task = task_of(config)
    takes_steps = task.trains or task.mirrors or not task.starts  # a measurement and a plan stand for the real run
    return takes_steps and not (config.on_cpu or _uses_plugin(config, "tasks", "families", "backends", "objectives"))


def keys_to_tune(config: Config, given: Collection[str]) -> set[str]:
    """Returns the keys that tuning may change. Giving one of two keys that go together keeps both."""
    groups: list[tuple[str, ...]] = [(GATHERED,), (DEFERRED,)]
    if "tune" in given or not _split_changes_results(config):
        groups.append(SPLIT)
    if config.plan.auto_checkpoint or not any("recompute" in name for name in config.backend.overrides):
        groups.append(POLICY)
    return {key for group in groups if not any(each in given for each in group) for key in group}


def _split_changes_results(config: Config) -> bool:
    """Returns whether another split of the global batch into passes may change a step by more than rounding."""
    moe = config.model.moe
    balances_each_pass = config.model.n_moe_layers and moe.aux_loss != 0 and moe.aux_scope != "sample"
    has_native_option = any(
        value and _DEPENDS_ON_THE_PASS.search(key) for key, value in config.backend.overrides.items()
    )
    return bool(balances_each_pass or has_native_option or _uses_plugin(config, "data"))


def _uses_plugin(config: Config, *kinds: str) -> bool:
    return any(entry.group.removeprefix("primus.") in kinds for entry in plugins_in_use(config))


def open_keys(config: RunConfig, given: Collection[str] = ()) -> frozenset[str]:
    """Returns the keys that Primus chose for a resolved run, and may change.

    A tuned run records them. In any other they are the estimates' picks, less the keys that the user has `given`.
    """
    if config.tune:
        return frozenset(untuned_settings(config))
    return frozenset([*(key for key in RESHARDING if key not in given), *(POLICY * config.plan.auto_checkpoint)])


def settings_at(config: Config, keys: Collection[str]) -> Settings:
    """Returns the config's values of those keys, in a fixed order."""
    return {key: attrgetter(key)(config) for key in (*SPLIT, *POLICY, *RESHARDING, FUSED, DISPATCH) if key in keys}


def current_settings(config: Config) -> Settings:
    """Returns the values of the keys that tuning may change. There are none if the run is not tuned."""
    return settings_at(config, untuned_settings(config))


def untuned_settings(config: Config) -> Settings:
    """Returns the values that the tuned keys would have under `tune=false`."""
    return {f"train.{name}": value for name, value in config.plan.untuned.items()}


def untuned(config: C, keeping: Collection[str] = ()) -> C:
    """Returns the config with tuning's changes taken back, except for those to the keys in `keeping`."""
    return updated(config, {key: value for key, value in untuned_settings(config).items() if key not in keeping})


def with_open_keys(config: RunConfig, keys: Collection[str]) -> RunConfig:
    """Records in an untuned config that tuning may change those keys."""
    values = {key.removeprefix("train."): value for key, value in settings_at(config, keys).items()}
    return updated(config, {"tune": bool(values), UNTUNED: values})


def describe_changes(before: Settings, after: Settings) -> str:
    """Returns the settings that differ, in a phrase such as `train.local_batch_size 6 -> 1`."""
    changed = [key for key in after if after[key] != before[key]]
    return ", ".join(f"{key} {format_value(before[key])} -> {format_value(after[key])}" for key in changed)
