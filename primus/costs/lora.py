"""Memory, traffic and work of a language model whose weights are frozen, for LoRA. Imports no torch."""

from dataclasses import replace
from typing import NamedTuple

from primus.config.schema import RunConfig
from primus.costs.optimizer import Update
from primus.costs.terms import Collective, Tensors, Work, item_bytes, loss_peaks
from primus.families import adapter_sizes as sizes
from primus.families.network import network_of
from primus.weights.layers import Layer

_RESTORING_BYTES = 3
"""The traffic of restoring one FP8 weight of an expert to BF16."""


class _Weights(NamedTuple):
    """The blocks' weights that one group of ranks shards: all but the routed experts, or one EP rank's experts."""

    frozen_bytes: float
    adapters: float
    shards: int
    is_whole: bool

    @property
    def held_bytes(self) -> float:
        return self.frozen_bytes / (1 if self.is_whole else self.shards) + 4 * self.adapters / self.shards

    def gathered_bytes(self, item: int) -> float:
        return self.frozen_bytes * (not self.is_whole) + item * self.adapters


def tensors(config: RunConfig, kept: float, again: float, *, ends_stay: bool = False) -> Tensors:
    """Returns a rank's peak memory.

    `kept` is what all blocks keep for their backward passes, and `again` is what one block recomputes and needs as
    scratch. Both are in bytes for each token. With `ends_stay`, the embedding and the output layer are one FSDP unit
    even if they are not tied, and so stay gathered through the backward pass.
    """
    model, train, item, (dense, routed) = config.model, config.train, item_bytes(config), _weights(config)
    tokens, outer, network = _tokens(config), item * network_of(model).outer, network_of(model)
    of_experts = routed.gathered_bytes(item) / max(network.expert_layers, 1)
    block = (dense.gathered_bytes(item) / model.n_layers + of_experts) * (dense.shards > 1)
    gathered = gathered_at_loss = (dense.gathered_bytes(item) + routed.gathered_bytes(item)) * (dense.shards > 1)
    if not dense.is_whole:  # the block that runs, and the next
        gathered, gathered_at_loss = outer * (ends_stay or model.tie_embeddings) + 2 * block, outer + block
    held = Tensors(
        weights=outer / (1 if dense.is_whole else dense.shards) + dense.held_bytes + routed.held_bytes,
        gradients=4 * (dense.adapters + routed.adapters if train.defer_reduction == "all" else _trained(config)),
        optimizer=_update(config).state_bytes,
        gathered=gathered_at_loss,
    )
    kept += item * _narrow_outputs(config) * (train.activation_checkpoint == "none")
    logits, workspace = max(peak[:2] for peak in loss_peaks(config, tokens))
    at_loss = replace(held, activations=tokens * (kept + (4 + 3 * item) * model.dim), logits=logits)
    in_a_block = replace(held, gathered=gathered + _second_layout(config, 1), activations=tokens * (kept + again))
    # The experts' larger projection has its backward pass once the other has freed about half of the scratch.
    later = replace(held, gathered=gathered + _second_layout(config, 0), activations=tokens * (kept + again / 2))
    copying_out = replace(held, gathered=gathered + block, activations=tokens * kept)
    peak = _update(config).peak(max(at_loss, in_a_block, later, copying_out, key=lambda each: each.alive))
    # What a block frees is too fragmented for the logits to reuse.
    return replace(peak, slack=workspace + (0 if config.on_cpu else min(logits, tokens * again) + block))


def collectives(config: RunConfig, of_full_training: list[Collective]) -> list[Collective]:
    """Turns the collectives of full training into a LoRA's.

    The adapters are gathered, and with them any frozen weights that are sharded. Only the adapters have gradients.
    """
    found = []
    for each in of_full_training:
        if each.group not in ("dp_shard", "dp_replicate"):  # it carries activations
            found.append(each)
        elif each.carries == "gradients":  # DDP's all-reduce, which is counted as one bucket
            calls = config.train.grad_accum if config.train.defer_reduction == "none" else 1
            found.append(replace(each, elements=round(_trained(config)), calls=calls))
        elif "block" in each.carries or "expert" in each.carries:
            found.append(_of_a_unit(config, each))
        elif each.op == "all_gather" and not sizes.holds_frozen_whole(config):
            found.append(each)
    return [each for each in found if each.elements]


