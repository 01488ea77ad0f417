"""Resolves the degrees of parallelism and the batch, and refuses those that do not divide the ranks."""

import dataclasses
import math

from primus.config.schema import RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.config.schema.training import Train
from primus.errors import Refusal, one_of


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def resolve_layout(config: RunConfig) -> Parallelism:
    """The layout with no -1 left in it."""
    if not config.model.is_video:
        _check_model_divides(config.model, config.parallelism)
    layout = _share_ranks(config)
    layout = dataclasses.replace(layout, ep=_expert_degree(config, layout))
    # TP shards the sequence between its layers, and CP gives each rank two slices of it.
    multiple = layout.tp * (2 * layout.cp if config.world_size > 1 else 1)
    if config.train.seq_len % multiple and not config.model.is_video:
        raise Refusal(
            f"train.seq_len={config.train.seq_len} cannot be split for this layout. Use a multiple of {multiple}."
        )
    return layout


def describe_layout(layout: Parallelism) -> str:
    degrees = {name: value for name, value in dataclasses.asdict(layout).items() if name != "name"}
    return " ".join(f"{name}={value}" for name, value in degrees.items() if value > 1) or "one rank"


def _check_model_divides(model: Model, layout: Parallelism) -> None:
    sizes = {"attention heads" if model.kv_heads == model.n_heads else "key-value heads": model.kv_heads}
    if model.n_moe_layers < model.n_layers:
        sizes["feed-forward columns"] = model.ffn_dim
    if model.n_moe_layers:
        sizes["columns of an expert"] = model.moe.ffn_dim
    for what, size in sizes.items():
        if size % layout.tp:
            raise Refusal(
                f"parallelism.tp={layout.tp} does not divide {model.name}'s {size} {what}. "
                f"Use {one_of(divisors(math.gcd(*sizes.values())))}."
            )
    if layout.pp > model.n_layers:
        raise Refusal(
            f"parallelism.pp={layout.pp} is more than {model.name}'s {model.n_layers} layers. "
            f"Use {model.n_layers} stages or fewer."
        )


def _share_ranks(config: RunConfig) -> Parallelism:
    layout, ranks = config.parallelism, config.world_size
    if layout.dp_shard == layout.dp_replicate == -1:
        layout = dataclasses.replace(layout, dp_replicate=max(config.nodes, 2))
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
    return dataclasses.replace(layout, **{free: ranks // taken}) if free else layout  # type: ignore[arg-type]


def _expert_degree(config: RunConfig, layout: Parallelism) -> int:
    model, sharding = config.model, layout.dp_shard * layout.cp
    if not model.n_moe_layers:
        if layout.ep != 1:
            raise Refusal(f"{model.name} has no experts to spread. Use parallelism=fsdp, with parallelism.ep=1.")
        return 1
    if layout.ep == -1:
        return math.gcd(model.moe.n_experts, sharding, config.gpus_per_node or 1)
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


def resolve_batch(train: Train, dp: int, given: frozenset[str], pp: int) -> Train:
    """With a global batch, whichever of the other two the user did not set gives way."""
    total = train.global_batch_size
    if total is None:
        local = train.local_batch_size
        if "train.local_batch_size" not in given:
            local = max(local, pp)  # a pipeline needs a sample for each stage
        return dataclasses.replace(train, local_batch_size=local, global_batch_size=local * train.grad_accum * dp)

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
    return dataclasses.replace(train, local_batch_size=local, grad_accum=total // dp // local)
