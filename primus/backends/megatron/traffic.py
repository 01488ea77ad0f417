"""The messages that Megatron sends in one step, on the stage that has most weights. Imports no torch."""

import dataclasses
from collections.abc import Iterator

from primus.backends.megatron import placement
from primus.backends.megatron.placement import Stage
from primus.backends.protocol import Collective
from primus.config.schema import RunConfig

_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK = 40_000_000, 1_000_000


def collectives(config: RunConfig) -> list[Collective]:
    stage = max(placement.stages(config), key=lambda each: each.weights + each.experts)
    weights = _sharded(config, stage) if placement.uses_fsdp(config) else _replicated(config, stage)
    return [each for each in (*weights, *_activations(config, stage)) if each.ranks > 1 and each.calls]


def _sharded(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype or "float32"
    units = [  # each with its size, how many there are, and how often a pass gathers it
        ("embedding", placement.table(config), int(not model.tie_embeddings), 2),
        ("block", placement.block(config, moe=False).total, stage.moe.count(False), 2),
        ("MoE block", placement.block(config, moe=True).total, stage.moe.count(True), 2),
        ("output layer", placement.table(config) + model.dim, 1, 1),
    ]
    for name, elements, count, gathers in units:
        calls = count * placement.microbatches(config)
        among = ("dp_shard", layout.dp_shard, layout.tp)
        yield Collective("all_gather", f"{name} weights", *among, dtype, elements, calls * gathers, True)
        yield Collective("reduce_scatter", f"{name} gradients", *among, "float32", elements, calls, True)
    blocks, shard = len(stage.moe), (stage.weights + stage.experts) // layout.dp_shard
    among = ("dp_replicate", layout.dp_replicate, layout.dp_shard * layout.tp)
    yield Collective("all_reduce", "gradients", *among, "float32", shard // blocks, blocks)


def _replicated(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    """Once a step, in buckets of whole parameters, so the size is their mean."""
    layout, native, dtype = config.parallelism, config.backend.overrides, config.precision.dtype or "float32"
    overlaps = native.get("overlap_grad_reduce", True)
    size = native.get("bucket_size") or max(_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK * layout.dp)
    buffers = [("", stage.weights + stage.experts * (layout.ep == 1), layout.dp, layout.tp)]
    buffers += [("expert ", stage.experts, placement.expert_dp(layout), layout.ep)] * (layout.ep > 1)
    for name, elements, ranks, stride in buffers:
        buckets = max(1, elements // size) if overlaps else 1
        among = ("dp_shard" if layout.dp_shard > 1 else "dp_replicate", ranks, stride)
        calls, hidden = buckets * bool(elements), overlaps and native.get("overlap_param_gather", True)
        yield Collective("reduce_scatter", f"{name}gradients", *among, "float32", elements // buckets, calls, overlaps)
        yield Collective("all_gather", f"{name}weights", *among, dtype, elements // buckets, calls, hidden)


def _activations(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype or "float32"
    passes, hidden = placement.microbatches(config), placement.tokens(config) * model.dim
    whole, selective = placement.recomputed_blocks(config, stage), config.train.activation_checkpoint == "selective"

    # A split network gathers its input and scatters its output. Backwards it does the reverse, and gathers the
    # input again for the weight's gradient.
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
