"""The arithmetic from a request to a resolved config: degrees of parallelism, the batch, and defaults."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from primus.config.convert import resolved, updated
from primus.config.schema import Config, Request, RunConfig
from primus.config.schema.launch import listed
from primus.config.schema.machine import Parallelism
from primus.config.schema.ranges import divisors
from primus.config.schema.training import Train
from primus.errors import Refusal, one_of
from primus.families.network import network_of
from primus.plan.batch import GLOBAL_BATCH, is_open, usual_batch
from primus.plan.capabilities import check_fine_tuning
from primus.plan.packing import packing_defaults
from primus.plugins import backend_of, family_of, source_of, task_of
from primus.weights.balancing import published_balancing

CHECKPOINT_EVERY = 500
MAX_WARMUP_STEPS = 2000
HOLDOUT = 0.01
WSD_DECAY_RATIO = 0.1
_FROZEN_SHARE = 0.6
"""The fraction of a GPU's memory that a LoRA's frozen experts may take by default."""


def derive(request: Request) -> RunConfig:
    """Returns the config with its degrees, its batch and its defaults worked out.

    It reads no file and is quick, so that the planner can try many variations of a run.
    """
    config, source = request.config, source_of(request.config)
    layout = resolve_layout(config)
    if config.train.global_batch_size is None and is_open(config, request.given):
        config = updated(config, {GLOBAL_BATCH: max(usual_batch(config, layout.dp), layout.dp * layout.pp)})
    batch = resolve_batch(config.train, layout.dp, request.given, layout.pp)
    only_answers = config.task == "generate" and family_of(config).generates_text  # each step has a new shape
    config = updated(config, {"parallelism": layout, **batch})
    if config.train.tokens:
        config = updated(config, {"train.steps": steps_for_tokens(config, config.train.tokens)})
    defaults = {
        "run.name": "-".join([Path(each).name.removesuffix(".yaml") for each in listed(config.experiment or ())])
        or "-".join(task_of(config).label(config)),
        # BF16 is far slower than float32 on most CPUs, so FP8 is emulated over float32 there.
        "precision.dtype": "float32" if config.on_cpu else "bfloat16",
        "train.compile": not (config.on_cpu or only_answers),
        "optimizer.warmup_steps": min(config.train.steps // 10, MAX_WARMUP_STEPS),
        "optimizer.decay_ratio": WSD_DECAY_RATIO if config.optimizer.decay == "wsd" else None,
        "checkpoint.every": 0 if source.is_synthetic else CHECKPOINT_EVERY,
        "data.holdout": HOLDOUT if config.eval.every and source.holds_out and not config.data.eval_path else 0.0,
    }
    return resolved(config, defaults | packing_defaults(config) | published_balancing(config))


def steps_for_tokens(config: Config, tokens: int) -> int:
    """Returns the fewest steps that train on that many tokens, counting those of a branch's parent."""
    if tokens <= config.branch.trained:
        raise Refusal(
            f"train.tokens={tokens} counts from the parent's first step, and {config.branch.trained:,} are trained "
            "by the step that it branches at. Give more than those."
        )
    return config.branch.step - (config.branch.trained - tokens) // config.units_per_step


def variation(request: Request, changes: dict[str, Any]) -> RunConfig | None:
    """Returns what the request resolves to with some keys changed, or None if it would be refused."""
    try:
        config = derive(Request(updated(request.config, changes), request.given))
        check_fine_tuning(config)
        backend_of(config).check(config)
    except Refusal:
        return None
    return config


def resolve_layout(config: Config) -> Parallelism:
    """Returns the layout with every degree of -1 replaced by a number, or refuses a layout that cannot work."""
    family = family_of(config)
    family.check_degrees(config)
    layout = _divide_ranks(config)
    layout = updated(layout, {"ep": _expert_degree(config, layout)})
    family.check_sample_splits(config)
    return layout


def describe_layout(layout: Parallelism) -> str:
    degrees = {name: value for name, value in dataclasses.asdict(layout).items() if name != "name"}
    return " ".join(f"{name}={value}" for name, value in degrees.items() if value > 1) or "one rank"


