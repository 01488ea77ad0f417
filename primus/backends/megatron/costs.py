"""Which weights a rank holds, and the peak memory, collectives and work of one Megatron step. Imports no torch."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from primus.backends.costs import ADAM_BYTES, Collective, Tensors, Work, fsdp_traffic, item_bytes, loss_peaks
from primus.backends.megatron import transformer_engine
from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.families.decoder import attention_weights, block_weights, expert_parameters

_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK = 40_000_000, 1_000_000
_LOGIT_BYTES = {"plain": 40, "compiled": 16, "fused": 10}
"""Read and written for each logit."""
_ACCUMULATION_BYTES = 12
"""For each weight and microbatch: a gradient is written, read, and added to the float32 sum."""


class Block(NamedTuple):
    """One rank's parameters of a transformer block."""

    attention: int
    feed_forward: int
    """A dense network, or the shared experts."""
    replicated: int
    """Whole on every tensor-parallel rank: norms, the router, and latent attention's down projections."""
    experts: int = 0

    @property
    def total(self) -> int:
        return sum(self)


class Stage(NamedTuple):
    """One rank's share of a pipeline; with no pipeline, the whole model."""

    moe: tuple[bool, ...]
    """For each block, whether it has experts."""
    is_first: bool
    is_last: bool
    in_flight: int
    """Microbatches whose activations it holds at once."""
    weights: int
    """Parameters, without the routed experts'."""
    experts: int


def uses_fsdp(config: RunConfig) -> bool:
    """Megatron's FSDP2 goes with neither pipelines nor expert parallelism. There the optimizer is sharded."""
    layout = config.parallelism
    return layout.dp_shard > 1 and layout.pp == layout.ep == 1 and config.backend.overrides.get("use_torch_fsdp2", True)


def expert_tp(layout: Parallelism) -> int:
    """Experts are spread whole where there is expert parallelism, and otherwise split as dense layers are."""
    return layout.tp if layout.ep == 1 else 1


def expert_dp(layout: Parallelism) -> int:
    """The ranks that have the same experts."""
    return layout.dp * layout.tp // (layout.ep * expert_tp(layout))


def micro_batch_size(config: Config) -> int:
    if config.parallelism.pp == 1:
        return config.train.local_batch_size
    return config.backend.overrides.get("micro_batch_size", 1)


def microbatches(config: RunConfig) -> int:
    """In one step."""
    return config.train.grad_accum * config.train.local_batch_size // micro_batch_size(config)


def microbatch_tokens(config: RunConfig) -> int:
    """Of one microbatch."""
    return micro_batch_size(config) * config.train.seq_len


def recomputed_blocks(config: RunConfig, stage: Stage) -> int:
    """How many of the stage's first blocks are recomputed whole."""
    if config.train.activation_checkpoint != "full":
        return 0
    return min(len(stage.moe), config.backend.overrides.get("recompute_num_layers", len(stage.moe)))


def embedding_parameters(config: RunConfig) -> int:
    """One rank's parameters of the embedding, or of the output layer."""
    return config.model.vocab_size // config.parallelism.tp * config.model.dim


