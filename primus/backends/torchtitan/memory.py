"""TorchTitan's memory: simulates the backward pass layer by layer, and takes the peak. Imports no torch."""

from collections.abc import Iterator
from typing import NamedTuple

from primus.backends.costs import EAGER_CAST_SCRATCH_BYTES, Tensors, casts_eagerly, item_bytes
from primus.backends.torchtitan import placement
from primus.backends.torchtitan.placement import Kind, Schedule, Stage, Unit, uses_autocast, uses_fsdp
from primus.config.schema import RunConfig
from primus.families.decoder import attention_weights
from primus.kernels.catalog import chunk_rows


class _Layer(NamedTuple):
    """In bytes, for one microbatch."""

    shard: float = 0
    """This rank's float32 weights. Their gradients take as much, and Adam twice that."""
    copy: float = 0
    """The gathered or cast weights that the layer computes with."""
    stays: bool = False
    """Whether the copy lives from the forward pass to the backward pass."""
    arriving: float = 0
    """The all-gather's output buffer."""
    gradient: float = 0
    """Unsharded, as the backward pass computes it."""
    early_gradient: float = 0
    """The part of it that exists while the activations are still needed."""
    reduced: float = 0
    """The unsharded gradient in float32, as FSDP reduce-scatters it."""
    reducing: float = 0
    """The input and output buffers of its largest reduce-scatter."""
    tied: float = 0
    """The gradient of an output layer whose weight is also the embedding's."""
    kept: float = 0
    recomputed: float = 0
    scratch: float = 0


class _Moment(NamedTuple):
    gradients: float
    gathered: float
    activations: float
    logits: float = 0
    slack: float = 0


def tensors(config: RunConfig) -> Tensors:
    schedule = placement.schedule(config)
    kinds = placement.units(config.model, config.parallelism)
    layers = {kind: _layer(config, kind, schedule.tokens) for kind in kinds}
    peaks = [_peak(config, schedule, stage, [layers[kind] for kind in stage.layers]) for stage in schedule.stages]
    return max(peaks, key=lambda peak: peak.alive + peak.slack)


def _peak(config: RunConfig, schedule: Schedule, stage: Stage, layers: list[_Layer]) -> Tensors:
    weights = sum(layer.shard for layer in layers)
    moments = _moments(config, schedule, stage, layers)
    stranded = 0.0
    if config.on_cpu:
        moment = max(moments, key=lambda each: sum(each) - each.slack)
    else:
        # The allocator has a pool for each stream. FSDP makes gradients on one stream and gathers on another,
        # so activations can use the room of neither. Nor is what a block frees in one piece, as the logits need it.
        apart = uses_fsdp(config)
        moment = max((each._replace(gradients=weights) if apart else each for each in moments), key=sum)
        stranded = 2 * max(layer.arriving for layer in layers) + max(layer.recomputed for layer in layers)
        if moment.logits:
            stranded += schedule.tokens * cast_scratch(config, moe="moe" in stage.layers)
    buckets = weights if config.parallelism.dp_replicate > 1 and not uses_fsdp(config) else 0  # DDP's
    return Tensors(
        weights=weights,
        gradients=moment.gradients,
        optimizer=2 * weights,
        gathered=moment.gathered + buckets,
        activations=moment.activations + _pipeline_buffers(config, schedule, stage),
        logits=moment.logits,
        slack=moment.slack + stranded,
    )


