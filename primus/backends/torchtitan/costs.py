"""The collectives, FLOPs and memory traffic of one TorchTitan step. Imports no torch."""

from collections import Counter
from collections.abc import Iterator

from primus.backends.torchtitan import placement
from primus.backends.torchtitan.activations import routed_copies
from primus.backends.torchtitan.placement import Kind, Layer, Schedule, Stage
from primus.config.schema import RunConfig
from primus.costs import deepep
from primus.costs import lora as lora_costs
from primus.costs import optimizer as optimizer_costs
from primus.costs.terms import (
    LOGIT_BYTES,
    Collective,
    Work,
    exchanges_gradients,
    fsdp_traffic,
    gemm_passes,
    item_bytes,
    linear_work,
    output_work,
)
from primus.costs.traffic import block_bytes
from primus.families.block_weights import attention_weights, expert_parameters
from primus.kernels.context_parallel import exchanged_values, shares_of, uses_ring
from primus.training.checkpointing_policies import KEEP_EXCHANGES

_DDP_BUCKET_ELEMENTS = 100 * 2**20 // 4


def collectives(config: RunConfig) -> list[Collective]:
    """Returns a step's collectives. Under a pipeline, each kind of layer is counted on the stage with most of it."""
    schedule = placement.schedule(config)
    counts: Counter[Kind] = Counter()
    for stage in schedule.stages:
        counts |= Counter(stage.kinds)
    weights = _sharded(config, counts) if placement.uses_fsdp(config) else _replicated(config, counts)
    found = [*weights, *_activations(config, schedule, counts)]
    found = [each for each in found if each.ranks > 1 and each.calls]
    found = lora_costs.collectives(config, found) if config.lora.rank else found
    return found + optimizer_costs.collectives(config)


def _sharded(config: RunConfig, counts: Counter[Kind]) -> Iterator[Collective]:
    """Yields FSDP's all-gathers and reductions."""
    layout, dtype = config.parallelism, config.precision.dtype
    replicas = (layout.dp_replicate, layout.dp_shard * layout.cp * layout.tp)
    exchanges = exchanges_gradients(config)
    for kind, count in counts.items():
        for unit in placement.units(config.model, layout)[kind]:
            size = placement.gathered_bytes(config, unit)
            sent = ("uint8", size) if size < unit.elements * item_bytes(config) else (dtype, unit.elements)
            yield from fsdp_traffic(
                unit.name,
                *sent,
                unit.elements,
                units=count,
                passes=config.train.grad_accum,
                reshards=not placement.stays_gathered(config, kind),
                shards=(unit.ranks, unit.stride),
                replicas=replicas,
                stays_gathered=config.train.keep_gathered and layout.pp == 1,
                deferred=placement.deferred_reduction(config),
                reduced_as=config.precision.reduce_dtype,
                exchanges=exchanges,
            )


