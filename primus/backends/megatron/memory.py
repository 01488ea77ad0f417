"""The peak memory of one Megatron step. Imports no torch."""

from typing import NamedTuple

from primus.backends.megatron import transformer_engine
from primus.backends.megatron.placement import (
    Stage,
    block,
    embedding_parameters,
    microbatch_tokens,
    microbatches,
    pipeline_stages,
    recomputed_blocks,
    update,
    updated_parameters,
    uses_fsdp,
)
from primus.config.schema import RunConfig
from primus.costs.terms import ITEM_BYTES, Tensors, item_bytes, loss_peaks


def tensors(config: RunConfig) -> Tensors:
    return max((_peak(config, stage) for stage in set(pipeline_stages(config))), key=lambda each: each.reserved)


def _peak(config: RunConfig, stage: Stage) -> Tensors:
    def highest(*, late: bool) -> Tensors:
        moment = max(_moments(config, stage, late=late), key=lambda each: each.reserved)
        return update(config, stage).peak(moment, _state(config, stage)[1])

    # FSDP makes gradients as activations are freed, unless an earlier microbatch has.
    late = uses_fsdp(config) and microbatches(config) == 1
    alive = highest(late=late)
    return alive.within(highest(late=False)) if late and not config.on_cpu else alive


def _moments(config: RunConfig, stage: Stage, *, late: bool) -> list[Tensors]:
    """Returns the memory in the backward pass of the stage's costliest block, in the embedding's, and at the loss.

    With `late`, no gradient exists before the backward pass.
    """
    item, tokens, table = item_bytes(config), microbatch_tokens(config), embedding_parameters(config)
    state = _state(config, stage)
    kept, passing = _activation_bytes(config, stage)
    largest = max(block(config, moe=moe).total for moe in set(stage.moe))
    in_fp8 = bool(config.precision.scaling and not config.on_cpu)
    if uses_fsdp(config):
        # While a block computes its gradient, the next is gathered and the one before is reduced.
        # A tied output layer stays whole, with its gradient, until the pass ends.
        tied = 2 * item * table * config.model.tie_embeddings
        summed, at_loss = ITEM_BYTES[config.precision.reduce_dtype], item * (table + largest)
        in_block = tied + 3 * item * largest + summed * max(largest, table * (not tied))
        at_embedding = tied + (item + summed) * table + summed * largest
        # Transformer Engine keeps a weight in FP8 from the forward pass to the backward pass.
        cast = in_fp8 * largest * (len(stage.moe) - recomputed_blocks(config, stage))
        at_loss, in_block = at_loss + cast, in_block + cast
    else:
        # Transformer Engine keeps each weight in FP8 and its transpose from one microbatch to the next.
        at_loss = 2 * (stage.weights + stage.experts) * in_fp8
        in_block, at_embedding = at_loss + item * largest // 2, at_loss + item * table
    # The allocator has a pool for each stream, so activations cannot use the room that gathering has freed.
    slack = 2 * item * largest * (uses_fsdp(config) and not config.on_cpu)

    early = (state[0], 0 if late else state[1], state[2])

    moments = [Tensors(*early, in_block, kept + passing, 0, slack)]
    if late:
        moments.append(_in_first_block(config, stage, in_block))
    if stage.is_first:
        moments.append(Tensors(*state, at_embedding, kept * (1 - 1 / stage.in_flight), 0, slack))
    if stage.is_last:
        head = tokens * item * _norm_elements(config, config.model.dim) / config.parallelism.tp
        moments += [Tensors(*early, at_loss, kept + head, alive, slack + more) for alive, more in _logits(config)]
    return moments


def _state(config: RunConfig, stage: Stage) -> tuple[float, float, float]:
    """Returns the bytes of the weights, of the gradients and of the optimizer's moments."""
    shard, moments = updated_parameters(config, stage), update(config, stage).state_bytes
    if uses_fsdp(config):
        return 4 * shard, 4 * shard, moments
    item, whole = item_bytes(config), stage.weights + stage.experts
    # Gradients that are summed in BF16 are kept in it too, and the optimizer casts its shard of them.
    gradients = 4 * whole if config.precision.reduce_dtype == "float32" else item * whole + 4 * shard
    return item * whole + 4 * shard * (item < 4), gradients, moments


