"""Searches the values of a run's open keys for the fastest settings that fit, and for leaner ones.

It needs only a resolved config, so it also serves a run that has started.
"""

import bisect
import functools
from collections.abc import Collection

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.ranges import divisors
from primus.errors import Refusal
from primus.kernels.catalog import check_kernels
from primus.plan.memory import capacity_gib, memory_of
from primus.plan.speed import relative_speed
from primus.plan.tunable import (
    ACCUMULATION,
    BATCH,
    CHECKPOINT,
    DEFERRED,
    FUSED,
    GATHERED,
    LIGHTER,
    open_keys,
    settings_at,
    untuned,
)
from primus.plugins import backend_of
from primus.runs.tuning import Settings
from primus.training.checkpointing_policies import POLICIES

FILL = 0.92
"""The fraction of the capacity that tuning fills: the guard's 95%, less the planner's median error."""
MODES = ("full", "selective", "none")
"""The checkpointing policies of a backend that makes its own step, from the least memory to the most."""
NOTICEABLE = 1.01
"""The least estimated gain for which other settings are preferred."""
_WITHIN_REACH = 0.85
"""Settings that are estimated at less than this fraction of the best speed are not worth timing."""
Keys = Collection[str]


def contenders(config: RunConfig, count: int = 4) -> list[Settings]:
    """Returns the settings that are worth timing: the run's own, the untuned ones if they fit, and then the next best.

    Those are the best by the estimate, the best if the links keep up, and then other local batches before other ways to
    gather and reduce. The list is empty if the run is not tuned.
    """
    if not config.tune:
        return []
    keys, recipe, floor = open_keys(config), untuned(config), _WITHIN_REACH * expected_speed(config)
    chosen = [config, *([recipe] if memory_of(recipe).fits else [])]
    options = (_fitted(each, keys, room_gib(config)) for batch in _splits(config, keys) for each in _ways(batch, keys))
    others = [each for each in options if each and expected_speed(each) >= floor and can_run(each)]
    others.sort(key=expected_speed, reverse=True)
    for speed in (relative_speed, speed_if_hidden):
        best = max([*chosen, *others], key=speed)
        chosen += [best] if speed(best) > NOTICEABLE * max(map(speed, chosen)) else []
    for telling in ((BATCH,), (BATCH, CHECKPOINT, GATHERED, DEFERRED)):
        for option in others:
            if all(settings_at(option, telling) != settings_at(each, telling) for each in chosen):
                chosen.append(option)
    found = [settings_at(each, keys) for each in chosen]
    return [each for at, each in enumerate(found) if each not in found[:at]][:count]


def leaner(config: RunConfig, keys: Keys, below_gib: float) -> Settings | None:
    """Returns the fastest values of the open keys that are estimated to need at most `below_gib`.

    If there are none, it returns the leanest, or None if the config needs no more than those.
    """
    found = fastest(config, keys, below_gib) or leanest(config, keys)
    return settings_at(found, keys) if memory_of(found).total_gib < memory_of(config).total_gib else None


def room_gib(config: RunConfig) -> float:
    """Returns the memory that tuning may fill."""
    return FILL * (capacity_gib(config) or float("inf"))


def speed_if_hidden(config: RunConfig) -> float:
    """Returns the speed if the links keep up, so that the collectives which run beside computation cost nothing."""
    return relative_speed(config, overlap=1.0)


def expected_speed(config: RunConfig) -> float:
    """Returns the speed that settings are ranked by: halfway between the estimate and `speed_if_hidden`.

    The published runs hardly settle how much communication is hidden, whereas recomputation is certain to cost time.
    """
    return (relative_speed(config) + speed_if_hidden(config)) / 2


def fastest(config: RunConfig, keys: Keys, limit_gib: float, least_speed: float = 0.0) -> RunConfig | None:
    """Returns the config with the open keys at their fastest values within the limit, or None if nothing fits.

    Settings whose estimated speed is below `least_speed` are left out.
    """

    def overflows(split: RunConfig) -> bool:
        return _gib(_with_policy(_ways(split, keys)[0], keys, "full")) > limit_gib

    splits, best, best_speed = _splits(config, keys), None, 0.0
    for split in reversed(splits[: 1 + bisect.bisect_left(splits[1:], True, key=overflows)]):
        ways = _ways(split, keys)
        # A smaller batch can only gain by recomputing less, so the search ends where even that would not be enough.
        if best and all(expected_speed(_with_policy(each, keys, "none")) <= best_speed for each in ways):
            break
        for option in filter(None, (_fitted(each, keys, limit_gib) for each in ways)):
            if (
                (speed := expected_speed(option)) > best_speed
                and relative_speed(option) >= least_speed
                and can_run(option)
            ):
                best, best_speed = option, speed
    return best


