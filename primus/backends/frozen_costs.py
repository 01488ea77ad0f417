"""Memory, traffic and work of a language model whose weights are frozen, for LoRA. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from primus.backends.costs import ADAM_BYTES, Collective, Tensors, Work, fsdp_traffic, item_bytes
from primus.config.schema import RunConfig
from primus.families import parameters
from primus.families.decoder import Decoder, adapter_parameters
from primus.kernels.catalog import FROZEN_CHUNK_ROWS
from primus.plugins import family_of


def tensors(config: RunConfig, kept: float, again: float) -> Tensors:
    """For each token, `kept` is what all blocks keep, and `again` what one recomputes and needs as scratch."""
    model, train, item, shards = config.model, config.train, item_bytes(config), config.parallelism.dp_shard
    tokens, (outer, layer), adapters = train.local_batch_size * train.seq_len, _units(config), _adapters(config)
    blocks = model.n_layers if train.keep_gathered else 3  # the one in use, and the next with the buffer it arrives in
    gathered = item * (outer + (layer + adapters / model.n_layers) * blocks) * (shards > 1)
    held = Tensors(
        weights=(item * parameters(model) + 4 * adapters) / shards,
        gradients=4 * adapters / (1 if train.defer_reduction == "all" else shards),
        optimizer=8 * adapters / shards,
        gathered=gathered,
    )
    kept += item * config.lora.rank * 7 * model.n_layers * (train.activation_checkpoint == "none")
    logits = {
        "fused": min(tokens, FROZEN_CHUNK_ROWS) * (item + (0 if train.compile else 8)),
        "compiled": tokens * 2 * item,
        "plain": tokens * (3 * 4 + item * (item < 4)),
    }[train.loss] * model.vocab_size
    at_loss = replace(held, activations=tokens * (kept + (4 + 3 * item) * model.dim), logits=logits)
    in_a_block = replace(held, activations=tokens * (kept + again))
    peak = max(at_loss, in_a_block, key=lambda each: each.alive)
    # What a block frees is not in one piece, as the logits need it.
    return replace(peak, slack=0 if config.on_cpu else min(logits, tokens * again))


def collectives(config: RunConfig) -> list[Collective]:
    layout, train, layers = config.parallelism, config.train, config.model.n_layers
    (outer, layer), adapters, found = _units(config), _adapters(config) // layers, list[Collective]()
    for unit, weights, trained, count in (("embedding", outer, 0, 1), ("block", layer, adapters, layers)):
        found += fsdp_traffic(
            unit,
            config.precision.dtype,
            weights + trained,
            trained,
            units=count,
            passes=train.grad_accum,
            reshards=unit == "block" and not train.keep_gathered,
            shards=(layout.dp_shard, 1),
            replicas=(layout.dp_replicate, layout.dp_shard),
            stays_gathered=train.keep_gathered,
            deferred=train.defer_reduction,
        )
    return [each for each in found if each.ranks > 1 and each.elements]


def work(config: RunConfig, of_full_training: Work) -> Work:
    """Without the GEMMs of the weights' gradients, and their optimizer."""
    model, train = config.model, config.train
    tokens = train.local_batch_size * train.seq_len * train.grad_accum
    saved = 2 * tokens * cast(Decoder, family_of(config)).active_parameters(model) - 6 * tokens * _adapters(config)
    not_stepped = ADAM_BYTES * (parameters(model) - _adapters(config)) / config.parallelism.dp_shard
    matmul, streamed = of_full_training.matmul_flops - saved, of_full_training.streamed_bytes - not_stepped
    return replace(of_full_training, matmul_flops=matmul, streamed_bytes=streamed)


def _adapters(config: RunConfig) -> int:
    return adapter_parameters(config.model, config.lora)


def _units(config: RunConfig) -> Sequence[int]:
    """The parameters outside the blocks, and those of a block."""
    model = config.model
    outer = ((2 - model.tie_embeddings) * model.vocab_size + 1) * model.dim
    return outer, (parameters(model) - outer) // model.n_layers
