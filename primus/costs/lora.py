"""Memory, traffic and work of a language model whose weights are frozen, for LoRA. Imports no torch."""

from dataclasses import replace

from primus.config.schema import RunConfig
from primus.costs.optimizer import Update
from primus.costs.terms import Collective, Tensors, Work, item_bytes, loss_peaks
from primus.families import parameters
from primus.families.block_weights import block_weights
from primus.families.decoder import adapter_parameters, holds_frozen_whole


def tensors(config: RunConfig, kept: float, again: float, *, ends_stay: bool = False) -> Tensors:
    """Returns a rank's peak memory.

    `kept` is what all blocks keep for their backward passes, and `again` is what one block recomputes and needs as
    scratch. Both are in bytes for each token. With `ends_stay`, the embedding and the output layer are one FSDP unit
    even if they are not tied, and so stay gathered through the backward pass.
    """
    model, train, item, shards = config.model, config.train, item_bytes(config), config.parallelism.dp_shard
    tokens, (outer, layer), adapters = train.local_batch_size * train.seq_len, _frozen_bytes(config), _adapters(config)
    is_whole = holds_frozen_whole(config)
    block = (layer * (not is_whole) + item * adapters / model.n_layers) * (shards > 1)
    gathered = gathered_at_loss = block * model.n_layers
    if not is_whole:  # the block that runs, and the next
        gathered, gathered_at_loss = outer * (ends_stay or model.tie_embeddings) + 2 * block, outer + block
    held = Tensors(
        weights=(outer + layer * model.n_layers) / (1 if is_whole else shards) + 4 * adapters / shards,
        gradients=4 * adapters / (1 if train.defer_reduction == "all" else shards),
        optimizer=_update(config).state_bytes,
        gathered=gathered_at_loss,
    )
    kept += item * config.lora.rank * 7 * model.n_layers * (train.activation_checkpoint == "none")
    logits, workspace = max(peak[:2] for peak in loss_peaks(config, tokens))
    at_loss = replace(held, activations=tokens * (kept + (4 + 3 * item) * model.dim), logits=logits)
    in_a_block = replace(held, gathered=gathered + _second_layout(config), activations=tokens * (kept + again))
    copying_out = replace(held, gathered=gathered + block, activations=tokens * kept)
    peak = _update(config).peak(max(at_loss, in_a_block, copying_out, key=lambda each: each.alive))
    # What a block frees is too fragmented for the logits to reuse.
    return replace(peak, slack=workspace + (0 if config.on_cpu else min(logits, tokens * again) + block))


def collectives(config: RunConfig, of_full_training: list[Collective]) -> list[Collective]:
    """Turns the collectives of full training into a LoRA's.

    The adapters are gathered, and with them any frozen weights that are sharded. Only the adapters have gradients.
    """
    adapters, found = _adapters(config) // config.model.n_layers, list[Collective]()
    for each in of_full_training:
        if each.op == "all_gather":
            found += _gathers(config, each, adapters)
        elif "block" in each.carries:
            shards = config.parallelism.dp_shard if each.op == "all_reduce" else 1
            found.append(replace(each, elements=adapters // shards))
        elif each.carries == "gradients":  # DDP's all-reduce, which is counted as one bucket
            calls = config.train.grad_accum if config.train.defer_reduction == "none" else 1
            found.append(replace(each, elements=_adapters(config), calls=calls))
    return found


def _gathers(config: RunConfig, of_weights: Collective, adapters: int) -> list[Collective]:
    """Returns what is left of an FSDP unit's all-gather, given the size of a block's adapters."""
    is_whole, dtype = holds_frozen_whole(config), config.precision.dtype
    if "block" not in of_weights.carries:
        return [] if is_whole else [of_weights]
    if is_whole:
        return [replace(of_weights, carries="block adapters", dtype=dtype, elements=adapters)]
    if not config.precision.scaling:
        return [replace(of_weights, elements=of_weights.elements + adapters)]
    packed = round(_frozen_bytes(config)[1] / item_bytes(config))  # FP8 weights travel under the adapters' type
    return [replace(of_weights, carries=f"{of_weights.carries} in FP8", dtype=dtype, elements=packed + adapters)]


def work(config: RunConfig, of_frozen_layers: Work) -> Work:
    """Returns the work of the frozen layers' passes, with the adapters' passes and update added to it."""
    tokens = config.train.local_batch_size * config.train.seq_len * config.train.grad_accum
    return _update(config).added_to(of_frozen_layers.plus(Work(matmul_flops=6 * tokens * _adapters(config))))


def _update(config: RunConfig) -> Update:
    trained = _adapters(config) / config.parallelism.dp_shard
    return Update(config, trained, trained)


def _adapters(config: RunConfig) -> int:
    return adapter_parameters(config.model, config.lora)


def _frozen_bytes(config: RunConfig) -> tuple[float, float]:
    """Returns the size of the frozen weights outside the blocks, and the mean size of a block's."""
    model, item = config.model, item_bytes(config)
    outer = ((2 - model.tie_embeddings) * model.vocab_size + 1) * model.dim
    in_blocks = parameters(model) - outer
    quantised = sum(_quantised(config, moe=True)) * model.n_moe_layers
    quantised += sum(_quantised(config, moe=False)) * (model.n_layers - model.n_moe_layers)
    return item * outer, (item * in_blocks - (item - 1) * min(quantised, in_blocks)) / model.n_layers


def _quantised(config: RunConfig, *, moe: bool) -> list[int]:
    """Returns the sizes of a block's weights that are held in FP8. An unknown architecture counts as a Llama."""
    linear = (each for each in block_weights(config.model, moe=moe) if each.role == "linear")
    return [each.size for each in linear if config.precision.scaling and not (each.rows % 16 or each.columns % 16)]


def _second_layout(config: RunConfig) -> int:
    """Returns the largest copy of an FP8 weight that a GEMM needs: transposed on a GPU, and widened on a CPU."""
    sizes = _quantised(config, moe=config.model.n_moe_layers == config.model.n_layers)
    return max(sizes, default=0) * (6 if config.on_cpu else 1)
