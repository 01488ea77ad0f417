"""Spends the memory that a run has on speed: `train.activation_checkpoint=auto`, `tune=true`, and their defaults."""

import bisect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from primus.config.convert import updated
from primus.config.schema import Config, Request, RunConfig
from primus.config.schema.ranges import divisors
from primus.errors import Refusal, one_of
from primus.plan.capabilities import unplanned_options
from primus.plan.memory import ROOMY, capacity_gib, memory_of
from primus.plan.speed import relative_speed
from primus.plugins import backend_of
from primus.training.checkpointing_policies import POLICIES

BATCH, ACCUMULATION, CHECKPOINT = "train.local_batch_size", "train.grad_accum", "train.activation_checkpoint"
LIGHTER, GATHERED, DEFERRED = "train.lighter_layers", "train.keep_gathered", "train.defer_reduction"
FUSED, AUTO = "train.fuse_projections", "plan.auto_checkpoint"
FILL = 0.92
"""The fraction of the capacity that tuning fills when asked to: the guard's 95%, less the planner's median error."""
SPARE = 0.75
"""The fraction up to which memory is traded for speed without being asked. It leaves room for the planner's worse
misses."""
_MODES = ("full", "selective", "none")


def with_open_policy(request: Request) -> Request:
    """Returns the request with a stand-in for a checkpointing policy that is still to be picked.

    Layouts and batches are chosen under the stand-in. An automatic batch gets only the room that is left with nothing
    recomputed.
    """
    config, given = request.config, request.given
    is_auto = config.train.activation_checkpoint == "auto"
    if config.tune or is_auto:
        asked = "tune=true" if config.tune else f"{CHECKPOINT}=auto"
        if capacity_gib(config) is None:
            raise Refusal(f"{asked} needs to know the memory of hw={config.hw.name}. Set hw.memory_gib.")
        if name := next(iter(unplanned_options(config)), None):
            raise Refusal(f"{asked} rests on the planner, which does not follow backend.overrides.{name}. Drop one.")
    if is_auto and LIGHTER in given:
        raise Refusal(f"{CHECKPOINT}=auto picks {LIGHTER} too. Leave that out, or name a policy.")
    if is_auto or ((config.tune or config.plan.auto_checkpoint) and given.isdisjoint((CHECKPOINT, LIGHTER))):
        changes = {CHECKPOINT: "none" if config.plan.auto_batch else "full", LIGHTER: 0, AUTO: True}
        return Request(updated(config, changes), given - {CHECKPOINT} | ({AUTO} if is_auto else set()))
    picked_before = {LIGHTER: 0} if config.plan.auto_checkpoint and LIGHTER not in given else {}
    return Request(updated(config, {AUTO: False, **picked_before}), given)


def with_fused_projections(request: Request, config: RunConfig) -> RunConfig:
    """Decides `train.fuse_projections`. By default it is on only where it changes nothing but the order of a sum."""
    wanted = request.config.train.fuse_projections
    if wanted is None:
        wanted = config.train.compile and not config.precision.scaling and not unplanned_options(config)
    if (obstacle := backend_of(config).why_not_fused(config)) and wanted and FUSED in request.given:
        raise Refusal(f"{FUSED}=true cannot be used: {obstacle}. Leave it out.")
    return updated(config, {FUSED: wanted and not obstacle})


def check_policy(config: Config) -> None:
    """Refuses a checkpointing policy, or a setting that goes with one, that the backend or the model cannot take."""
    train, backend = config.train, f"backend={config.backend.name}"
    policy, layers = train.activation_checkpoint, config.model.n_layers
    if not backend_of(config).shares_step:
        if policy not in _MODES:
            raise Refusal(f"{backend} has no {CHECKPOINT}={policy}. Use {one_of([*_MODES, 'auto'])}.")
        for key, value in {LIGHTER: train.lighter_layers, DEFERRED: train.defer_reduction}.items():
            if value not in (None, 0, "none"):
                raise Refusal(f"{backend} has no {key}. Leave it out.")
    if train.lighter_layers and policy not in POLICIES[:-1]:
        raise Refusal(
            f"{LIGHTER} needs a checkpointing policy to start from: "
            f"{CHECKPOINT} must be {one_of(POLICIES[:-1])}, not {policy}."
        )
    if train.lighter_layers > layers:
        raise Refusal(f"{LIGHTER}={train.lighter_layers} is more than {config.model.name}'s {layers} layers.")


def settle(request: Request, config: RunConfig, earlier: RunConfig | None = None) -> RunConfig:
    """Returns `config` with the speed settings picked that the request left open.

    A resumed run keeps the picks of its `earlier` config, as long as they still apply and fit.
    """
    if not (config.tune or config.plan.auto_checkpoint):
        return _with_spare(request, config)
    if earlier and (kept := _as_before(request, config, earlier)):
        return kept
    if not config.tune:
        return _with_spare(request, _lightest(config))
    fitting = list(_tunings(request, config))
    return max(fitting, key=relative_speed) if fitting else _leanest(request, config)


