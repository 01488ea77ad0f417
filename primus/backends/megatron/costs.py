"""The collectives, FLOPs and memory traffic of one Megatron step. Imports no torch."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from primus.backends.megatron.placement import (
    Stage,
    block,
    embedding_parameters,
    expert_dp,
    microbatch_tokens,
    microbatches,
    pipeline_stages,
    recomputed_blocks,
    sharing,
    update,
    uses_fsdp,
)
from primus.config.schema import RunConfig
from primus.costs import optimizer as optimizer_costs
from primus.costs.terms import Collective, Work, fsdp_traffic, linear_work, output_work
from primus.costs.traffic import block_bytes
from primus.families.block_weights import expert_parameters

_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK = 40_000_000, 1_000_000
_LOGIT_BYTES = {"plain": 40, "compiled": 16, "fused": 10}
"""The bytes that each loss reads and writes for a logit."""
_ACCUMULATION_BYTES = 12
"""The traffic for each weight and microbatch: a gradient is written, read, and added to the float32 sum."""


def collectives(config: RunConfig) -> list[Collective]:
    stage = max(pipeline_stages(config), key=lambda each: each.weights + each.experts)
    weights = _sharded(config, stage) if uses_fsdp(config) else _replicated(config, stage)
    found = (*weights, *_activations(config, stage), *optimizer_costs.collectives(config, sharing(config)))
    return [each for each in found if each.ranks > 1 and each.calls]


def _sharded(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    """Yields the collectives of FSDP2 and of any replicas."""
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    table, passes, shards = embedding_parameters(config), microbatches(config), (layout.dp_shard, layout.tp)
    units = [  # each unit's name, its size, how many there are, and whether it is resharded after its forward pass
        ("embedding", table, int(not model.tie_embeddings), True),
        ("block", block(config, moe=False).total, stage.moe.count(False), True),
        ("MoE block", block(config, moe=True).total, stage.moe.count(True), True),
        ("output layer", table + model.dim, 1, False),
    ]
    reduced_as = config.precision.reduce_dtype
    for name, size, count, reshards in units:
        yield from fsdp_traffic(
            name, dtype, size, size, passes=count * passes, reshards=reshards, shards=shards, reduced_as=reduced_as
        )
    # Replicas all-reduce once a step, outside FSDP.
    blocks, shard = len(stage.moe), (stage.weights + stage.experts) // layout.dp_shard
    among = ("dp_replicate", layout.dp_replicate, layout.dp_shard * layout.tp)
    yield Collective("all_reduce", "gradients", *among, reduced_as, shard // blocks, blocks)


def _replicated(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    """Yields the collectives of the distributed optimizer, which runs them once a step.

    Its buckets hold whole parameters, so the size given is the buckets' mean.
    """
    layout, native, dtype = config.parallelism, config.backend.overrides, config.precision.dtype
    overlaps, summed = native.get("overlap_grad_reduce", True), config.precision.reduce_dtype
    size = native.get("bucket_size") or max(_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK * layout.dp)
    buffers = [("", stage.weights + stage.experts * (layout.ep == 1), layout.dp, layout.tp)]
    if layout.ep > 1:
        buffers.append(("expert ", stage.experts, expert_dp(layout), layout.ep))
    for name, elements, ranks, stride in buffers:
        buckets = max(1, elements // size) if overlaps else 1
        among = ("dp_shard" if layout.dp_shard > 1 else "dp_replicate", ranks, stride)
        calls, hidden = buckets if elements else 0, overlaps and native.get("overlap_param_gather", True)
        yield Collective("reduce_scatter", f"{name}gradients", *among, summed, elements // buckets, calls, overlaps)
        yield Collective("all_gather", f"{name}weights", *among, dtype, elements // buckets, calls, hidden)


def _activations(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    """Yields the collectives that carry activations, under TP, EP and PP."""
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    passes, hidden = microbatches(config), microbatch_tokens(config) * model.dim
    whole, selective = recomputed_blocks(config, stage), config.train.activation_checkpoint == "selective"

    # A tensor-parallel layer all-gathers its input and reduce-scatters its output. Its backward pass does the
    # reverse, and all-gathers the input again for the weight's gradient.
    networks = [1 if not moe else bool(model.moe.n_shared) + (layout.ep == 1) for moe in stage.moe]
    split = len(networks) + sum(networks)
    again = sum(networks) if selective else whole + sum(networks[:whole])
    ends = stage.is_first + stage.is_last
    gather = Collective("all_gather", "activations", "tp", layout.tp, 1, dtype, hidden, 0)
    regathered = split + (stage.is_last and config.train.loss != "fused")
    yield dataclasses.replace(gather, calls=passes * (2 * split + regathered + again + ends))
    yield dataclasses.replace(gather, op="reduce_scatter", calls=passes * (2 * split + again + ends))

    resent = stage.moe.count(True) if selective else stage.moe[:whole].count(True)
    routed, calls = hidden // layout.tp * model.moe.top_k, passes * (4 * stage.moe.count(True) + 2 * resent)
    yield Collective("all_to_all", "routed tokens", "ep", layout.ep, 1, dtype, routed, calls)

    among = ("pp", layout.pp, config.world_size // layout.pp)
    yield Collective("send_recv", "activations", *among, dtype, hidden // layout.tp, passes * (2 - (layout.pp == 2)))


def work(config: RunConfig) -> Work:
    """Returns the work of the pipeline stage that has the most FLOPs."""
    stages = [_of_stage(config, stage) for stage in set(pipeline_stages(config))]
    return max(stages, key=lambda stage: stage.flops)


def _of_stage(config: RunConfig, stage: Stage) -> Work:
    count, recomputed, tokens = microbatches(config), recomputed_blocks(config, stage), microbatch_tokens(config)
    logits = stage.is_last * count * tokens * config.model.vocab_size / config.parallelism.tp
    # Under FSDP it is the copies around its collectives that add up the gradients.
    summing = 0 if uses_fsdp(config) else _ACCUMULATION_BYTES * (stage.weights + stage.experts) * count
    total = Work(streamed_bytes=summing, busy_share=count / (count + config.parallelism.pp - 1))
    total = total.plus(output_work(config, logits, _LOGIT_BYTES[config.train.loss]))
    for (moe, again), blocks in Counter((moe, index < recomputed) for index, moe in enumerate(stage.moe)).items():
        total = total.plus(_block_work(config, tokens, moe=moe, recomputes=again), blocks * count)
    return update(config, stage).added_to(total)


def _block_work(config: RunConfig, tokens: int, *, moe: bool, recomputes: bool) -> Work:
    """Returns a block's work for one microbatch of that many tokens."""
    model, tp, sizes = config.model, config.parallelism.tp, block(config, moe=moe)
    passes = 3 + recomputes  # the backward pass costs two forward ones
    of_network = passes + (config.train.activation_checkpoint == "selective")
    gemms = 2 * tokens * (passes * (sizes.attention + sizes.replicated / tp) + of_network * sizes.feed_forward)
    # Causal attention skips half the scores, and its backward pass has five GEMMs to the forward's two.
    scores = config.train.seq_len * model.n_heads / tp * sum(model.head_sizes)
    rest = Work(
        attention_flops=tokens * scores * (passes + 0.5),
        expert_flops=2 * tokens * of_network * expert_parameters(model) * model.moe.top_k / tp * moe,
        streamed_bytes=block_bytes(config, tokens, moe=moe, recomputes=of_network > 3),
    )
    return linear_work(config, gemms).plus(rest)