def _activation_bytes(config: RunConfig, stage: Stage) -> tuple[float, float]:
    """Returns what all microbatches in flight keep, and the most that one block's backward pass adds to that."""
    tokens, recomputed = microbatch_tokens(config), recomputed_blocks(config, stage)
    footprints = {moe: block_footprint(config, moe=moe) for moe in set(stage.moe)}
    selective = config.train.activation_checkpoint == "selective"
    kept = peak = 0.0
    for index, each in enumerate(footprints[moe] for moe in stage.moe):
        peak = max(peak, kept + each.whole + each.scratch)
        kept += each.input if index < recomputed else each.attention if selective else each.whole
    return tokens * stage.in_flight * kept, tokens * (peak - kept)


def _in_first_block(config: RunConfig, stage: Stage, gathered: float) -> Tensors:
    """Returns the memory during the first block's backward pass under FSDP.

    All gradients exist by then but this block's and the embedding's, and the embedding is being gathered.
    """
    weights, gradients, optimizer = _state(config, stage)
    in_block, table = block(config, moe=stage.moe[0]).total, embedding_parameters(config)
    gradients -= 4 * (in_block + table) / config.parallelism.dp_shard
    gathered += item_bytes(config) * (table - in_block)
    first = block_footprint(config, moe=stage.moe[0])
    return Tensors(weights, gradients, optimizer, gathered, microbatch_tokens(config) * (first.whole + first.scratch))


def _logits(config: RunConfig) -> list[tuple[float, float]]:
    """Returns the bytes that the loss has allocated at each of its peaks, with the slack there."""
    dim, item, tokens = config.model.dim, item_bytes(config), microbatch_tokens(config)
    if config.train.loss == "fused":
        return [(alive, slack) for alive, slack, _ in loss_peaks(config, tokens)]
    # Megatron turns one float32 copy into the softmax and then into the gradient, in place.
    vocab = config.model.vocab_size // config.parallelism.tp
    return [(tokens * vocab * (4 + item * (item < 4)) + vocab * dim * item, 0)]


class Footprint(NamedTuple):
    """A block's activation memory, in bytes for each token."""

    input: float
    attention: float
    """What is kept from the block's input up to the input of its feed-forward network."""
    feed_forward: float
    scratch: float
    """The gradients that are alive together in the backward pass."""

    @property
    def whole(self) -> float:
        return self.attention + self.feed_forward


def block_footprint(config: RunConfig, *, moe: bool) -> Footprint:
    """Returns a block's activation memory. Sequence parallelism divides all of it among the tensor-parallel ranks."""
    model, per_element = config.model, item_bytes(config) / config.parallelism.tp
    experts = model.moe
    hidden = (experts.top_k + experts.n_shared) * experts.ffn_dim if moe else model.ffn_dim
    # The gate and up projections and their product; unfused, also the SiLU and a copy of the up projection.
    feed_forward = hidden * (3 if config.train.compile else 5)
    if moe:  # each routed copy of a token, and its product before it is weighted
        feed_forward += experts.top_k * (model.dim + experts.ffn_dim * (not config.train.compile))
        feed_forward += 2 * experts.n_experts
    attention = 2 * _norm_elements(config, model.dim) + _attention(config)
    scratch = 3 * hidden + (2 + 2 * experts.top_k * moe) * model.dim
    return Footprint(*(elements * per_element for elements in (model.dim, attention, feed_forward, scratch)))


def _norm_elements(config: RunConfig, width: int) -> float:
    """Returns the elements that a norm keeps: its input and its output.

    A CPU has no fused kernel, and keeps the unscaled output in float32 too.
    """
    item = item_bytes(config)
    return width * (1 + 2 * 4 / item if config.on_cpu else 2)


def _attention(config: RunConfig) -> float:
    """Returns the elements that attention keeps for each token."""
    model, mla = config.model, config.model.mla
    query, value = model.head_sizes
    queries, keys, output = model.n_heads * query, model.kv_heads * query, model.n_heads * value
    kept: float = queries + keys + model.kv_heads * value + output
    if model.has_latent_attention:
        kept += _norm_elements(config, mla.q_rank + mla.kv_rank)
    elif model.architecture == "qwen3":
        kept += _norm_elements(config, queries + keys) - (queries + keys)
    if not transformer_engine.is_expected(config):
        kept += output  # PyTorch's attention has the batch first, and its output is copied to Megatron's order
    if config.kernels.attention == "sdpa_math" or (config.on_cpu and query != value):
        kept += model.n_heads * config.train.seq_len * 4 / item_bytes(config)
    return kept
