"""The planner's search: what `auto` picks, and the smallest changes that make room for a run that does not fit."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from primus.config.convert import format_value, updated
from primus.config.schema import Config, Request, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.ranges import divisors
from primus.errors import Refusal
from primus.families import parameters, tokens_per_sample
from primus.hardware.host import GIB
from primus.plan.capabilities import unplanned_options
from primus.plan.derive import variation
from primus.plan.memory import ROOMY, Memory, capacity_gib, largest_batch, memory_of
from primus.plan.speed import relative_speed
from primus.plan.tune import BATCH, CHECKPOINT, LIGHTER, batches, settle
from primus.plugins import backend_of

CPU_BATCH_TOKENS = 4096
"""A CPU is no faster with more tokens in a pass, and its memory is the whole machine's."""
MAX_STAGES, MAX_EXPERT_RANKS, MAX_SHARD_RANKS = 16, 64, 1024
MIN_CONTEXT_TOKENS = 8192
"""Context parallelism is tried only where it leaves each rank this many tokens of a sample."""
MICROBATCHES_PER_STAGE = 4
"""Where memory sets no limit: enough to keep a pipeline busy for four fifths of a step."""
RUNNERS_UP = 4
TUNED_LAYOUTS = 6
"""So many of the best are tuned, and then compared again."""
MAX_GPUS = 16384
Changes = dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    config: RunConfig
    memory: Memory
    relative_speed: float
    """In proportion to the estimated tokens per second."""


def resolve_batch_auto(request: Request, layouts: list[Candidate]) -> Request:
    """With the largest local batch that the best of those layouts, or else the request's own, has room for."""
    if not request.config.plan.auto_batch:
        return request
    request = Request(request.config, request.given - {BATCH})
    size = _batch_limit(request, {"parallelism": layouts[0].config.parallelism} if layouts else {})
    return Request(updated(request.config, {BATCH: size, "plan.auto_batch": False}), request.given)


def rank_layouts(request: Request) -> list[Candidate]:
    """For `parallelism=auto`, best first."""
    config = request.config
    if config.plan.auto_batch:
        if capacity_gib(config) is None:
            raise Refusal(
                f"{BATCH}=auto needs to know the memory of hw={config.hw.name}. Set hw.memory_gib, or give a number."
            )
        request = Request(config, request.given - {BATCH})
    return _rank(request) if config.parallelism.name == "auto" else []


def choices(request: Request, best: Candidate) -> Changes:
    """A global batch that is not given follows from the request's own local batch, so that must stay."""
    keeps_batch = request.config.train.global_batch_size is None
    return {
        "parallelism": best.config.parallelism,
        **({} if keeps_batch else {BATCH: best.config.train.local_batch_size}),
    }


def arrangements(request: Request, changes: dict[str, Any]) -> Iterator[RunConfig]:
    """What the request could resolve to with some keys changed: each layout, if that is still to be picked."""
    request = Request(updated(request.config, changes), request.given | changes.keys())
    layouts = _layouts(request) if request.config.parallelism.name == "auto" else [request.config.parallelism]
    return filter(None, (variation(request, {"parallelism": layout}) for layout in layouts))