def block(config: RunConfig, *, moe: bool) -> Block:
    model, layout, weights = config.model, config.parallelism, block_weights(config.model, moe=moe)
    attention = sum(weight.size for weight in attention_weights(model) if weight.is_split)
    feed_forward = sum(weight.size for weight in weights if weight.is_split) - attention
    replicated = sum(weight.size for weight in weights if not weight.is_split)
    routed = model.moe.n_experts // layout.ep * expert_parameters(model) // expert_tp(layout) if moe else 0
    return Block(attention // layout.tp, feed_forward // layout.tp, replicated, routed)


def stage_layers(model: Model, pp: int) -> list[range]:
    """Layers that are left over go to the middle stages first, since the ends have the embedding and the loss."""
    each, extra = divmod(model.n_layers, pp)
    longer = [*range(1, pp - 1), 0][:extra]
    starts = [stage * each + sum(other < stage for other in longer) for stage in range(pp + 1)]
    return [range(starts[stage], starts[stage + 1]) for stage in range(pp)]


def pipeline_stages(config: RunConfig) -> list[Stage]:
    model, pp = config.model, config.parallelism.pp
    dense, sparse = block(config, moe=False), block(config, moe=True)
    found = []
    for rank, layers in enumerate(stage_layers(model, pp)):
        moe = tuple(layer >= model.n_layers - model.n_moe_layers for layer in layers)
        is_first, is_last = rank == 0, rank == pp - 1
        tables = is_first + is_last - (model.tie_embeddings and pp == 1)
        weights = moe.count(False) * dense.total + moe.count(True) * (sparse.total - sparse.experts)
        weights += tables * embedding_parameters(config) + is_last * model.dim
        in_flight = min(microbatches(config), pp - rank)
        found.append(Stage(moe, is_first, is_last, in_flight, weights, moe.count(True) * sparse.experts))
    return found


def tensors(config: RunConfig) -> Tensors:
    moments = [moment for stage in set(pipeline_stages(config)) for moment in _moments(config, stage)]
    return max(moments, key=lambda moment: moment.alive + moment.slack)


def _moments(config: RunConfig, stage: Stage) -> list[Tensors]:
    """The backward pass of the stage's costliest block, that of the embedding, and the loss."""
    item, tokens, table = item_bytes(config), microbatch_tokens(config), embedding_parameters(config)
    state = _state(config, stage)
    kept, passing = _activation_bytes(config, stage)
    largest = max(block(config, moe=moe).total for moe in set(stage.moe))
    in_fp8 = bool(config.precision.scaling and not config.on_cpu)
    if uses_fsdp(config):
        # While a block computes its gradient, the next is gathered and the last one's gradient is reduced in float32.
        # A tied output layer stays whole, with its gradient, until the pass ends.
        tied = 2 * item * table * config.model.tie_embeddings
        at_loss, in_block = item * (table + largest), tied + 3 * item * largest + 4 * max(largest, table * (not tied))
        at_embedding = tied + (item + 4) * table + 4 * largest
        # Transformer Engine keeps a weight in FP8 from the forward pass to the backward pass.
        cast = in_fp8 * largest * (len(stage.moe) - recomputed_blocks(config, stage))
        at_loss, in_block = at_loss + cast, in_block + cast
    else:
        # Transformer Engine keeps each weight in FP8 and its transpose from one microbatch to the next.
        at_loss = 2 * (stage.weights + stage.experts) * in_fp8
        in_block, at_embedding = at_loss + item * largest // 2, at_loss + item * table
    # The allocator has a pool for each stream, so activations cannot use the room that gathering has freed.
    slack = 2 * item * largest * (uses_fsdp(config) and not config.on_cpu)

    # FSDP makes gradients as activations are freed, unless an earlier microbatch has. On a GPU that saves nothing.
    late = uses_fsdp(config) and config.on_cpu and microbatches(config) == 1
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
    """Weights, gradients and Adam's moments."""
    layout, whole = config.parallelism, stage.weights + stage.experts
    if uses_fsdp(config):
        shard = whole / layout.dp_shard
        return 4 * shard, 4 * shard, 8 * shard
    shard = stage.weights / layout.dp + stage.experts / expert_dp(layout)
    item = item_bytes(config)
    return item * whole + 4 * shard * (item < 4), 4 * whole, 8 * shard


def _activation_bytes(config: RunConfig, stage: Stage) -> tuple[float, float]:
    """What all microbatches in flight keep, and the most that one block's backward pass adds to it."""
    tokens, recomputed = microbatch_tokens(config), recomputed_blocks(config, stage)
    footprints = {moe: _footprint(config, moe=moe) for moe in set(stage.moe)}
    selective = config.train.activation_checkpoint == "selective"
    kept = peak = 0.0
    for index, each in enumerate(footprints[moe] for moe in stage.moe):
        peak = max(peak, kept + each.whole + each.scratch)
        kept += each.input if index < recomputed else each.attention if selective else each.whole
    return tokens * stage.in_flight * kept, tokens * (peak - kept)


def _in_first_block(config: RunConfig, stage: Stage, gathered: float) -> Tensors:
    """Under FSDP: all gradients are there but its own and the embedding's, and the embedding is gathered next."""
    weights, gradients, optimizer = _state(config, stage)
    own, table = block(config, moe=stage.moe[0]).total, embedding_parameters(config)
    gradients -= 4 * (own + table) / config.parallelism.dp_shard
    gathered += item_bytes(config) * (table - own)
    first = _footprint(config, moe=stage.moe[0])
    return Tensors(weights, gradients, optimizer, gathered, microbatch_tokens(config) * (first.whole + first.scratch))


def _logits(config: RunConfig) -> list[tuple[float, float]]:
    """What the loss has allocated at its peaks, and its slack."""
    dim, item, tokens = config.model.dim, item_bytes(config), microbatch_tokens(config)
    if config.train.loss == "fused":
        return [(alive, slack) for alive, slack, _ in loss_peaks(config, tokens)]
    # Megatron turns one float32 copy into the softmax and then into the gradient, in place.
    vocab = config.model.vocab_size // config.parallelism.tp
    return [(tokens * vocab * (4 + item * (item < 4)) + vocab * dim * item, 0)]


class _Footprint(NamedTuple):
    input: float
    attention: float
    """From the block's input to that of its feed-forward network."""
    feed_forward: float
    scratch: float
    """The gradients that are alive together in the backward pass."""

    @property
    def whole(self) -> float:
        return self.attention + self.feed_forward


def _footprint(config: RunConfig, *, moe: bool) -> _Footprint:
    """With sequence parallelism, tensor parallelism divides all of it."""
    model, share = config.model, item_bytes(config) / config.parallelism.tp
    experts = model.moe
    hidden = (experts.top_k + experts.n_shared) * experts.ffn_dim if moe else model.ffn_dim
    # The gate and up projections and their product; unfused, also the SiLU and a copy of the up projection.
    feed_forward = hidden * (3 if config.train.compile else 5)
    if moe:  # each routed copy of a token, and its product before it is weighed
        feed_forward += experts.top_k * (model.dim + experts.ffn_dim * (not config.train.compile))
        feed_forward += 2 * experts.n_experts
    attention = 2 * _norm_elements(config, model.dim) + _attention(config)
    scratch = 3 * hidden + (2 + 2 * experts.top_k * moe) * model.dim
    return _Footprint(model.dim * share, attention * share, feed_forward * share, scratch * share)


def _norm_elements(config: RunConfig, width: int) -> float:
    """Its input and its output. A CPU has no fused kernel, and keeps the unscaled output in float32 too."""
    item = item_bytes(config)
    return width * (1 + 2 * 4 / item if config.on_cpu else 2)


def _attention(config: RunConfig) -> float:
    model, mla = config.model, config.model.mla
    query, value = model.head_sizes
    queries, keys, output = model.n_heads * query, model.kv_heads * query, model.n_heads * value
    kept: float = queries + keys + model.kv_heads * value + output
    if model.has_latent_attention:
        kept += _norm_elements(config, mla.q_rank + mla.kv_rank)
    elif model.architecture == "qwen3":
        kept += _norm_elements(config, queries + keys) - (queries + keys)
    if not transformer_engine.is_wanted(config):
        kept += output  # PyTorch's attention has the batch first, and its output is copied to Megatron's order
    if config.kernels.attention == "sdpa_math" or (config.on_cpu and query != value):
        kept += model.n_heads * config.train.seq_len * 4 / item_bytes(config)
    return kept


def collectives(config: RunConfig) -> list[Collective]:
    stage = max(pipeline_stages(config), key=lambda each: each.weights + each.experts)
    weights = _sharded(config, stage) if uses_fsdp(config) else _replicated(config, stage)
    return [each for each in (*weights, *_activations(config, stage)) if each.ranks > 1 and each.calls]


def _sharded(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    table, passes, shards = embedding_parameters(config), microbatches(config), (layout.dp_shard, layout.tp)
    units = [  # each with its size, how many there are, and whether it is resharded after its forward pass
        ("embedding", table, int(not model.tie_embeddings), True),
        ("block", block(config, moe=False).total, stage.moe.count(False), True),
        ("MoE block", block(config, moe=True).total, stage.moe.count(True), True),
        ("output layer", table + model.dim, 1, False),
    ]
    for name, size, count, reshards in units:
        yield from fsdp_traffic(name, dtype, size, size, passes=count * passes, reshards=reshards, shards=shards)
    # Replicas all-reduce once a step, outside FSDP.
    blocks, shard = len(stage.moe), (stage.weights + stage.experts) // layout.dp_shard
    among = ("dp_replicate", layout.dp_replicate, layout.dp_shard * layout.tp)
    yield Collective("all_reduce", "gradients", *among, "float32", shard // blocks, blocks)


def _replicated(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    """Once a step, in buckets of whole parameters, so the size is their mean."""
    layout, native, dtype = config.parallelism, config.backend.overrides, config.precision.dtype
    overlaps = native.get("overlap_grad_reduce", True)
    size = native.get("bucket_size") or max(_BUCKET_ELEMENTS, _BUCKET_ELEMENTS_PER_RANK * layout.dp)
    buffers = [("", stage.weights + stage.experts * (layout.ep == 1), layout.dp, layout.tp)]
    if layout.ep > 1:
        buffers.append(("expert ", stage.experts, expert_dp(layout), layout.ep))
    for name, elements, ranks, stride in buffers:
        buckets = max(1, elements // size) if overlaps else 1
        among = ("dp_shard" if layout.dp_shard > 1 else "dp_replicate", ranks, stride)
        calls, hidden = buckets if elements else 0, overlaps and native.get("overlap_param_gather", True)
        yield Collective("reduce_scatter", f"{name}gradients", *among, "float32", elements // buckets, calls, overlaps)
        yield Collective("all_gather", f"{name}weights", *among, dtype, elements // buckets, calls, hidden)


def _activations(config: RunConfig, stage: Stage) -> Iterator[Collective]:
    model, layout, dtype = config.model, config.parallelism, config.precision.dtype
    passes, hidden = microbatches(config), microbatch_tokens(config) * model.dim
    whole, selective = recomputed_blocks(config, stage), config.train.activation_checkpoint == "selective"

    # A tensor-parallel layer all-gathers its input and reduce-scatters its output. Its backward pass does the
    # reverse, and all-gathers the input again for the weight's gradient.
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


def work(config: RunConfig) -> Work:
    stages = [_of_stage(config, stage) for stage in set(pipeline_stages(config))]
    return max(stages, key=lambda stage: stage.matmul_flops + stage.fp8_flops + stage.attention_flops)


def _of_stage(config: RunConfig, stage: Stage) -> Work:
    model, layout, train = config.model, config.parallelism, config.train
    count, recomputed = microbatches(config), recomputed_blocks(config, stage)
    tokens = count * microbatch_tokens(config)
    # Causal attention skips half the scores, and its backward pass has five GEMMs to the forward's two.
    scores = train.seq_len * model.n_heads / layout.tp * sum(model.head_sizes)
    kinds = {moe: (block(config, moe=moe), _footprint(config, moe=moe)) for moe in set(stage.moe)}
    gemms = attention = streamed = 0.0
    for index, moe in enumerate(stage.moe):
        own, kept = kinds[moe]
        passes = 3 + (index < recomputed)  # the backward pass costs two forward ones
        routed = expert_parameters(model) * model.moe.top_k / layout.tp * moe
        gemms += 2 * tokens * passes * (own.attention + own.replicated / layout.tp)
        gemms += 2 * tokens * (passes + (train.activation_checkpoint == "selective")) * (own.feed_forward + routed)
        attention += tokens * scores * (passes + 0.5)
        streamed += 2 * tokens * passes * kept.whole * (2 if config.precision.scaling else 1)  # FP8's casts

    logits = stage.is_last * tokens * model.vocab_size / layout.tp
    weights = stage.weights + stage.experts
    updated = weights / (layout.dp_shard if uses_fsdp(config) else layout.dp)
    streamed += logits * _LOGIT_BYTES[train.loss] + ADAM_BYTES * updated + _ACCUMULATION_BYTES * weights * count
    in_fp8 = gemms if config.precision.scaling else 0
    busy = count / (count + layout.pp - 1)
    return Work(gemms - in_fp8 + 6 * logits * model.dim, in_fp8, attention, streamed, busy)
