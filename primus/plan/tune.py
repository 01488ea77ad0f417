"""Spends the memory that a run has on speed: tuning, `train.activation_checkpoint=auto`, and FSDP's defaults.

A run is first resolved as `tune=false` would resolve it. Tuning starts from that, and has to beat it.
"""

from collections.abc import Collection
from operator import attrgetter
from typing import Any

from primus.config.convert import updated
from primus.config.schema import Config, Request, RunConfig
from primus.errors import Refusal, one_of
from primus.kernels.catalog import wants_fused_block
from primus.plan.capabilities import unplanned_options
from primus.plan.contenders import (
    MODES,
    NOTICEABLE,
    can_run,
    expected_speed,
    fastest,
    leanest,
    lightest,
    reshardings,
    room_gib,
    speed_if_hidden,
)
from primus.plan.memory import CLEARLY_OVER, ROOMY, memory_of
from primus.plan.speed import relative_speed
from primus.plan.tunable import (
    AUTO,
    CHECKPOINT,
    DEFERRED,
    FUSED,
    LIGHTER,
    POLICY,
    RESHARDING,
    UNTUNED,
    current_settings,
    describe_changes,
    is_tuned_by_default,
    keys_to_tune,
    settings_at,
    untuned,
    untuned_settings,
    why_not_planned,
    with_open_keys,
)
from primus.plugins import backend_of
from primus.training.checkpointing_policies import POLICIES

SPARE = 0.75
"""The fraction up to which an untuned run trades memory for fewer collectives. It leaves room for the planner's worse
misses."""
_NEAR_LEANEST = 1.01
"""The factor on the leanest settings' memory up to which others count as equally lean."""
_SAME_CARD = 1.005
"""The factor by which the detected memory of one kind of GPU may vary."""


def before_tuning(request: Request) -> Request:
    """Takes back what tuning chose in a stored config, so that a resume or a branch starts as the command would."""
    # A given number of lighter layers counts from the policy that the run has now.
    given = request.given | ({CHECKPOINT} if LIGHTER in request.given else set())
    restored = {key: value for key, value in untuned_settings(request.config).items() if key not in {*given, FUSED}}
    return Request(updated(request.config, restored | dict.fromkeys(restored.keys() & RESHARDING)), request.given)


def with_tuning_decided(request: Request) -> Request:
    """Returns the request with `tune` true or false. Only a `tune=true` that the user gave is ever refused."""
    config = request.config
    wanted = is_tuned_by_default(config) if config.tune is None else config.tune
    if (reason := why_not_planned(config) if wanted else None) and "tune" in request.given:
        raise Refusal(f"tune=true {reason}")
    return Request(updated(config, {"tune": wanted and not reason}), request.given)


def with_open_policy(request: Request) -> Request:
    """Returns the request with a stand-in for a checkpointing policy that is automatic, and still to be picked."""
    config, given, train = request.config, request.given, request.config.train
    is_auto = train.activation_checkpoint == "auto"
    if is_auto and (reason := why_not_planned(config)):
        raise Refusal(f"{CHECKPOINT}=auto {reason}")
    if is_auto and LIGHTER in given:
        raise Refusal(f"{CHECKPOINT}=auto picks {LIGHTER} too. Leave that out, or name a policy.")
    bars_fusing = FUSED in given and train.fuse_projections and train.activation_checkpoint == "selective"
    if is_auto or ((config.plan.auto_checkpoint or (config.tune and bars_fusing)) and given.isdisjoint(POLICY)):
        changes = {**_stand_in(config), AUTO: True}
        return Request(updated(config, changes), given - {CHECKPOINT} | ({AUTO} if is_auto else set()))
    picked_before = {LIGHTER: 0} if config.plan.auto_checkpoint and LIGHTER not in given else {}
    return Request(updated(config, {AUTO: False, **picked_before}), given)


def for_automatic_choices(request: Request) -> Request:
    """Returns the request that an automatic layout and an automatic batch are chosen for.

    They can decide the global batch, so tuning has a say in them only if the user asked for it.
    """
    config, given = request.config, request.given
    if not (config.tune and "tune" in given):
        return Request(updated(config, {"tune": False}), given)
    return Request(updated(config, _stand_in(config) if given.isdisjoint(POLICY) else {}), given)


