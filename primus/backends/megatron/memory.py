"""Megatron's memory on the fullest stage, at the loss or in the backward pass. Imports no torch."""

from primus.backends.megatron import placement
from primus.backends.megatron.activations import footprint, norm_elements
from primus.backends.megatron.placement import Stage, item_bytes, uses_fsdp
from primus.backends.protocol import Tensors
from primus.config.schema import RunConfig

_MIN_CHUNK_LOGITS = 1 << 22  # as in `kernels.fused_loss`, which imports torch


def tensors(config: RunConfig) -> Tensors:
    moments = [moment for stage in set(placement.stages(config)) for moment in _moments(config, stage)]
    return max(moments, key=lambda moment: moment.alive + moment.slack)


def _moments(config: RunConfig, stage: Stage) -> list[Tensors]:
    """The backward pass of the stage's fullest block, that of the embedding, and the loss."""
    item, tokens, table = item_bytes(config), placement.tokens(config), placement.table(config)
    state = _state(config, stage)
    kept, passing = _activations(config, stage)
    largest = max(placement.block(config, moe=moe).total for moe in set(stage.moe))
    if uses_fsdp(config):
        # The output layer stays whole, with its gradient, until the pass ends. A block is gathered while the one
        # after it computes, and that one's gradient is reduced in float32.
        at_loss, in_block = item * (table + largest), 2 * item * table + (3 * item + 4) * largest
        at_embedding = (3 * item + 4) * table + 4 * largest
    else:
        # Transformer Engine keeps each weight in FP8 and its transpose from one microbatch to the next.
        at_loss = 2 * (stage.weights + stage.experts) * bool(config.precision.scaling and not config.on_cpu)
        in_block, at_embedding = at_loss + item * largest // 2, at_loss + item * table
    # The allocator has a pool for each stream, so activations cannot use the room that gathering has freed.
    slack = 2 * item * largest * (uses_fsdp(config) and not config.on_cpu)

    moments = [Tensors(*state, in_block, kept + passing, 0, slack)]
    if stage.is_first:
        moments.append(Tensors(*state, at_embedding, kept * (1 - 1 / stage.in_flight), 0, slack))
    if stage.is_last:
        head = tokens * item * norm_elements(config, config.model.dim) / config.parallelism.tp
        moments.append(Tensors(*state, at_loss, kept + head, _logits(config), slack))
    return moments


def _state(config: RunConfig, stage: Stage) -> tuple[float, float, float]:
    """Weights, gradients and Adam's moments."""
    layout, whole = config.parallelism, stage.weights + stage.experts
    if uses_fsdp(config):
        shard = whole / layout.dp_shard
        return 4 * shard, 4 * shard, 8 * shard
    shard = stage.weights / layout.dp + stage.experts / placement.expert_dp(layout)
    item = item_bytes(config)
    return item * whole + 4 * shard * (item < 4), 4 * whole, 8 * shard


def _activations(config: RunConfig, stage: Stage) -> tuple[float, float]:
    """What all microbatches in flight keep, and the most that one block's backward pass adds to it."""
    tokens, recomputed = placement.tokens(config), placement.recomputed_blocks(config, stage)
    footprints = {moe: footprint(config, moe=moe) for moe in set(stage.moe)}
    selective = config.train.activation_checkpoint == "selective"
    kept = peak = 0.0
    for index, each in enumerate(footprints[moe] for moe in stage.moe):
        peak = max(peak, kept + each.whole + each.scratch)
        kept += each.input if index < recomputed else each.attention if selective else each.whole
    return tokens * stage.in_flight * kept, tokens * (peak - kept)


def _logits(config: RunConfig) -> float:
    dim, item, tokens = config.model.dim, item_bytes(config), placement.tokens(config)
    vocab = config.model.vocab_size // config.parallelism.tp
    if config.train.loss != "fused":
        # Megatron turns one float32 copy into the softmax and then into the gradient, in place.
        return tokens * vocab * (4 + item * (item < 4)) + vocab * dim * item
    chunk, weight = min(tokens, max(dim, _MIN_CHUNK_LOGITS // vocab)) * vocab, vocab * dim
    upcast = 0 if config.train.compile else 4 * chunk * (1 + (item < 4))
    return (chunk + tokens * dim) * item + 4 * weight + max(upcast, weight * item)
