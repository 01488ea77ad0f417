"""Memory, traffic and work of a language model whose weights are frozen, for LoRA. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from primus.config.schema import RunConfig
from primus.costs.optimizer import Update
from primus.costs.terms import Collective, Tensors, Work, item_bytes, loss_peaks
from primus.families import parameters
from primus.families.decoder import Decoder, adapter_parameters
from primus.plugins import family_of


def tensors(config: RunConfig, kept: float, again: float) -> Tensors:
    """Returns a rank's peak memory.

    `kept` is what all blocks keep for their backward passes, and `again` is what one block recomputes and needs as
    scratch. Both are in bytes for each token.
    """
    model, train, item, shards = config.model, config.train, item_bytes(config), config.parallelism.dp_shard
    tokens, (outer, layer), adapters = train.local_batch_size * train.seq_len, _units(config), _adapters(config)
    block = item * (layer + adapters / model.n_layers) * (shards > 1)
    gathered_blocks = model.n_layers if train.keep_gathered else 2  # the block that runs, and the next
    gathered = item * outer * (shards > 1) + block * gathered_blocks
    held = Tensors(
        weights=(item * parameters(model) + 4 * adapters) / shards,
        gradients=4 * adapters / (1 if train.defer_reduction == "all" else shards),
        optimizer=_update(config).state_bytes,
        gathered=gathered,
    )
    kept += item * config.lora.rank * 7 * model.n_layers * (train.activation_checkpoint == "none")
    logits, workspace = max(peak[:2] for peak in loss_peaks(config, tokens))
    at_loss = replace(held, activations=tokens * (kept + (4 + 3 * item) * model.dim), logits=logits)
    in_a_block = replace(held, activations=tokens * (kept + again))
    copying_out = replace(held, gathered=gathered + block, activations=tokens * kept)
    peak = _update(config).peak(max(at_loss, in_a_block, copying_out, key=lambda each: each.alive))
    # What a block frees is too fragmented for the logits to reuse.
    return replace(peak, slack=workspace + (0 if config.on_cpu else min(logits, tokens * again) + block))


def collectives(config: RunConfig, of_full_training: list[Collective]) -> list[Collective]:
    """Turns the collectives of full training into a LoRA's.

    The weights are still gathered, now with their adapters. Only the adapters have gradients to reduce.
    """
    adapters, found = _adapters(config) // config.model.n_layers, list[Collective]()
    for each in of_full_training:
        if each.op == "all_gather":
            found.append(replace(each, elements=each.elements + adapters * ("block" in each.carries)))
        elif "block" in each.carries:
            shards = config.parallelism.dp_shard if each.op == "all_reduce" else 1
            found.append(replace(each, elements=adapters // shards))
        elif each.carries == "gradients":  # DDP's all-reduce, which is counted as one bucket
            calls = config.train.grad_accum if config.train.defer_reduction == "none" else 1
            found.append(replace(each, elements=_adapters(config), calls=calls))
    return found


def work(config: RunConfig, of_full_training: Work) -> Work:
    """Turns the work of full training's passes, without its update, into a LoRA's.

    The GEMMs for the frozen weights' gradients go, and the adapters' passes and update are added.
    """
    model, train = config.model, config.train
    tokens = train.local_batch_size * train.seq_len * train.grad_accum
    saved = 2 * tokens * cast(Decoder, family_of(config)).active_parameters(model) - 6 * tokens * _adapters(config)
    return _update(config).added_to(replace(of_full_training, matmul_flops=of_full_training.matmul_flops - saved))


def _update(config: RunConfig) -> Update:
    trained = _adapters(config) / config.parallelism.dp_shard
    return Update(config, trained, trained)


def _adapters(config: RunConfig) -> int:
    return adapter_parameters(config.model, config.lora)


def _units(config: RunConfig) -> Sequence[int]:
    """Returns the number of parameters outside the blocks, and the number in one block."""
    model = config.model
    outer = ((2 - model.tie_embeddings) * model.vocab_size + 1) * model.dim
    return outer, (parameters(model) - outer) // model.n_layers
