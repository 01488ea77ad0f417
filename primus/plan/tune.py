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
"""The share of the capacity that is filled when the user asks: the guard's 95%, less the planner's median error."""
SPARE = 0.75
"""Unasked, memory is traded for speed only up to this share, which leaves room for the planner's worse misses."""
_MODES = ("full", "selective", "none")


def with_open_policy(request: Request) -> Request:
    """With a stand-in for a rung that is still to be picked, under which layouts and batches are chosen.

    An automatic batch gets only the room that is left with nothing recomputed.
    """
    config, given = request.config, request.given
    is_auto = config.train.activation_checkpoint == "auto"
    if config.tune or is_auto:
        asked = "tune=true" if config.tune else f"{CHECKPOINT}=auto"
        if capacity_gib(config) is None:
            raise Refusal(f"{asked} needs to know the memory of hw={config.hw.name}. Set hw.memory_gib.")
        for name in unplanned_options(config):
            raise Refusal(f"{asked} rests on the planner, which does not follow backend.overrides.{name}. Drop one.")
    if is_auto and LIGHTER in given:
        raise Refusal(f"{CHECKPOINT}=auto picks {LIGHTER} too. Leave that out, or name a rung.")
    if is_auto or ((config.tune or config.plan.auto_checkpoint) and given.isdisjoint((CHECKPOINT, LIGHTER))):
        changes = {CHECKPOINT: "none" if config.plan.auto_batch else "full", LIGHTER: 0, AUTO: True}
        return Request(updated(config, changes), given - {CHECKPOINT} | ({AUTO} if is_auto else set()))
    picked_before = {LIGHTER: 0} if config.plan.auto_checkpoint and LIGHTER not in given else {}
    return Request(updated(config, {AUTO: False, **picked_before}), given)


def with_fused_projections(request: Request, config: RunConfig) -> RunConfig:
    """Unasked, only where it changes nothing but the order of a sum."""
    wanted = request.config.train.fuse_projections
    if wanted is None:
        wanted = config.train.compile and not config.precision.scaling and not unplanned_options(config)
    if (obstacle := backend_of(config).why_not_fused(config)) and wanted and FUSED in request.given:
        raise Refusal(f"{FUSED}=true cannot be used: {obstacle}. Leave it out.")
    return updated(config, {FUSED: wanted and not obstacle})


def check_policy(config: Config) -> None:
    train, backend = config.train, f"backend={config.backend.name}"
    rung, layers = train.activation_checkpoint, config.model.n_layers
    if not backend_of(config).shares_step:
        if rung not in _MODES:
            raise Refusal(f"{backend} has no {CHECKPOINT}={rung}. Use {one_of([*_MODES, 'auto'])}.")
        for key, value in {LIGHTER: train.lighter_layers, DEFERRED: train.defer_reduction}.items():
            if value not in (None, 0, "none"):
                raise Refusal(f"{backend} has no {key}. Leave it out.")
    if train.lighter_layers and rung not in POLICIES[:-1]:
        raise Refusal(
            f"{LIGHTER} needs a rung to start from: {CHECKPOINT} must be {one_of(POLICIES[:-1])}, not {rung}."
        )
    if train.lighter_layers > layers:
        raise Refusal(f"{LIGHTER}={train.lighter_layers} is more than {config.model.name}'s {layers} layers.")


def settle(request: Request, config: RunConfig, earlier: RunConfig | None = None) -> RunConfig:
    """`config`, which the request resolved to, with what it left open for speed. A run keeps its `earlier` picks."""
    if not (config.tune or config.plan.auto_checkpoint):
        return _with_spare(request, config)
    if earlier and (kept := _as_before(request, config, earlier)):
        return kept
    if not config.tune:
        return _with_spare(request, _lightest(config))
    fitting = list(_tunings(request, config))
    return max(fitting, key=relative_speed) if fitting else _leanest(request, config)


def what_tuning_gives(request: Request, config: RunConfig) -> RunConfig | None:
    """What the request, which resolved to `config`, would with `tune=true`."""
    if config.tune or capacity_gib(config) is None or unplanned_options(config):
        return None
    is_open = config.plan.auto_checkpoint or request.given.isdisjoint((CHECKPOINT, LIGHTER))
    return settle(request, updated(config, {"tune": True, AUTO: is_open}))


def batches(request: Request, config: RunConfig) -> list[dict[str, int]]:
    """The ways to share out its global batch that the request leaves open, smallest local batch first."""
    own, unit = config.train.local_batch_size * config.train.grad_accum, backend_of(config).batch_unit(config)
    sizes = [size for size in divisors(own) if size % unit == 0]
    if not (sizes and request.given.isdisjoint((BATCH, ACCUMULATION))):
        sizes = [config.train.local_batch_size]
    return [{BATCH: size, ACCUMULATION: own // size} for size in sizes]


def _as_before(request: Request, config: RunConfig, earlier: RunConfig) -> RunConfig | None:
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
    """Those that fit. Of equally fast ones, the first needs least memory."""
    for batch in batches(request, config):
        for changes in _reshardings(request, updated(config, batch)):
            option = updated(config, batch | changes)
            if memory_of(_at(option, "full") if config.plan.auto_checkpoint else option).within(FILL):
                yield _lightest(option) if config.plan.auto_checkpoint else option


def _reshardings(request: Request, config: RunConfig) -> list[dict[str, Any]]:
    """The values left open that would change the collectives, in about the order of the memory that they need."""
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
    """A stored run's value counts, unless it is one that tuning picked."""
    has_value = attrgetter(key)(request.config) is not None
    return key in request.given or (has_value and not (request.config.tune or request.config.plan.auto_checkpoint))


def _with_spare(request: Request, config: RunConfig) -> RunConfig:
    """Gathers and reduces less often, where memory is ample. Waiting with the replicas' all-reduce needs none."""
    least, *others = (updated(config, changes) for changes in _reshardings(request, config))
    if capacity_gib(config) is None or unplanned_options(config):
        return least
    collectives, roomy = (
        backend_of(config).collectives,
        [each for each in others if memory_of(each).within(SPARE)],
    )
    useful = [each for each in roomy if collectives(each) != collectives(least)]
    return max([least, *useful], key=relative_speed) if useful else least


def _lightest(config: RunConfig) -> RunConfig:
    """With as little recomputation as there is room for."""

    def overflows(rung: str, lighter: int = 0) -> bool:
        return not memory_of(_at(config, rung, lighter)).within(FILL)

    rungs = POLICIES if backend_of(config).shares_step else _MODES
    rung = next((each for each in reversed(rungs) if not overflows(each)), None)
    if rung is None or rung == "none" or not backend_of(config).shares_step:
        return _at(config, rung or "full")
    lighter = bisect.bisect_left(range(1, config.model.n_layers), True, key=lambda count: overflows(rung, count))
    return _at(config, rung, lighter)


def _leanest(request: Request, config: RunConfig) -> RunConfig:
    """For the guard to refuse, or to warn of."""
    config = updated(config, batches(request, config)[0])
    config = updated(config, _reshardings(request, config)[0])
    return _at(config, "full") if config.plan.auto_checkpoint else config


def _at(config: RunConfig, rung: str, lighter: int = 0) -> RunConfig:
    return updated(config, {CHECKPOINT: rung, LIGHTER: lighter})
