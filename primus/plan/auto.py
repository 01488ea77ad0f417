"""The planner's search for what `parallelism=auto` and `train.local_batch_size=auto` pick."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from primus.config.convert import updated
from primus.config.schema import Request, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.ranges import divisors
from primus.errors import Refusal
from primus.families import tokens_per_sample
from primus.plan.capabilities import unplanned_options
from primus.plan.contenders import batches
from primus.plan.derive import variation
from primus.plan.memory import ROOMY, Memory, capacity_gib, largest_batch, memory_of
from primus.plan.speed import relative_speed
from primus.plan.tunable import ACCUMULATION, BATCH, SPLIT
from primus.plan.tune import for_automatic_choices, settle, tuned
from primus.plugins import backend_of

CPU_BATCH_TOKENS = 4096
"""A CPU is no faster with more tokens in a pass, and its memory is the whole machine's."""
MAX_STAGES, MAX_EXPERT_RANKS, MAX_SHARD_RANKS = 16, 64, 1024
MIN_CONTEXT_TOKENS = 8192
"""Context parallelism is tried only where it leaves each rank this many tokens of a sample."""
MICROBATCHES_PER_STAGE = 4
"""The microbatches for each stage where memory sets no limit. They keep a pipeline busy for four fifths of a step."""
RUNNERS_UP = 4
TUNED_LAYOUTS = 6
"""How many of the best layouts are tuned, and then compared again."""
Changes = dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    """One layout of a run, with its estimated memory and speed."""

    config: RunConfig
    memory: Memory
    relative_speed: float
    """A figure in proportion to the estimated tokens per second."""


def resolve_batch_auto(request: Request, layouts: list[Candidate]) -> Request:
    """Returns the request with an automatic local batch replaced by the largest that has room.

    The batch is chosen for the best of `layouts`, or for the request's layout if there are none.
    """
    if not request.config.plan.auto_batch:
        return request
    request = Request(request.config, request.given - {BATCH})
    layout = {"parallelism": layouts[0].config.parallelism} if layouts else {}
    size = _batch_limit(for_automatic_choices(request), layout)
    # The global batch then follows from the local one, even in a fine-tune.
    decides = set() if request.config.train.global_batch_size else {ACCUMULATION}
    return Request(updated(request.config, {BATCH: size, "plan.auto_batch": False}), request.given | decides)


def rank_layouts(request: Request) -> list[Candidate]:
    """Returns the layouts that `parallelism=auto` can pick, best first. It returns none if the layout is given."""
    config = request.config
    if config.plan.auto_batch:
        if capacity_gib(config) is None:
            raise Refusal(
                f"{BATCH}=auto needs to know the memory of hw={config.hw.name}. Set hw.memory_gib, or give a number."
            )
        request = Request(config, request.given - {BATCH})
    return _rank(for_automatic_choices(request)) if config.parallelism.name == "auto" else []


def choices(request: Request, best: Candidate) -> Changes:
    """Returns the keys that the best layout decides.

    A global batch that is not given follows from the request's local batch, so the local batch then stays.
    """
    keeps_batch = request.config.train.global_batch_size is None
    return {
        "parallelism": best.config.parallelism,
        **({} if keeps_batch else {BATCH: best.config.train.local_batch_size}),
    }


def arrangements(request: Request, changes: dict[str, Any]) -> Iterator[RunConfig]:
    """Yields what the request could resolve to with some keys changed: one config for each layout that is still
    open."""
    request = Request(updated(request.config, changes), request.given | changes.keys())
    layouts = _layouts(request) if request.config.parallelism.name == "auto" else [request.config.parallelism]
    return filter(None, (variation(request, {"parallelism": layout}) for layout in layouts))


def _batch_limit(request: Request, changes: dict[str, Any]) -> int:
    """Returns the largest local batch that leaves room. A global batch that is given may later make it smaller."""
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
    """Returns the layouts with room and then those that just fit, each group by speed, and then the rest by size.

    The list is empty if every layout is refused. Resolving the plainest layout then says why.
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
        best = (tuned(request, settle(request, each.config)) for each in candidates[:TUNED_LAYOUTS])
        return sorted(map(_candidate, best), key=order)
    return candidates


def _candidate(config: RunConfig) -> Candidate:
    return Candidate(config, memory_of(config), relative_speed(config))


def _with_best_batch(request: Request, config: RunConfig) -> RunConfig:
    """Returns the config with the largest local batch that divides its global batch and has room.

    A larger local batch shrinks a pipeline's bubble.
    """
    fills_pipeline = config.parallelism.pp > 1 and request.config.train.global_batch_size
    if not (fills_pipeline or config.tune) or not request.given.isdisjoint(SPLIT):
        return config
    options = [updated(config, batch) for batch in batches(config)]
    return options[bisect.bisect_left(options[1:], True, key=lambda each: not memory_of(each).within(ROOMY))]


def _layouts(request: Request) -> Iterator[Parallelism]:
    """Yields the layouts that are worth trying. A degree that the user gave stays as it is."""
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
    """Names a layout after the nearest option of `parallelism`, so that a resume does not pick a layout again."""
    mixed = [f"fsdp_{name}" for name in ("pp", "ep", "tp") if getattr(layout, name) > 1]
    plain = "fsdp" if layout.dp_replicate == 1 else "ddp" if layout.dp_shard == 1 else "hsdp"
    return updated(layout, {"name": next(iter(mixed), plain)})


def unplanned_notes(config: RunConfig) -> list[str]:
    return [
        f"The planner's estimates leave out backend.overrides.{name}, so the run is not refused for its memory."
        for name in unplanned_options(config)
    ]
