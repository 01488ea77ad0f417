"""The collectives, FLOPs and memory traffic of one TorchTitan step. Imports no torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple

from primus.backends.costs import ADAM_BYTES, EAGER_CAST_BYTES, Collective, Work, fsdp_traffic, item_bytes
from primus.backends.torchtitan import placement
from primus.backends.torchtitan.memory import block_footprint, routed_copies
from primus.backends.torchtitan.placement import Kind, Schedule
from primus.config.schema import RunConfig
from primus.families.decoder import expert_parameters

_DDP_BUCKET_ELEMENTS = 100 * 2**20 // 4
_RECOMPUTED = {"none": 0.0, "selective": 0.5, "full": 1.0}
"""The share of a block's forward GEMMs that activation checkpointing recomputes."""
_LOGIT_BYTES = {"plain": 40, "compiled": 10, "fused": 10}
"""Read and written for each logit. Uncompiled, the loss makes about ten passes in float32."""
_UNFUSED_PASSES = 2
"""How much more traffic a block has when every operation is a kernel of its own."""


def collectives(config: RunConfig) -> list[Collective]:
    """Under a pipeline, each kind of layer is counted on the stage that has most of it."""
    schedule = placement.schedule(config)
    counts: Counter[Kind] = Counter()
    for stage in schedule.stages:
        counts |= Counter(stage.layers)
    weights = _sharded(config, counts) if placement.uses_fsdp(config) else _replicated(config, counts)
    found = [*weights, *_activations(config, schedule, counts)]
    return [each for each in found if each.ranks > 1 and each.calls]


def _sharded(config: RunConfig, counts: Counter[Kind]) -> Iterator[Collective]:
    layout, dtype = config.parallelism, config.precision.dtype
    replicas = (layout.dp_replicate, layout.dp_shard * layout.cp * layout.tp)
    for kind, count in counts.items():
        for unit in placement.units(config.model, layout)[kind]:
            size = placement.gathered_bytes(config, unit)
            sent = ("uint8", size) if size < unit.elements * item_bytes(config) else (dtype, unit.elements)
            yield from fsdp_traffic(
                unit.name,
                *sent,
                unit.elements,
                passes=count * config.train.grad_accum,
                reshards=not placement.stays_gathered(config, kind),
                shards=(unit.ranks, unit.stride),
                replicas=replicas,
            )