def _moments(config: RunConfig, schedule: Schedule, stage: Stage, layers: list[_Layer]) -> Iterator[_Moment]:
    """The loss; then for each layer, early, midway and late in its backward pass, and as its gradient is reduced."""
    fsdp, pipelined = uses_fsdp(config), config.parallelism.pp > 1
    total = sum(layer.shard for layer in layers)
    accumulating = config.train.grad_accum > 1 or (pipelined and not fsdp)
    gradients = total if accumulating else 0.0
    copies = sum(layer.copy for layer in layers if layer.stays)
    if fsdp and pipelined:  # it reduces once, after its last microbatch, and adds up whole gradients until then
        copies += sum(layer.reduced for layer in layers)
    activations = stage.in_flight * sum(layer.kept for layer in layers)
    sending = 0.0

    if stage.layers[-1] == "head":
        gathered = copies + (0 if pipelined else _gathered_at_loss(config, layers))
        yield _Moment(gradients, gathered, activations, *_logits(config, schedule.tokens))

    for layer, following in zip(layers[::-1], [*layers[-2::-1], _Layer()], strict=True):
        prefetched = 0 if following.stays else following.arriving
        held = copies + sending + prefetched + (0 if layer.stays else layer.copy)
        yield _Moment(gradients, held, activations + layer.recomputed + layer.scratch)
        yield _Moment(gradients, held + layer.early_gradient, activations + layer.recomputed)
        activations -= layer.kept
        yield _Moment(gradients, held + layer.gradient, activations + layer.scratch)
        if pipelined:
            continue
        if layer.tied:  # nothing is reduced or freed until the embedding has added its gradient
            copies += layer.tied
            continue
        copies -= layer.copy if layer.stays else 0
        if fsdp:
            sending = layer.reduced
            reducing = max(layer.reducing, layer.reduced * (1 + item_bytes(config) / 4))
            yield _Moment(gradients, copies + prefetched + reducing, activations)
        # Added to an earlier gradient or not, what is reduced over replicas is held until the pass ends.
        gradients += layer.shard if not accumulating or (fsdp and config.parallelism.dp_replicate > 1) else 0
    for layer in layers if fsdp and pipelined else ():
        copies -= layer.copy * layer.stays + layer.reduced
        yield _Moment(gradients, copies + layer.reducing, 0)
        gradients += 0 if accumulating else layer.shard
    yield _Moment(total, sending, 0)


def _gathered_at_loss(config: RunConfig, layers: list[_Layer]) -> float:
    """Beyond the copies that stay. The fused loss peaks in the forward pass, the others after it."""
    *_, last_block, head = layers
    if config.train.loss != "fused":
        return last_block.arriving + head.copy * (not head.stays)
    cast = layers if uses_autocast(config) else [head]  # autocast keeps its copies until the forward pass ends
    return head.arriving + sum(layer.copy for layer in cast if not layer.stays)


def _layer(config: RunConfig, kind: Kind, tokens: int) -> _Layer:
    units, item = placement.units(config.model, config.parallelism)[kind], item_bytes(config)
    elements, footprint = sum(unit.elements for unit in units), _footprint(config, kind)
    gradient, early_gradient, tp = float(elements * item), 0, config.parallelism.tp
    if kind == "embedding":  # every TP rank makes the whole of it, and then copies its own part, and adds a tied one
        table = config.model.vocab_size * config.model.dim * (4 if uses_autocast(config) else item)
        gradient = table + (tp > 1) * (1 + config.model.tie_embeddings) * table / tp
    elif kind == "moe":  # the last matrix's comes first
        early_gradient = units[-1].weights[-1].size * (4 if uses_autocast(config) else item)
        if config.parallelism.ep > 1 and config.parallelism.pp == 1:  # the experts are reduced before attention's turn
            early_gradient = _reducing(units[-1]) - placement.gathered_bytes(config, units[-1])
    if uses_fsdp(config):
        copy = sum(placement.gathered_bytes(config, unit) for unit in units)
        stays = placement.stays_gathered(config, kind)
    else:
        stays = kind == "head" or config.train.activation_checkpoint == "none"
        copy = elements * item if uses_autocast(config) and kind != "embedding" else 0
    return _Layer(
        shard=sum(4 * unit.elements / unit.ranks for unit in units),
        copy=copy,
        stays=stays,
        arriving=sum(placement.gathered_bytes(config, unit) for unit in units if unit.ranks > 1),
        gradient=gradient,
        early_gradient=early_gradient,
        reduced=4 * elements,
        reducing=max(map(_reducing, units), default=0),
        tied=elements * item if kind == "head" and config.model.tie_embeddings else 0,
        kept=tokens * footprint.kept,
        recomputed=tokens * (footprint.whole - footprint.kept),
        scratch=tokens * footprint.scratch,
    )