def what_tuning_gives(request: Request, config: RunConfig) -> RunConfig | None:
    """Returns what the request would resolve to with `tune=true`, or None if it is tuned already or cannot be."""
    if config.tune or capacity_gib(config) is None or unplanned_options(config):
        return None
    is_open = config.plan.auto_checkpoint or request.given.isdisjoint((CHECKPOINT, LIGHTER))
    return settle(request, updated(config, {"tune": True, AUTO: is_open}))


def batches(request: Request, config: RunConfig) -> list[dict[str, int]]:
    """Returns the splits of the global batch into local batch and accumulation that are still open, smallest first."""
    samples, unit = config.train.local_batch_size * config.train.grad_accum, backend_of(config).batch_unit(config)
    sizes = [size for size in divisors(samples) if size % unit == 0]
    if not (sizes and request.given.isdisjoint((BATCH, ACCUMULATION))):
        sizes = [config.train.local_batch_size]
    return [{BATCH: size, ACCUMULATION: samples // size} for size in sizes]


def _as_before(request: Request, config: RunConfig, earlier: RunConfig) -> RunConfig | None:
    """Returns the config with the earlier picks, or None if the job has changed or they no longer fit."""

    def situation(each: Config) -> tuple[Any, ...]:
        return each.tune, each.parallelism, each.global_batch_size, each.hw.name

    if situation(config) != situation(earlier) or (AUTO in request.given and not earlier.plan.auto_checkpoint):
        return None
    keys = [key for key in (GATHERED, DEFERRED) if key not in request.given]
    keys += [CHECKPOINT, LIGHTER, AUTO] if config.plan.auto_checkpoint else []
    keys += [BATCH, ACCUMULATION] if config.tune and request.given.isdisjoint((BATCH, ACCUMULATION)) else []
    kept = updated(config, {key: attrgetter(key)(earlier) for key in keys})
    return kept if memory_of(kept).within(ROOMY) else None


def _tunings(request: Request, config: RunConfig) -> Iterator[RunConfig]:
    """Yields the combinations of settings that fit. Among equally fast ones, the first needs the least memory."""
    for batch in batches(request, config):
        for changes in _reshardings(request, updated(config, batch)):
            option = updated(config, batch | changes)
            if memory_of(_with_policy(option, "full") if config.plan.auto_checkpoint else option).within(FILL):
                yield _lightest(option) if config.plan.auto_checkpoint else option


def _reshardings(request: Request, config: RunConfig) -> list[dict[str, Any]]:
    """Returns the open choices of how often FSDP gathers and reduces, in about the order of the memory they need."""
    train, layout = config.train, config.parallelism
    is_sharded, accumulates = layout.dp_shard * layout.cp > 1, train.grad_accum > 1
    gathered, deferred = [False], ["none"]
    if backend_of(config).shares_step and layout.pp == 1:
        gathered += [True] * is_sharded
        deferred = ["replicas" if accumulates and layout.dp_replicate > 1 else "none"]
        deferred += ["all"] * (accumulates and is_sharded)
    if _is_stated(request, GATHERED):
        gathered = [train.keep_gathered]
    if _is_stated(request, DEFERRED):
        deferred = [train.defer_reduction]
    return [{GATHERED: keeps, DEFERRED: defers} for defers in deferred for keeps in gathered]


def _is_stated(request: Request, key: str) -> bool:
    """Returns whether the user chose a key's value. A stored run's value counts, unless tuning picked it."""
    has_value = attrgetter(key)(request.config) is not None
    return key in request.given or (has_value and not (request.config.tune or request.config.plan.auto_checkpoint))


def _with_spare(request: Request, config: RunConfig) -> RunConfig:
    """Has FSDP gather and reduce less often, if memory is ample. Deferring the replicas' all-reduce needs no memory."""
    least, *others = (updated(config, changes) for changes in _reshardings(request, config))
    if capacity_gib(config) is None or unplanned_options(config):
        return least
    collectives = backend_of(config).collectives
    roomy = [each for each in others if memory_of(each).within(SPARE)]
    useful = [each for each in roomy if collectives(each) != collectives(least)]
    return max([least, *useful], key=relative_speed) if useful else least


def _lightest(config: RunConfig) -> RunConfig:
    """Returns the config with as little recomputation as there is room for."""

    def overflows(policy: str, lighter: int = 0) -> bool:
        return not memory_of(_with_policy(config, policy, lighter)).within(FILL)

    policies = POLICIES if backend_of(config).shares_step else _MODES
    policy = next((each for each in reversed(policies) if not overflows(each)), None)
    if policy is None or policy == "none" or not backend_of(config).shares_step:
        return _with_policy(config, policy or "full")
    lighter = bisect.bisect_left(range(1, config.model.n_layers), True, key=lambda count: overflows(policy, count))
    return _with_policy(config, policy, lighter)


def _leanest(request: Request, config: RunConfig) -> RunConfig:
    """Returns the config at its smallest, for a run that fits in no way. The memory guard then refuses it or warns."""
    config = updated(config, batches(request, config)[0])
    config = updated(config, _reshardings(request, config)[0])
    return _with_policy(config, "full") if config.plan.auto_checkpoint else config


def _with_policy(config: RunConfig, policy: str, lighter: int = 0) -> RunConfig:
    return updated(config, {CHECKPOINT: policy, LIGHTER: lighter})