def _replicated(config: RunConfig, counts: Counter[Kind]) -> Iterator[Collective]:
    """DDP fills buckets with whole gradients, so the size is their mean."""
    units = placement.units(config.model, config.parallelism)
    elements = sum(count * unit.elements for kind, count in counts.items() for unit in units[kind])
    buckets = -(-elements // _DDP_BUCKET_ELEMENTS)
    ranks, calls = config.parallelism.dp_replicate, buckets * config.train.grad_accum
    yield Collective("all_reduce", "gradients", "dp_replicate", ranks, 1, "float32", elements // buckets, calls, True)


def _activations(config: RunConfig, schedule: Schedule, counts: Counter[Kind]) -> Iterator[Collective]:
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    mode, passes = config.train.activation_checkpoint, schedule.microbatches * config.train.grad_accum
    blocks, hidden = counts["dense"] + counts["moe"], schedule.tokens * model.dim

    # Attention and the feed-forward network each gather and scatter, forward and backward; so do the ends, once.
    exchanges = 4 * blocks + counts["embedding"] + counts["head"]
    gathers, scatters = exchanges + 2 * blocks * (mode != "none"), exchanges + 2 * blocks * (mode == "full")
    hides = bool(config.backend.overrides.get("parallelism.enable_async_tensor_parallel"))
    yield Collective("all_gather", "activations", "tp", layout.tp, 1, dtype, hidden, gathers * passes, hides)
    yield Collective("reduce_scatter", "activations", "tp", layout.tp, 1, dtype, hidden, scatters * passes, hides)

    keys = schedule.tokens * model.kv_heads // layout.tp * sum(config.model.head_sizes)
    ring, calls = ("cp", layout.cp, layout.tp), blocks * passes
    gathers = 3 if mode == "full" else 2
    yield Collective("all_gather", "keys and values", *ring, dtype, keys * layout.cp, calls * gathers, True)
    yield Collective("send_recv", "their gradients", *ring, "float32", keys, calls * layout.cp, True)

    resent = mode == "full" or (mode == "selective" and not model.has_latent_attention)
    routed, calls = round(hidden * routed_copies(config)), counts["moe"] * passes * (6 if resent else 4)
    yield Collective("all_to_all", "routed tokens", "ep", layout.ep, 1, dtype, routed, calls)

    stages_apart = config.world_size // layout.pp
    calls = passes * (2 * schedule.chunks - (layout.pp == 2))
    yield Collective("send_recv", "activations", "pp", layout.pp, stages_apart, dtype, hidden // layout.tp, calls)


def work(config: RunConfig) -> Work:
    schedule, units = placement.schedule(config), placement.units(config.model, config.parallelism)
    costs = {kind: astuple(_layer_work(config, kind, schedule.tokens)) for kind in units}
    passes = schedule.microbatches * config.train.grad_accum
    busy = schedule.microbatches / (schedule.microbatches + (config.parallelism.pp - 1) / schedule.chunks)

    def of_stage(counts: Counter[Kind]) -> Work:
        matmul, fp8, attention, streamed = (
            passes * sum(count * costs[kind][part] for kind, count in counts.items()) for part in range(4)
        )
        weights = sum(count * unit.elements / unit.ranks for kind, count in counts.items() for unit in units[kind])
        return Work(matmul, fp8, attention, streamed + ADAM_BYTES * weights, busy)

    stages = [of_stage(Counter(stage.layers)) for stage in schedule.stages]
    return max(stages, key=lambda stage: stage.matmul_flops + stage.fp8_flops + stage.attention_flops)


def _layer_work(config: RunConfig, kind: Kind, tokens: int) -> Work:
    """Of one microbatch."""
    model, layout, train = config.model, config.parallelism, config.train
    if kind == "embedding":
        return Work()
    if kind == "head":
        logits = tokens * model.vocab_size / layout.tp
        return Work(6 * logits * model.dim, streamed_bytes=logits * _LOGIT_BYTES[train.loss])

    passes = 3 + _RECOMPUTED[train.activation_checkpoint]  # the backward pass costs two forward ones
    linear = [each for each in placement.units(model, layout)[kind][0].weights if each.role == "linear"]
    gemms = 2 * passes * tokens * sum(weight.size for weight in linear)
    routed = expert_parameters(model) * model.moe.top_k / layout.tp if kind == "moe" else 0
    # Causal attention skips half the scores, and its backward pass has five GEMMs to the forward's two.
    scores = tokens * train.seq_len / 2 * model.n_heads / layout.tp
    attention = 2 * scores * sum(config.model.head_sizes) * (3.5 + (train.activation_checkpoint == "full"))

    # Each pass writes and reads what a block keeps; the casts of weights are in proportion to them.
    streamed = 2 * passes * tokens * block_footprint(config, moe=kind == "moe").whole
    streamed += sum(unit.elements for unit in placement.units(model, layout)[kind]) * 4 * item_bytes(config)
    streamed *= 1 if train.compile else _UNFUSED_PASSES
    experts = 2 * passes * tokens * routed
    if config.precision.scaling:
        operands = sum(tokens * (weight.rows + weight.columns) + weight.size for weight in linear)
        return Work(experts, gemms, attention, streamed + operands * _cast_bytes(config))
    return Work(experts + gemms, 0, attention, streamed)


def _cast_bytes(config: RunConfig) -> float:
    """An operand is read for its maximum, read again, and written in two layouts. Finer scales do so per layout."""
    if not config.train.compile:
        return EAGER_CAST_BYTES
    return (2 * item_bytes(config) + 2) * (1 if config.precision.scaling == "tensorwise" else 2)