def _stand_in(config: Config) -> dict[str, Any]:
    """Returns the policy to choose a layout under. An automatic batch gets the room left with nothing recomputed."""
    return {CHECKPOINT: "none" if config.plan.auto_batch else "full", LIGHTER: 0}


def with_fused_projections(request: Request, config: RunConfig) -> RunConfig:
    """Decides `train.fuse_projections`.

    By default it is on where it changes nothing but the order of a sum. In FP8 it changes the scales, so there it is on
    only for the fused operators, and an untuned recipe gets those only if the user names them.
    """
    wanted = request.config.train.fuse_projections
    if wanted is None:
        may_share_scales = config.tune or config.precision.delayed or config.kernels.fused == "triton"
        helps = may_share_scales and wants_fused_block(config) if config.precision.scaling else config.train.compile
        wanted = helps and not unplanned_options(config)
    if (obstacle := backend_of(config).why_not_fused(config)) and wanted and FUSED in request.given:
        raise Refusal(f"{FUSED}=true cannot be used: {obstacle}. Leave it out.")
    return updated(config, {FUSED: wanted and not obstacle})


def check_policy(config: Config) -> None:
    """Refuses a checkpointing policy, or a setting that goes with one, that the backend or the model cannot take."""
    train, backend = config.train, f"backend={config.backend.name}"
    policy, layers = train.activation_checkpoint, config.model.n_layers
    if not backend_of(config).shares_step:
        if policy not in MODES:
            raise Refusal(f"{backend} has no {CHECKPOINT}={policy}. Use {one_of([*MODES, 'auto'])}.")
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
    """Returns `config` as `tune=false` runs it: with an automatic policy picked, and FSDP's defaults.

    A resumed run keeps the picks of its `earlier` config, as long as they still apply and fit.
    """
    if not config.plan.auto_checkpoint:
        stated = {key for key in RESHARDING if attrgetter(key)(request.config) is not None}  # a stored value counts
        return _with_spare(config, {*RESHARDING} - stated)
    keys = {*RESHARDING} - request.given
    if earlier and not (AUTO in request.given and not earlier.plan.auto_checkpoint):
        before = untuned(earlier)
        if kept := _as_before(updated(config, settings_at(before, {*keys, *POLICY})), before):
            return kept
    return _with_spare(lightest(config, POLICY, room_gib(config)), keys)


def tuned(request: Request, config: RunConfig, earlier: RunConfig | None = None) -> RunConfig:
    """Returns a settled config with its open keys tuned and recorded, if `tune` is on.

    A resumed run keeps the picks of its `earlier` config, as long as they still apply and fit.
    """
    if not config.tune:
        return updated(config, {UNTUNED: {}})
    config = with_open_keys(config, keys := _open_in(request, config, earlier))
    if not keys:
        return config
    if earlier and earlier.tune:
        kept = updated(config, settings_at(earlier, keys & untuned_settings(earlier).keys()))
        if settings_at(kept, keys) == settings_at(earlier, keys) and _as_before(kept, earlier):
            return kept
    if not memory_of(config).within(ROOMY if "tune" in request.given else 1.0):
        return fastest(config, keys, room_gib(config)) or _at_its_smallest(config, keys)
    best = fastest(config, keys, room_gib(config), relative_speed(config))
    return best if best and expected_speed(best) > NOTICEABLE * expected_speed(config) else config


def what_tuning_gives(request: Request, config: RunConfig) -> RunConfig | None:
    """Returns what the request would resolve to with `tune=true`, or None if it is tuned already or cannot be."""
    if config.tune or why_not_planned(config):
        return None
    request = Request(request.config, request.given | {"tune"})
    return tuned(request, with_fused_projections(request, updated(config, {"tune": True})))