def _divide_ranks(config: Config) -> Parallelism:
    """Gives the ranks that the fixed degrees leave over to the data-parallel degree that is -1."""
    layout, ranks = config.parallelism, config.world_size
    if layout.dp_shard == layout.dp_replicate == -1:
        layout = updated(layout, {"dp_replicate": max(config.nodes, 2)})
    fixed = {name: getattr(layout, name) for name in ("dp_replicate", "dp_shard", "tp", "pp", "cp")}
    free = next((name for name, degree in fixed.items() if degree == -1), None)
    fixed = {name: degree for name, degree in fixed.items() if degree > 1}
    taken = math.prod(fixed.values())
    if ranks % taken or (free is None and taken != ranks):
        degrees = " x ".join(f"parallelism.{name}={degree}" for name, degree in fixed.items())
        raise Refusal(
            f"{degrees or 'This layout'} needs {'a multiple of ' if free else ''}{taken} ranks, and the job has "
            f"{ranks} (nodes={config.nodes} x gpus_per_node={config.gpus_per_node}). Change the job's size or the "
            f"degrees{'' if free else ', or let parallelism.dp_shard=-1 take the ranks that are left'}."
        )
    return updated(layout, {free: ranks // taken}) if free else layout


def _expert_degree(config: Config, layout: Parallelism) -> int:
    model, sharding = config.model, layout.dp_shard * layout.cp
    if not model.n_moe_layers:
        if layout.ep > 1 or (layout.ep == -1 and not model.moe.n_experts):  # one that is cut short may have none left
            raise Refusal(f"{model.name} has no experts to spread. Use parallelism=fsdp, with parallelism.ep=1.")
        return 1
    if layout.ep == -1:
        return _usual_expert_degree(config, math.gcd(model.moe.n_experts, sharding))
    usable = one_of(divisors(math.gcd(model.moe.n_experts, sharding * layout.tp)))
    if model.moe.n_experts % layout.ep:
        raise Refusal(
            f"parallelism.ep={layout.ep} does not divide {model.name}'s {model.moe.n_experts} experts. Use {usable}."
        )
    if sharding * layout.tp % layout.ep:
        raise Refusal(
            f"parallelism.ep={layout.ep} does not divide the {sharding * layout.tp} ranks that share the model "
            f"(dp_shard x cp x tp). Use {usable}, or more ranks."
        )
    return layout.ep


def _usual_expert_degree(config: Config, most: int) -> int:
    """Returns the largest degree that divides `most` and stays within a node.

    A LoRA takes more ranks if its frozen experts would otherwise be too large to hold, and be gathered in every pass.
    """
    in_a_node = math.gcd(most, config.world_size // config.nodes)
    if not (config.lora.rank and config.hw.memory_gib):
        return in_a_node
    frozen_gib = 2 * network_of(config.model).routed / 2**30
    wider = (degree for degree in divisors(most) if degree % in_a_node == 0)
    return next((each for each in wider if frozen_gib / each <= _FROZEN_SHARE * config.hw.memory_gib), in_a_node)


def resolve_batch(train: Train, dp: int, given: frozenset[str], pp: int) -> dict[str, int]:
    """Returns the batch's keys. If the global batch is given, the local batch or the accumulation gives way to it.

    Whichever of those two the user set stays as it is.
    """
    total = train.global_batch_size
    if total is None:
        local = train.local_batch_size
        if "train.local_batch_size" not in given:
            local = max(local, pp)  # a pipeline needs a sample for each stage
        return {"train.local_batch_size": local, "train.global_batch_size": local * train.grad_accum * dp}

    fixed = {name: getattr(train, name) for name in ("local_batch_size", "grad_accum") if f"train.{name}" in given}
    fitting = [
        local
        for local in (divisors(total // dp) if total % dp == 0 else [])
        if local == fixed.get("local_batch_size", local)
        and total == local * dp * fixed.get("grad_accum", total // dp // local)
    ]
    if not fitting:
        factors = " x ".join([f"{dp} data-parallel ranks", *(f"train.{name}={fixed[name]}" for name in fixed)])
        unit = dp * fixed.get("local_batch_size", 1) * fixed.get("grad_accum", 1)
        if len(fixed) == 2:
            raise Refusal(f"train.global_batch_size={total} is not {factors} = {unit}. Leave one of the three out.")
        raise Refusal(
            f"train.global_batch_size={total} is not a multiple of {factors}. "
            f"Use a multiple of {unit}, such as {-(-total // unit) * unit}."
        )
    limit = max(train.local_batch_size, pp)
    local = max((each for each in fitting if each <= limit), default=fitting[0])
    return {"train.local_batch_size": local, "train.grad_accum": total // dp // local}