def _replicated(config: RunConfig, counts: Counter[Kind]) -> Iterator[Collective]:
    """Yields DDP's all-reduces. It fills buckets with whole gradients, so the size given is the buckets' mean."""
    units = placement.units(config.model, config.parallelism)
    elements = sum(count * unit.elements for kind, count in counts.items() for unit in units[kind])
    buckets = -(-elements // _DDP_BUCKET_ELEMENTS)
    ranks = config.parallelism.dp_replicate
    calls = buckets * (config.train.grad_accum if config.train.defer_reduction == "none" else 1)
    yield Collective("all_reduce", "gradients", "dp_replicate", ranks, 1, "float32", elements // buckets, calls, True)


def _activations(config: RunConfig, schedule: Schedule, counts: Counter[Kind]) -> Iterator[Collective]:
    """Yields the collectives that carry activations, under TP, CP, EP and PP."""
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    passes = schedule.microbatches * config.train.grad_accum
    blocks, hidden = counts["dense"] + counts["moe"], schedule.tokens * model.dim

    def layers_at(*policies: str, kinds: tuple[Kind, ...] = ("dense", "moe")) -> int:
        return max(
            sum(layer.kind in kinds and layer.policy in policies for layer in stage.layers) for stage in schedule.stages
        )

    # Attention and the feed-forward network each gather and scatter, forward and backward; the
    # embedding and the head do so once.
    exchanges = 4 * blocks + counts["embedding"] + counts["head"]
    gathers = exchanges + 2 * (blocks - layers_at("none")) - layers_at("gemms", kinds=("moe",))
    scatters = exchanges + 2 * layers_at("full")
    hides = bool(config.backend.overrides.get("parallelism.enable_async_tensor_parallel"))
    yield Collective("all_gather", "activations", "tp", layout.tp, 1, dtype, hidden, gathers * passes, hides)
    yield Collective("reduce_scatter", "activations", "tp", layout.tp, 1, dtype, hidden, scatters * passes, hides)

    context, calls = ("cp", layout.cp, layout.tp), blocks * passes
    if uses_ring(config):
        keys = schedule.tokens * model.kv_heads // layout.tp * sum(config.model.head_sizes)
        gathers = 2 * calls + layers_at("full") * passes
        yield Collective("all_gather", "keys and values", *context, dtype, keys * layout.cp, gathers, True)
        yield Collective("send_recv", "their gradients", *context, "float32", keys, calls * layout.cp, True)
    else:
        calls = 3 * calls - layers_at(*KEEP_EXCHANGES) * passes
        for carries, values in zip(("attention's inputs", "attention's output"), exchanged_values(config), strict=True):
            yield Collective("all_to_all", carries, *context, dtype, schedule.tokens * values, calls)

    resent = ["full", "attention", "projections", *([] if model.has_latent_attention else ["selective"])]
    routed = round(hidden * routed_copies(config))
    calls = (4 * counts["moe"] + 2 * layers_at(*resent, kinds=("moe",))) * passes
    yield Collective("all_to_all", "routed tokens", "ep", layout.ep, 1, dtype, routed, calls)

    stages_apart = config.world_size // layout.pp
    calls = passes * (2 * schedule.chunks - (layout.pp == 2))
    yield Collective("send_recv", "activations", "pp", layout.pp, stages_apart, dtype, hidden // layout.tp, calls)


def work(config: RunConfig) -> Work:
    """Returns the work of the pipeline stage that has the most FLOPs."""
    schedule = placement.schedule(config)
    different = {layer for stage in schedule.stages for layer in stage.layers}
    costs = {layer: _layer_work(config, layer, schedule.tokens) for layer in different}
    passes = schedule.microbatches * config.train.grad_accum
    busy = schedule.microbatches / (schedule.microbatches + (config.parallelism.pp - 1) / schedule.chunks)

    def flops_of(stage: Stage) -> float:
        return sum(count * costs[layer].flops for layer, count in Counter(stage.layers).items())

    busiest, total = max(schedule.stages, key=flops_of), Work(busy_share=busy)
    for layer, count in Counter(busiest.layers).items():
        total = total.plus(costs[layer], count * passes)
    return lora_costs.work(config, total) if config.lora.rank else placement.update(config, busiest).added_to(total)


def _layer_work(config: RunConfig, layer: Layer, tokens: int) -> Work:
    """Returns a layer's work for one microbatch of that many tokens."""
    model, layout, train, (kind, policy) = config.model, config.parallelism, config.train, layer
    if kind == "embedding":
        return Work()
    if kind == "head":
        return output_work(config, tokens * model.vocab_size / layout.tp, LOGIT_BYTES[train.loss])

    sizes = [each.size for each in placement.units(model, layout)[kind][0].weights if each.role == "linear"]
    gemms = 2 * tokens * (gemm_passes(config) * sum(sizes) + _recomputed(config, layer, sizes))
    routed = expert_parameters(model) * model.moe.top_k / layout.tp if kind == "moe" else 0
    # Causal attention skips half the scores, and its backward pass has five GEMMs to the forward's two.
    scores = tokens * train.seq_len / 2 * (shares := shares_of(config)).heads * shares.ranks
    # What `gemms` repeats, a compiled backward pass repeats under any policy.
    recomputes = policy != "none" and not (policy == "gemms" and train.compile)
    rest = Work(
        attention_flops=2 * scores * sum(model.head_sizes) * (3.5 + (policy == "full")),
        expert_flops=2 * tokens * routed * (gemm_passes(config) + (policy not in ("none", "gemms"))),
        streamed_bytes=block_bytes(config, tokens, moe=kind == "moe", recomputes=recomputes)
        + tokens * (kind == "moe") * deepep.spare_row_bytes(config, recomputes=policy not in ("none", "gemms")),
    )
    return linear_work(config, gemms).plus(rest)


def _recomputed(config: RunConfig, layer: Layer, sizes: list[int]) -> int:
    """Returns the weight elements of the GEMMs that a block recomputes, given its linear layers' sizes in order.

    A recomputation ends before the last GEMM of its checkpoint, since the backward pass does not read that GEMM's
    output.
    """
    attention = sum(each.role == "linear" for each in attention_weights(config.model, config.parallelism.tp))
    sizes = sizes if layer.kind == "moe" else sizes[:-1]  # the experts' rows are combined after the shared ones' GEMMs
    repeated = {
        "full": sizes,
        "selective": sizes[1::2],
        "attention": sizes[: attention - 1] + sizes[attention:],
        "projections": sizes[attention:],
    }
    return sum(repeated.get(layer.policy, ()))
