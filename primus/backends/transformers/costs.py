"""The memory, collectives and work of a step with the classes of `transformers`. This module imports no torch."""

import dataclasses
import functools
from collections import Counter
from statistics import fmean
from typing import NamedTuple

from primus.config.schema import Config, RunConfig
from primus.config.schema.model import Model
from primus.costs import lora as lora_costs
from primus.costs import optimizer as optimizer_costs
from primus.costs import terms as costs
from primus.costs.terms import Collective, Tensors, Work
from primus.costs.traffic import block_bytes
from primus.families.block_weights import expert_parameters
from primus.families.network import network_of
from primus.training.checkpointing_policies import layer_policies
from primus.weights.architectures import architecture_of, language_fields
from primus.weights.hf_config import hf_config
from primus.weights.layers.shapes import Architecture


class _Block(NamedTuple):
    """The activations of one block, in bytes for each token."""

    whole: float
    """What the backward pass reads, if nothing is recomputed."""
    kept: dict[str, float]
    """What each checkpointing policy keeps."""
    scratch: float
    """The temporary tensors of the backward pass."""


def writes_scores_out(config: Config) -> bool:
    """Returns whether attention holds every score in memory, as it must for sinks or capped scores without flex."""
    kind, caps_scores = _architecture(config.model)
    return (kind.has_sinks or caps_scores) and config.kernels.attention != "flex"


@functools.lru_cache(maxsize=64)
def _architecture(model: Model) -> tuple[Architecture, bool]:
    settings = hf_config(Config(model=model))
    return architecture_of(settings), bool(language_fields(settings).get("attn_logit_softcapping"))


class Counts(NamedTuple):
    outer: int
    blocks: int
    idle: int


def _counts(model: Model) -> Counts:
    network = network_of(model)
    return Counts(network.outer, network.in_layers, network.in_layers + network.multiplied - network.active)


def _block(config: RunConfig) -> _Block:
    model, item, compiled = config.model, costs.item_bytes(config), config.train.compile
    (kind, _), (key, value), dim = _architecture(model), model.head_sizes, model.dim
    queries, keys = model.n_heads * key, model.kv_heads * key
    projected, attended = item * (queries + keys + model.kv_heads * value), item * model.n_heads * value

    # Uncompiled, an RMSNorm keeps its input in float32, and for its weight's gradient what it has normalised.
    norm = item if compiled or "norm" in kind.biases else 4 + item * (not config.lora.rank)
    whole = norm * (kind.norms * dim + (queries + keys) * bool(kind.qk_norm)) + 2 * item * dim + projected + attended
    scratch = 2 * projected
    if writes_scores_out(config):
        scores = model.n_heads * config.train.seq_len
        whole += scores * (item if compiled else 4 + item) + 2 * item * (queries - keys)
        scratch, attended = max(scratch, 2 * 4 * scores), 0
    if model.n_moe_layers:  # never compiled; each expert has a copy of its tokens, and keeps its output
        hidden, gemms = (model.moe.top_k + model.moe.n_shared) * model.moe.ffn_dim, 2
        whole += item * (4 * hidden + 3 * model.moe.top_k * dim)
    else:
        hidden, gemms = model.ffn_dim, 1 + kind.is_gated
        whole += item * hidden * (gemms + 1 if compiled else 4 if kind.is_gated else 5)
    scratch = max(scratch, 2 * item * hidden) + costs.EAGER_CAST_SCRATCH_BYTES * hidden * costs.casts_eagerly(config)

    kept: dict[str, float] = {"none": whole, "full": item * dim, "attention": item * dim + attended}
    kept |= {"selective": kept["attention"], "projections": kept["attention"] + projected + item * dim}
    kept["gemms"] = kept["projections"] + item * (gemms * hidden + dim * (not compiled))
    return _Block(whole, kept, scratch + item * dim)


def tensors(config: RunConfig) -> Tensors:
    alive = _peak(config, in_pools=False)
    return alive if config.on_cpu else alive.within(_peak(config, in_pools=True))