def _batch_limit(request: Request, changes: dict[str, Any]) -> int:
    """The largest local batch that leaves room. A global batch that is given may make it smaller."""
    unit = backend_of(request.config).batch_unit(updated(request.config, changes))
    smallest = variation(request, changes | {BATCH: unit})
    if smallest is None:
        return unit
    largest = largest_batch(smallest, ROOMY)
    size = unit * smallest.parallelism.pp * MICROBATCHES_PER_STAGE if largest is None else largest or unit
    return (
        min(size, max(1, CPU_BATCH_TOKENS // tokens_per_sample(smallest) // unit) * unit) if smallest.on_cpu else size
    )


def _rank(request: Request) -> list[Candidate]:
    """Those with room come first, then those that just fit, each by speed; then the rest, by size.

    It is empty if every layout is refused, and resolving the plainest one then says why.
    """
    candidates = []
    for layout in _layouts(request):
        changes: dict[str, Any] = {"parallelism": layout}
        if request.config.plan.auto_batch:
            changes[BATCH] = _batch_limit(request, changes)
        if config := variation(request, changes):
            candidates.append(_candidate(_with_best_batch(request, config)))

    def order(each: Candidate) -> tuple[bool, float, float]:
        excess = 0 if each.memory.within(1.0) else each.memory.total_gib
        return not each.memory.within(ROOMY), excess, -each.relative_speed

    candidates.sort(key=order)
    if request.config.tune or request.config.plan.auto_checkpoint:
        return sorted((_candidate(settle(request, each.config)) for each in candidates[:TUNED_LAYOUTS]), key=order)
    return candidates


def _candidate(config: RunConfig) -> Candidate:
    return Candidate(config, memory_of(config), relative_speed(config))


def _with_best_batch(request: Request, config: RunConfig) -> RunConfig:
    """The largest part of its global batch that has room. A pipeline's bubble shrinks with it."""
    fills_pipeline = config.parallelism.pp > 1 and request.config.train.global_batch_size
    if not (fills_pipeline or config.tune):
        return config
    options = [updated(config, batch) for batch in batches(request, config)]
    return options[bisect.bisect_left(options[1:], True, key=lambda each: not memory_of(each).within(ROOMY))]


def _layouts(request: Request) -> Iterator[Parallelism]:
    """The layouts worth trying. A degree that the user gave stays as it is."""
    config, model = request.config, request.config.model
    ranks, per_node = config.world_size, config.world_size // config.nodes

    def options(name: str, usual: list[int]) -> list[int]:
        degree = getattr(config.parallelism, name)
        return [degree] if f"parallelism.{name}" in request.given and degree != -1 else usual

    tensor = options("tp", divisors(per_node))
    stages = options("pp", [each for each in divisors(ranks) if each <= MAX_STAGES])
    longest = max(1, tokens_per_sample(config) // MIN_CONTEXT_TOKENS)
    context = options("cp", [each for each in divisors(ranks) if each <= longest])
    for tp, pp, cp in itertools.product(tensor, stages, context):
        dp, remainder = divmod(ranks, tp * pp * cp)
        if remainder:
            continue
        # Sharding over a part of a node saves less memory than over all of it, and is no faster.
        shards = [
            each
            for each in divisors(dp)
            if each in (1, dp) or (each * cp * tp % per_node == 0 and each <= MAX_SHARD_RANKS)
        ]
        if "parallelism.dp_replicate" in request.given and config.parallelism.dp_replicate != -1:
            shards = [dp // config.parallelism.dp_replicate]
        for shard in options("dp_shard", shards):
            if not shard or dp % shard:
                continue
            spread = divisors(math.gcd(model.moe.n_experts, shard * cp * tp)) if model.n_moe_layers else [1]
            widest = max(each for each in spread if each <= per_node)
            usual = [each for each in spread if each == 1 or widest <= each <= MAX_EXPERT_RANKS]
            for ep in options("ep", usual):
                (replicate,) = options("dp_replicate", [dp // shard])
                yield _named(Parallelism("", shard, replicate, tp, pp, cp, ep))


def _named(layout: Parallelism) -> Parallelism:
    """After the nearest option of `parallelism`, so that a saved config is not picked for again."""
    mixed = [f"fsdp_{name}" for name in ("pp", "ep", "tp") if getattr(layout, name) > 1]
    plain = "fsdp" if layout.dp_replicate == 1 else "ddp" if layout.dp_shard == 1 else "hsdp"
    return updated(layout, {"name": next(iter(mixed), plain)})


def unplanned_notes(config: RunConfig) -> list[str]:
    return [
        f"The planner's estimates leave out backend.overrides.{name}, so the run is not refused for its memory."
        for name in unplanned_options(config)
    ]


def remedies(request: Request, config: RunConfig) -> list[str]:
    """Overrides that would leave room: each single change that is enough, and where none on these nodes is, several.

    `request` still has its open degrees, which grow with the nodes; `config` is what it resolved to.
    """
    if memory_of(config).within(ROOMY):
        return []
    leaner: Changes = {CHECKPOINT: "full", LIGHTER: 0, "train.loss": "fused"}
    leaner = {key: value for key, value in leaner.items() if getattr(config.train, key.split(".")[1]) != value}
    uniform = {LIGHTER: 0} if LIGHTER in leaner else {}
    modes = [{CHECKPOINT: mode, **uniform} for mode in ("selective", "full") if CHECKPOINT in leaner or uniform]
    found = [
        _smaller_batch(request, config, {}),
        _first_with_room(request, modes),
        _first_with_room(request, [{"train.loss": "fused"}]),
        _first_with_room(request, _more_nodes(config, {})),
    ]
    if not any(found[:3]) and leaner:
        found.append(_first_with_room(request, [leaner]) or _smaller_batch(request, config, leaner))
    if not any(found):
        smallest = backend_of(config).batch_unit(config)
        leaner |= {BATCH: smallest} if smallest < config.train.local_batch_size else {}
        found.append(_first_with_room(request, _more_nodes(config, leaner)))
    return [" ".join(f"{key}={format_value(value)}" for key, value in each.items()) for each in found if each]


def _first_with_room(request: Request, options: Iterable[Changes]) -> Changes | None:
    for changes in options:
        if not _could_hold_its_state(updated(request.config, changes)):
            continue
        if any(memory_of(config).within(ROOMY) for config in arrangements(request, changes)):
            return changes
    return None


def _could_hold_its_state(config: Config) -> bool:
    """Whatever the layout. It saves trying them all."""
    least_bytes = parameters(config.model) * (4 if config.lora.rank else 12) / config.world_size
    return least_bytes <= (capacity_gib(config) or math.inf) * GIB


def _smaller_batch(request: Request, config: RunConfig, others: Changes) -> Changes | None:
    largest = min(largest_batch(updated(config, others), ROOMY) or 0, config.train.local_batch_size - 1)
    return _first_with_room(request, (others | {BATCH: size} for size in range(largest, 0, -1)))


def _more_nodes(config: RunConfig, others: Changes) -> Iterator[Changes]:
    counts = sorted({*range(2, 33), *(base * 2**power for base in (2, 3) for power in range(14))})
    most = 1 if config.on_cpu and config.runs_here else MAX_GPUS // config.gpus_per_node
    return (others | {"nodes": nodes} for nodes in counts if config.nodes < nodes <= most)