def _of_a_unit(config: RunConfig, collective: Collective) -> Collective:
    """Returns what is left of a collective of a block's FSDP unit, or of its experts' own, at their mean size."""
    (dense, routed), network, dtype = _weights(config), network_of(config.model), config.precision.dtype
    name, units, parts = "block", len(network.layers), [dense] if config.parallelism.ep > 1 else [dense, routed]
    if "block" not in collective.carries:
        name, units, parts = "expert", network.expert_layers, [routed]
    adapters = round(sum(each.adapters for each in parts) / units)
    if collective.op != "all_gather":
        return replace(collective, elements=adapters // (parts[0].shards if collective.op == "all_reduce" else 1))
    if parts[0].is_whole:
        return replace(collective, carries=f"{name} adapters", dtype=dtype, elements=adapters)
    frozen = round(sum(each.frozen_bytes for each in parts) / units / item_bytes(config))
    in_fp8 = " in FP8" * bool(config.precision.scaling)  # those bytes travel under the adapters' type
    return replace(collective, carries=collective.carries + in_fp8, dtype=dtype, elements=frozen + adapters)


def work(config: RunConfig, of_frozen_layers: Work) -> Work:
    """Returns the work of the frozen layers' passes, with the adapters' passes and update added to it."""
    train, network = config.train, network_of(config.model)
    flops = 6 * _tokens(config) * sizes.active_adapter_parameters(config.model, sizes.lora_of(config))
    passes = 2 + (train.activation_checkpoint not in ("none", "gemms"))
    quantised = sum(count * _quantised_experts(config, layer) for layer, count in network.kinds.items())
    of_a_pass = Work(matmul_flops=flops, streamed_bytes=passes * _RESTORING_BYTES * quantised / config.parallelism.ep)
    return _update(config).added_to(of_frozen_layers.plus(of_a_pass, train.grad_accum))


def _tokens(config: RunConfig) -> int:
    return config.train.local_batch_size * config.train.seq_len // config.parallelism.cp


def _update(config: RunConfig) -> Update:
    return Update(config, _trained(config), _trained(config))


def _trained(config: RunConfig) -> float:
    """Returns the number of parameters that one rank updates."""
    return sum(each.adapters / each.shards for each in _weights(config))


def _weights(config: RunConfig) -> tuple[_Weights, _Weights]:
    """Returns the blocks' weights outside the routed experts, and then those of the experts."""
    model, layout, item, network = config.model, config.parallelism, item_bytes(config), network_of(config.model)
    shards, others = layout.dp_shard * layout.cp, network.in_layers - network.routed
    quantised = sum(count * sum(_quantised(config, layer)) for layer, count in network.kinds.items())
    saved = sum(count * _saved_in_experts(config, layer) for layer, count in network.kinds.items())
    dense_bytes = item * others - (item - 1) * min(quantised, others)
    return (
        _Weights(
            dense_bytes,
            sizes.dense_adapter_parameters(model, sizes.lora_of(config)),
            shards,
            sizes.holds_frozen_whole(config),
        ),
        _Weights(
            (item * network.routed - saved) / layout.ep,
            sizes.expert_adapter_parameters(model, sizes.lora_of(config)) / layout.ep,
            shards // layout.ep,
            sizes.holds_frozen_experts_whole(config),
        ),
    )


def _narrow_outputs(config: RunConfig) -> int:
    """Returns the outputs of all the adapters' A, for one token."""
    lora, total = sizes.lora_of(config), 0
    for layer, count in network_of(config.model).kinds.items():
        chosen = layer.experts.top_k if layer.experts else 0
        total += count * (len(sizes.adapted_linears(layer, lora)) + chosen * len(sizes.adapted_matrices(layer, lora)))
    return lora.rank * total


def _quantised(config: RunConfig, layer: Layer) -> list[int]:
    """Returns the sizes of the weights of a block's linear layers that are held in FP8."""
    return [
        each.size for each in layer.linears if config.precision.scaling and not (each.rows % 16 or each.columns % 16)
    ]


def _quantised_experts(config: RunConfig, layer: Layer) -> int:
    """Returns the number of weights of a block's routed experts that are held in FP8."""
    if not (layer.experts and config.precision.scaling and config.precision.experts):
        return 0
    is_possible = not (layer.experts.width % 16 or layer.experts.hidden % 16)
    return layer.experts.count * sum(each.size for each in layer.experts.matrices) * is_possible


def _saved_in_experts(config: RunConfig, layer: Layer) -> int:
    """Returns the bytes that FP8 saves in a block's routed experts, after a scale for each of their rows."""
    if not (layer.experts and (quantised := _quantised_experts(config, layer))):
        return 0
    item, rows = item_bytes(config), layer.experts.count * sum(each.rows for each in layer.experts.matrices)
    return (item - 1) * quantised - item * rows


def _second_layout(config: RunConfig, projection: int) -> float:
    """Returns the largest copy of an FP8 weight that a GEMM needs.

    A linear layer's is transposed on a GPU, and widened on a CPU. Of the experts, the numbered projection is restored.
    """
    copies = [0.0]
    for layer in network_of(config.model).kinds:
        copies += [size * (6 if config.on_cpu else 1) for size in _quantised(config, layer)]
        if layer.experts and _quantised_experts(config, layer):
            held = layer.experts.count / config.parallelism.ep
            copies.append(item_bytes(config) * held * layer.experts.matrices[projection].size)
    return max(copies)