def _peak(config: RunConfig, *, in_pools: bool) -> Tensors:
    """Returns the tensors at a step's peak, with `in_pools` as the GPU's allocator holds them.

    The peak is at the loss, in the last or the first block's backward pass, or as the embeddings are reduced.
    """
    model, train, item, shards = config.model, config.train, costs.item_bytes(config), config.parallelism.dp_shard
    sizes, block, policies = _counts(model), _block(config), layer_policies(config)
    kept = sum(block.kept[policy] for policy in policies)
    recomputed = max(block.whole - block.kept[policy] for policy in policies) + block.scratch
    if config.lora.rank:
        return lora_costs.tensors(config, kept, recomputed, ends_stay=True)
    tokens, layer = train.local_batch_size * train.seq_len, sizes.blocks / model.n_layers
    weights, uses_fsdp = 4 * (sizes.outer + sizes.blocks) / shards, config.world_size > 1 or item < 4
    copied, accumulates = item * (shards > 1 or item < 4), train.grad_accum > 1
    summed = costs.ITEM_BYTES[config.precision.reduce_dtype]
    unreduced = summed * (sizes.outer + sizes.blocks) * (accumulates and train.defer_reduction == "all")

    early = weights * ((accumulates and not unreduced) or (uses_fsdp and in_pools))
    late = max(weights - 4 * sizes.outer / shards, early)
    gathered = unreduced + copied * (sizes.outer + layer * (model.n_layers if train.keep_gathered else 1))
    left = gathered if accumulates else copied * (sizes.outer + layer)
    prefetched, head_gradient = copied * layer * (not train.keep_gathered), item * model.vocab_size * model.dim
    sent = summed * layer * uses_fsdp
    kept, recomputed = tokens * kept, tokens * recomputed
    at_loss = kept + tokens * (4 + 2 * item) * model.dim
    moments = [
        *(
            Tensors(0, early, 0, gathered, at_loss, alive, slack)
            for alive, slack, _ in costs.loss_peaks(config, tokens)
        ),
        Tensors(0, early, 0, gathered + prefetched + head_gradient, kept + recomputed),
        Tensors(0, early, 0, gathered + head_gradient + sent + item * layer / 2, kept),
        Tensors(0, late, 0, left + head_gradient + sent, tokens * (block.whole + block.scratch)),
        Tensors(0, late, 0, left + prefetched + head_gradient + sent + item * layer * uses_fsdp),
        Tensors(0, weights, 0, (item + summed) * sizes.outer if uses_fsdp else head_gradient * model.tie_embeddings),
    ]
    peak = max(moments, key=lambda each: each.alive + each.slack * in_pools)
    stranded = 0 if config.on_cpu else 2 * copied * layer + recomputed
    update = _update(config)
    peak = dataclasses.replace(peak, weights=weights, optimizer=update.state_bytes, slack=peak.slack + stranded)
    return update.peak(peak)


def _update(config: RunConfig) -> optimizer_costs.Update:
    sizes, shards = _counts(config.model), config.parallelism.dp_shard
    return optimizer_costs.Update(config, (sizes.outer + sizes.blocks) / shards, sizes.blocks / shards)


def collectives(config: RunConfig) -> list[Collective]:
    layout, train, sizes, layers = config.parallelism, config.train, _counts(config.model), config.model.n_layers
    traffic = functools.partial(
        costs.fsdp_traffic,
        reduced_as=config.precision.reduce_dtype,
        exchanges=costs.exchanges_gradients(config),
        passes=train.grad_accum,
        shards=(layout.dp_shard, 1),
        replicas=(layout.dp_replicate, layout.dp_shard),
        stays_gathered=train.keep_gathered,
        deferred=train.defer_reduction,
    )
    block, dtype = sizes.blocks // layers, config.precision.dtype
    found = traffic("embedding", dtype, sizes.outer, sizes.outer, reshards=False)
    found += traffic("block", dtype, block, block, units=layers, reshards=not train.keep_gathered)
    found = [each for each in found if each.ranks > 1]
    found = lora_costs.collectives(config, found) if config.lora.rank else found
    return found + optimizer_costs.collectives(config)


def work(config: RunConfig) -> Work:
    model, train, sizes, policies = config.model, config.train, _counts(config.model), layer_policies(config)
    tokens, active = train.local_batch_size * train.seq_len * train.grad_accum, sizes.blocks - sizes.idle
    mlp = max(
        0, 1 - 2 * model.dim * (model.n_heads + model.kv_heads) * model.head_size * model.n_layers / max(active, 1)
    )
    repeated = fmean(
        {"none": 0, "gemms": 0, "projections": 2 / 3 * mlp}.get(policy, 1 - mlp / 3) for policy in policies
    )
    each_weight = 2 * (costs.gemm_passes(config) + repeated) * tokens
    experts = min(active, model.n_moe_layers * model.moe.top_k * expert_parameters(model))
    # Causal attention skips half the scores, unless it writes them out.
    scores = tokens * train.seq_len * model.n_heads * model.n_layers / (1 if writes_scores_out(config) else 2)
    attention = 2 * scores * sum(model.head_sizes) * (3.5 + policies.count("full") / len(policies))
    blocks = Counter((index < model.n_moe_layers, policy != "none") for index, policy in enumerate(policies))
    streamed = train.grad_accum * sum(
        count * block_bytes(config, tokens // train.grad_accum, moe=moe, recomputes=again)
        for (moe, again), count in blocks.items()
    )
    whole = Work(attention_flops=attention, expert_flops=each_weight * experts, streamed_bytes=streamed)
    whole = whole.plus(costs.linear_work(config, each_weight * (active - experts)))
    whole = whole.plus(costs.output_work(config, tokens * model.vocab_size, costs.LOGIT_BYTES[train.loss]))
    return lora_costs.work(config, whole) if config.lora.rank else _update(config).added_to(whole)
