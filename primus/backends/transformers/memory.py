"""Estimates a rank's peak memory with the classes of `transformers`. This module imports no torch."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from primus.backends.transformers.activations import footprint
from primus.config.schema import RunConfig
from primus.costs import deepep
from primus.costs import lora as lora_costs
from primus.costs.optimizer import Update
from primus.costs.terms import ITEM_BYTES, Tensors, item_bytes, loss_peaks
from primus.families.network import network_of
from primus.training.checkpointing_policies import layer_policies
from primus.weights.layers import Layer

_PER_LAYER_INPUT_BYTES = 12
"""What Gemma's embeddings for each layer keep of a value. They are normed in float32, outside the compiled blocks."""


class _Activations(NamedTuple):
    """The activations of a pass, in bytes for each token."""

    kept: float
    """What all blocks keep."""
    late: float
    """The most that any block's backward pass holds, with what the blocks before it keep."""
    first: float
    """What the backward pass of the first block holds."""
    again: float
    """The most that one block recomputes and needs as scratch."""


def pass_tokens(config: RunConfig) -> int:
    """Returns a rank's tokens in one forward pass."""
    return config.train.local_batch_size * config.train.seq_len // config.parallelism.cp


def blocks(config: RunConfig) -> Counter[tuple[Layer, str]]:
    """Returns each kind of layer with a checkpointing policy, and the number of such blocks."""
    return Counter(zip(network_of(config.model).layers, layer_policies(config), strict=True))


def update(config: RunConfig) -> Update:
    """Returns the cost model of the optimizer's step on one rank."""
    network, shards = network_of(config.model), config.parallelism.dp_shard * config.parallelism.cp
    return Update(config, network.parameters / shards, network.in_layers / shards)


def tensors(config: RunConfig) -> Tensors:
    activations = _activations(config)
    if config.lora.rank:
        return lora_costs.tensors(config, activations.kept, activations.late - activations.kept, ends_stay=True)
    alive = _peak(config, activations, in_pools=False)
    return alive if config.on_cpu else alive.within(_peak(config, activations, in_pools=True))


def _activations(config: RunConfig) -> _Activations:
    network, sizes = network_of(config.model), {block: footprint(config, *block) for block in blocks(config)}
    kept = late = float(_PER_LAYER_INPUT_BYTES * network.per_layer_input * len(network.layers))
    in_order = [sizes[block] for block in zip(network.layers, layer_policies(config), strict=True)]
    first = kept + in_order[0].peak
    for each in in_order:
        late, kept = max(late, kept + each.peak), kept + each.kept
    return _Activations(kept, late, first, max(each.peak - each.kept for each in sizes.values()))


def _peak(config: RunConfig, activations: _Activations, *, in_pools: bool) -> Tensors:
    """Returns the tensors at a step's peak, with `in_pools` as the GPU's allocator holds them.

    The peak is at the loss, in a late or the first block's backward pass, or as the embeddings are reduced.
    """
    model, train, layout, item = config.model, config.train, config.parallelism, item_bytes(config)
    network, shards, tokens = network_of(model), layout.dp_shard * layout.cp, pass_tokens(config)
    # A rank gathers and reduces only its own experts.
    in_layers = network.in_layers - network.routed + network.routed / layout.ep
    layer = max(each.parameters - each.routed + each.routed / layout.ep for each in network.kinds)
    weights, uses_fsdp = 4 * network.parameters / shards, config.world_size > 1 or item < 4
    copied, accumulates = item * (shards > 1 or item < 4), train.grad_accum > 1
    summed = ITEM_BYTES[config.precision.reduce_dtype]
    unreduced = summed * (network.outer + in_layers) * (accumulates and train.defer_reduction == "all")

    early = weights * ((accumulates and not unreduced) or (uses_fsdp and in_pools))
    late = max(weights - 4 * network.outer / shards, early)
    gathered = unreduced + copied * (network.outer + (in_layers if train.keep_gathered else layer))
    left = gathered if accumulates else copied * (network.outer + layer)
    prefetched, head_gradient = copied * layer * (not train.keep_gathered), item * model.vocab_size * model.dim
    sent, kept = summed * layer * uses_fsdp, tokens * activations.kept
    at_loss = kept + tokens * (4 + 2 * item) * model.dim
    moments = [
        *(Tensors(0, early, 0, gathered, at_loss, alive, slack) for alive, slack, _ in loss_peaks(config, tokens)),
        Tensors(0, early, 0, gathered + prefetched + head_gradient, tokens * activations.late),
        Tensors(0, early, 0, gathered + head_gradient + sent + item * layer / 2, kept),
        Tensors(0, late, 0, left + head_gradient + sent, tokens * activations.first),
        Tensors(0, late, 0, left + prefetched + head_gradient + sent + item * layer * uses_fsdp),
        Tensors(0, weights, 0, (item + summed) * network.outer if uses_fsdp else head_gradient * model.tie_embeddings),
    ]
    peak = max(moments, key=lambda each: each.alive + each.slack * in_pools)
    stranded = 0 if config.on_cpu else 2 * copied * layer + tokens * activations.again + deepep.queue_bytes(config)
    optimizer = update(config)
    peak = dataclasses.replace(peak, weights=weights, optimizer=optimizer.state_bytes, slack=peak.slack + stranded)
    return optimizer.peak(peak)