def _reducing(unit: Unit) -> int:
    """With one rank, FSDP skips the reduce-scatter and makes a copy instead."""
    return 4 * (3 * unit.elements if unit.ranks == 1 else unit.elements + unit.elements // unit.ranks)


class Footprint(NamedTuple):
    kept: float
    """From the forward pass until the backward pass."""
    whole: float
    """What the backward pass reads, whether kept or recomputed."""
    scratch: float
    """The peak of the temporary gradients."""


def _footprint(config: RunConfig, kind: Kind) -> Footprint:
    hidden = config.model.dim * item_bytes(config)
    if kind == "embedding":
        return Footprint(0, 0, hidden)
    if kind == "head":
        kept = norm_bytes(config, config.model.dim / config.parallelism.tp) + hidden
        logits = config.model.vocab_size / config.parallelism.tp * item_bytes(config)  # their gradient
        return Footprint(kept, kept, hidden + logits * (config.train.loss != "fused"))
    return block_footprint(config, moe=kind == "moe")


def _logits(config: RunConfig, tokens: int) -> tuple[float, float]:
    """What the loss has allocated at its peak, and its slack."""
    dim, item, vocab = config.model.dim, item_bytes(config), -(-config.model.vocab_size // config.parallelism.tp)
    if config.train.loss == "plain":
        # The log-softmax and two gradients in float32, and a fourth tensor under loss parallelism.
        alive, logits = (4 if config.parallelism.tp > 1 else 3) * 4 * tokens * vocab, tokens * vocab * item
        # A pipeline holds on to the logits. Otherwise they are freed, but in BF16 their block is too small to reuse.
        return (alive + logits, 0) if config.parallelism.pp > 1 else (alive, logits * (item < 4))
    if config.train.loss == "compiled":  # the logits and their gradient
        return 2 * item * tokens * vocab, 0
    chunk, weight = min(tokens, chunk_rows(vocab, dim)) * vocab, vocab * dim
    upcast = 0 if config.train.compile else 4 * chunk  # `logsumexp` takes as much again for itself
    passing = max(upcast, weight * item) if item < 4 else 0
    return (chunk + tokens * dim) * item + 4 * weight + passing, upcast


def _pipeline_buffers(config: RunConfig, schedule: Schedule, stage: Stage) -> float:
    """Every microbatch has a buffer of its own for what it receives, in each direction."""
    if config.parallelism.pp == 1:
        return 0
    directions = 2 * schedule.chunks - stage.layers.count("embedding") - stage.layers.count("head")
    return directions * schedule.microbatches * schedule.tokens * residual_bytes(config)


def block_footprint(config: RunConfig, *, moe: bool) -> Footprint:
    dim, item = config.model.dim, item_bytes(config)
    residual = residual_bytes(config)
    if moe:
        feed_forward, scratch = _experts(config)
    else:
        hidden = config.model.ffn_dim / config.parallelism.tp
        feed_forward, scratch = _input(config, dim, 2) + _gated(config, hidden), 2 * hidden * item
    whole = 2 * norm_bytes(config, dim / config.parallelism.tp) + _attention(config) + feed_forward
    # Under TP the output's gradient is gathered whole, and recomputing makes the output twice to scatter it.
    mode, gathered = config.train.activation_checkpoint, dim * item * (config.parallelism.tp > 1)
    scratch = gathered + max(scratch, 2 * gathered * (mode == "full"))
    scratch = residual + max(scratch, _attention_scratch(config) - feed_forward) + cast_scratch(config, moe=moe)
    if mode == "none":
        return Footprint(whole, whole, scratch)
    kept = residual + (_selected(config, moe) if mode == "selective" else 0)
    return Footprint(kept, max(whole, kept), scratch)


def cast_scratch(config: RunConfig, *, moe: bool) -> float:
    """The compiler fuses a cast to FP8 into one kernel, which needs none."""
    if not casts_eagerly(config):
        return 0
    hidden = _shared_width(config) if moe else config.model.ffn_dim / config.parallelism.tp
    return EAGER_CAST_SCRATCH_BYTES * max(hidden, config.model.dim)


def residual_bytes(config: RunConfig) -> float:
    """Between blocks, TP shards the sequence. Autocast leaves the stream in float32."""
    return config.model.dim / config.parallelism.tp * (4 if uses_autocast(config) else item_bytes(config))


def norm_bytes(config: RunConfig, width: float) -> float:
    """A fused RMSNorm keeps its input. The CPU's is unfused, and keeps two float32 tensors."""
    if config.on_cpu and not config.train.compile:
        return 8 * width
    return width * (4 if uses_autocast(config) else item_bytes(config))


def routed_copies(config: RunConfig) -> float:
    """Of a token, on one rank, if routing is even. With EP, the TP ranks share the tokens out."""
    layout = config.parallelism
    return config.model.moe.top_k / (layout.tp if layout.ep > 1 else 1)


def _expert_width(config: RunConfig) -> float:
    return config.model.moe.top_k * config.model.moe.ffn_dim / config.parallelism.tp


def _shared_width(config: RunConfig) -> float:
    return config.model.moe.n_shared * config.model.moe.ffn_dim / config.parallelism.tp


def _compiles_fp8(config: RunConfig) -> bool:
    return bool(config.precision.scaling and config.train.compile)


def _input(config: RunConfig, width: float, readers: int = 1) -> float:
    """What linear layers keep of their input. Autocast makes each its own copy, unless compiled."""
    if _compiles_fp8(config):
        return width
    return width * item_bytes(config) * (readers if uses_autocast(config) and not config.train.compile else 1)


def _gated(config: RunConfig, hidden: float, *, convertible: bool = True) -> float:
    """Both projections, their product and the SiLU. The compiler recomputes the last, and for FP8 the product."""
    tensors = 2 if convertible and _compiles_fp8(config) else 3 if config.train.compile else 4
    return tensors * hidden * item_bytes(config)


def _attention(config: RunConfig) -> float:
    model, tp, item = config.model, config.parallelism.tp, item_bytes(config)
    heads = model.n_heads / tp
    if not model.has_latent_attention:
        rotated = (heads + model.kv_heads / tp) * model.head_size
        norms = norm_bytes(config, rotated) if model.architecture == "qwen3" else 0
        return _input(config, model.dim, 3) + norms + 2 * rotated * item + 4 * heads

    mla = model.mla
    key, latent = mla.nope_head_dim + mla.rope_head_dim, mla.q_rank + mla.kv_rank
    projections = _input(config, model.dim, 2) + norm_bytes(config, latent) + _input(config, latent)
    if _is_quadratic(config):
        return projections + heads * (4 * (2 * key + mla.v_head_dim + config.train.seq_len) + mla.v_head_dim * item)
    # The values are a view, which keeps the unrotated keys alive beside them.
    return projections + heads * (2 * key + mla.nope_head_dim + 2 * mla.v_head_dim) * item + 4 * heads


def _is_quadratic(config: RunConfig) -> bool:
    """The CPU's flash attention wants heads of one size. Otherwise the scores are written out, in float32."""
    mla = config.model.mla
    unequal = config.model.has_latent_attention and mla.nope_head_dim + mla.rope_head_dim != mla.v_head_dim
    return config.on_cpu and unequal


def _attention_scratch(config: RunConfig) -> float:
    model, layout = config.model, config.parallelism
    if _is_quadratic(config):
        return 2 * 4 * config.train.seq_len * model.n_heads / layout.tp
    # Under CP a rank sees the keys and values of the whole sequence.
    return sum(config.model.head_sizes) * (model.n_heads + model.kv_heads * layout.cp) / layout.tp * item_bytes(config)


def _experts(config: RunConfig) -> tuple[float, float]:
    """What `LeanMoE` keeps, and its scratch."""
    model, item = config.model, item_bytes(config)
    routed = routed_copies(config) * model.dim * item
    # The outputs are put back in token order in a tensor for all tokens, even those that other TP ranks route.
    outputs = model.moe.top_k * model.dim * item
    router = 4 * model.moe.n_experts + 3 * 8 * model.moe.top_k  # the scores, and three lists of indices
    inputs = model.dim * item * (3 if uses_autocast(config) and model.moe.n_shared else 1)
    hidden = _gated(config, _expert_width(config), convertible=False) + _gated(config, _shared_width(config))
    # Recomputing passes the outputs through two copies on their way back; the backward pass, through one.
    scratch = outputs + routed * (config.train.activation_checkpoint != "none")
    return inputs + router + routed + hidden + outputs, scratch


def _selected(config: RunConfig, moe: bool) -> float:
    """Selective activation checkpointing saves every second GEMM's output, attention's, and those of collectives."""
    model, layout = config.model, config.parallelism
    gemms: list[float] = [weight.rows for weight in attention_weights(model, layout.tp) if weight.role == "linear"]
    hidden = _shared_width(config) if moe else model.ffn_dim / layout.tp
    gemms += [hidden, hidden, model.dim] if hidden else []
    # The compiler sees that nothing reads the last GEMM's output again.
    kept = sum(gemms[: -1 if config.train.compile and hidden else None : 2])
    if not config.on_cpu:  # the CPU's attention is not on TorchTitan's list
        kept += model.n_heads / layout.tp * config.model.head_sizes[1]
    if layout.tp > 1:
        kept += 2 * model.dim / layout.tp
    if moe and layout.ep > 1 and model.has_latent_attention:  # only DeepSeek's list has the all_to_all
        kept += 2 * routed_copies(config) * model.dim
    return kept * item_bytes(config)