def leanest(config: RunConfig, keys: Keys) -> RunConfig:
    """Returns the config with the open keys at the values that need the least memory."""
    options = (_with_policy(_ways(split, keys)[0], keys, "full") for split in _splits(config, keys))
    return next(filter(can_run, options), config)


def lightest(config: RunConfig, keys: Keys, limit_gib: float) -> RunConfig:
    """Returns the config with as little recomputation as the limit allows, or with full recomputation if none fits."""
    return _fitted(config, keys, limit_gib) or _with_policy(config, keys, "full")


def batches(config: RunConfig) -> list[Settings]:
    """Returns the splits of the global batch into local batch and accumulation, smallest local batch first."""
    samples, unit = config.train.local_batch_size * config.train.grad_accum, backend_of(config).batch_unit(config)
    sizes = [size for size in divisors(samples) if size % unit == 0] or [config.train.local_batch_size]
    return [{BATCH: size, ACCUMULATION: samples // size} for size in sizes]


def reshardings(config: RunConfig, keys: Keys) -> list[Settings]:
    """Returns the open choices of how often FSDP gathers and reduces, in about the order of the memory they need."""
    train, layout = config.train, config.parallelism
    is_sharded, accumulates = layout.dp_shard * layout.cp > 1, train.grad_accum > 1
    gathered, deferred = [False], ["none"]
    if backend_of(config).shares_step and layout.pp == 1:
        gathered += [True] * is_sharded
        deferred = ["replicas" if accumulates and layout.dp_replicate > 1 else "none"]
        deferred += ["all"] * (accumulates and is_sharded)
    gathered = gathered if GATHERED in keys else [train.keep_gathered]
    deferred = deferred if DEFERRED in keys else [train.defer_reduction]
    return [{GATHERED: keeps, DEFERRED: defers} for defers in deferred for keeps in gathered]


def can_run(config: RunConfig) -> bool:
    """Returns whether the backend and the kernels take these settings."""
    try:
        (backend := backend_of(config)).check(config)
        if backend.chooses_kernels:
            check_kernels(config)
    except Refusal:
        return False
    return True


def _splits(config: RunConfig, keys: Keys) -> list[RunConfig]:
    return [updated(config, each) for each in batches(config)] if BATCH in keys else [config]


def _ways(config: RunConfig, keys: Keys) -> list[RunConfig]:
    return [updated(config, each) for each in reshardings(config, keys)]


def _fitted(config: RunConfig, keys: Keys, limit_gib: float) -> RunConfig | None:
    """Returns the config with the lightest open policy that stays within the limit, or None if none does."""

    @functools.cache
    def gib(policy: str, lighter: int = 0) -> float:
        return _gib(_with_policy(config, keys, policy, lighter))

    if gib("full") > limit_gib:
        return None
    if CHECKPOINT not in keys:
        return config
    by_layer = backend_of(config).shares_step
    policy = next(each for each in reversed(POLICIES if by_layer else MODES) if gib(each) <= limit_gib)
    if policy == "none" or not by_layer:
        return _with_policy(config, keys, policy)
    # Memory grows nearly in a line with the lighter layers, so interpolating takes fewer estimates than halving.
    fitting, too_many = (0, gib(policy)), (config.model.n_layers, gib(POLICIES[POLICIES.index(policy) + 1]))
    while (gap := too_many[0] - fitting[0]) > 1:
        count = fitting[0] + max(1, int(gap * (limit_gib - fitting[1]) / (too_many[1] - fitting[1])))
        tried = count, gib(policy, count)
        fitting, too_many = (tried, too_many) if tried[1] <= limit_gib else (fitting, tried)
    return _with_policy(config, keys, policy, fitting[0])


def _with_policy(config: RunConfig, keys: Keys, policy: str, lighter: int = 0) -> RunConfig:
    """Sets the policy if it is open. Fusing is open only where the untuned policy rules it out, and these do not."""
    if CHECKPOINT not in keys:
        return config
    return updated(config, {CHECKPOINT: policy, LIGHTER: lighter} | ({FUSED: True} if FUSED in keys else {}))


def _gib(config: RunConfig) -> float:
    return memory_of(config).total_gib