def tuning_done(config: RunConfig) -> dict[str, Any] | None:
    """Returns what tuning has changed and is estimated to gain, as a plan's JSON has it, or None if that is nothing."""
    before, now = untuned_settings(config), current_settings(config)
    if not (changes := {key: {"untuned": before[key], "tuned": now[key]} for key in now if now[key] != before[key]}):
        return None
    return {
        "changes": changes,
        "relative_speed": relative_speed(config) / relative_speed(recipe := untuned(config)),
        "relative_speed_if_links_keep_up": speed_if_hidden(config) / speed_if_hidden(recipe),
        "untuned_fits": memory_of(recipe).fits,
    }


def tuned_rows(config: RunConfig) -> list[tuple[str, str]]:
    """Returns the rows that tell a launch or a plan what tuning has changed."""
    if not (done := tuning_done(config)):
        return []
    gain, hope = done["relative_speed"], done["relative_speed_if_links_keep_up"]
    gains = [f"{gain - 1:.0%} faster"] if gain > NOTICEABLE else []
    gains += [f"{1 - gain:.0%} slower than untuned"] if gain < 1 / NOTICEABLE else []
    gains += [f"{hope - 1:.0%} faster if the links keep up"] if hope > NOTICEABLE * max(gain, 1) else []
    effect = f"an estimated {', or '.join(gains)}" if gains else ""
    effect = effect if done["untuned_fits"] else "the untuned settings are estimated not to fit"
    advice = "; ".join(filter(None, [effect, "tune=false turns tuning off"]))
    return [("tuned", describe_changes(untuned_settings(config), current_settings(config))), ("", advice)]


def _at_its_smallest(config: RunConfig, keys: Collection[str]) -> RunConfig:
    """Returns the fastest settings that need about as little as the leanest, and that the memory guard treats alike.

    It is for a run that has room in no way. A smaller batch may free next to nothing, and cost a pipeline much speed.
    """
    least = memory_of(smallest := leanest(config, keys))
    marks = (share * (least.capacity_gib or 0) for share in (ROOMY, 1.0, CLEARLY_OVER) if least.within(share))
    limit_gib = min([_NEAR_LEANEST * least.total_gib, *marks])
    return fastest(smallest, {*keys} - {*POLICY}, limit_gib) or smallest


def _open_in(request: Request, config: RunConfig, earlier: RunConfig | None) -> set[str]:
    """Returns the keys that tuning may change. In a stored run, what was closed at an earlier start stays closed."""
    keys, if_asked = (keys_to_tune(config, request.given | more) for more in (set(), {"tune"}))
    if stored := untuned_settings(request.config):
        keys = if_asked & {*stored, *(POLICY * config.plan.auto_checkpoint)}
    elif earlier:
        keys |= if_asked & untuned_settings(earlier).keys()
    if CHECKPOINT in keys and config.train.activation_checkpoint == "selective" and not config.train.fuse_projections:
        fuses = with_fused_projections(request, updated(config, {CHECKPOINT: "full"})).train.fuse_projections
        keys |= {FUSED} if fuses else set()
    return keys


def _as_before(kept: RunConfig, earlier: RunConfig) -> RunConfig | None:
    """Returns the config with the earlier picks, or None if the job has changed or they no longer fit."""

    def situation(each: Config) -> tuple[Any, ...]:
        return each.parallelism, each.global_batch_size, each.train.seq_len, each.hw.name, each.precision.name

    def fullness(each: RunConfig) -> float:
        memory = memory_of(each)
        return memory.total_gib / (memory.capacity_gib or float("inf"))

    if situation(kept) != situation(earlier) or not can_run(kept):
        return None
    return kept if (share := fullness(kept)) <= ROOMY or share <= _SAME_CARD * fullness(earlier) else None


def _with_spare(config: RunConfig, keys: Collection[str]) -> RunConfig:
    """Has FSDP gather and reduce less often, if memory is ample. Deferring the replicas' all-reduce needs no memory."""
    least, *others = (updated(config, changes) for changes in reshardings(config, keys))
    if why_not_planned(config):
        return least
    collectives = backend_of(config).collectives
    roomy = [each for each in others if memory_of(each).within(SPARE)]
    useful = [each for each in roomy if collectives(each) != collectives(least)]
    return max([least, *useful], key=relative_speed) if useful else least
