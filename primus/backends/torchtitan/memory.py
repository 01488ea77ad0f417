"""TorchTitan's memory: walks the backward pass layer by layer, and keeps the fullest moment. Imports no torch."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from primus.backends.protocol import Tensors
from primus.backends.torchtitan import placement
from primus.backends.torchtitan.activations import Footprint, block_footprint, norm_bytes, residual_bytes
from primus.backends.torchtitan.placement import Kind, Schedule, Stage, item_bytes, uses_autocast, uses_fsdp
from primus.config.schema import RunConfig

_MIN_CHUNK_LOGITS = 1 << 22  # as in `kernels.fused_loss`, which imports torch


class _Layer(NamedTuple):
    """In bytes, for one microbatch."""

    shard: float = 0
    """This rank's float32 weights. Their gradients take as much, and Adam twice that."""
    copy: float = 0
    """The weights as the layer computes with them, where that is a copy."""
    stays: bool = False
    """Whether the copy lives from the forward pass to the backward pass."""
    gradient: float = 0
    """Whole, as the backward pass makes it."""
    reduced: float = 0
    """Whole and in float32, as FSDP sends it."""
    kept: float = 0
    recomputed: float = 0
    scratch: float = 0
    logits: float = 0


class _Moment(NamedTuple):
    gradients: float
    gathered: float
    activations: float
    logits: float = 0


def tensors(config: RunConfig) -> Tensors:
    schedule = placement.schedule(config)
    kinds = placement.units(config.model, config.parallelism)
    layers = {kind: _layer(config, kind, schedule.tokens) for kind in kinds}
    peaks = [_peak(config, schedule, stage, [layers[kind] for kind in stage.layers]) for stage in schedule.stages]
    return max(peaks, key=lambda peak: peak.alive + peak.cached)


def _peak(config: RunConfig, schedule: Schedule, stage: Stage, layers: list[_Layer]) -> Tensors:
    weights = sum(layer.shard for layer in layers)
    moment = max(_moments(config, stage, layers), key=sum)
    buckets = weights if config.parallelism.dp_replicate > 1 and not uses_fsdp(config) else 0  # DDP's
    peak = Tensors(
        weights=weights,
        gradients=moment.gradients,
        optimizer=2 * weights,
        gathered=moment.gathered + buckets,
        activations=moment.activations + _pipeline_buffers(config, schedule, stage),
        logits=moment.logits,
    )
    return peak if config.on_cpu else dataclasses.replace(peak, cached=_cached(config, schedule, layers, peak))


def _moments(config: RunConfig, stage: Stage, layers: list[_Layer]) -> Iterator[_Moment]:
    """For each layer: as its backward pass begins, as it ends, and as its gradient is reduced."""
    fsdp, pipelined = uses_fsdp(config), config.parallelism.pp > 1
    total = sum(layer.shard for layer in layers)
    # A pipeline reduces once, after its last microbatch, and adds up whole gradients until then.
    deferred = sum(layer.reduced for layer in layers) if fsdp and pipelined else 0
    accumulating = config.train.grad_accum > 1 or (pipelined and not fsdp)
    gradients = total if accumulating else 0.0
    copies = sum(layer.copy for layer in layers if layer.stays)
    activations = stage.in_flight * sum(layer.kept for layer in layers)
    sending = 0.0

    for layer, following in zip(layers[::-1], [*layers[-2::-1], _Layer()], strict=True):
        prefetched = following.copy if fsdp and not following.stays else 0
        others = copies + deferred + prefetched - (layer.copy if layer.stays and not pipelined else 0)
        held = others + sending + (0 if layer.stays and pipelined else layer.copy)
        yield _Moment(gradients, held, activations + layer.recomputed + layer.scratch, layer.logits)
        activations -= layer.kept
        yield _Moment(gradients, held + layer.gradient, activations + layer.scratch)
        if pipelined:
            continue
        if fsdp:
            yield _Moment(gradients, others + layer.gradient + layer.reduced, activations)
        gradients += 0 if accumulating else layer.shard
        copies -= layer.copy if layer.stays else 0
        sending = layer.reduced if fsdp else 0
    yield _Moment(total, sending, 0)


def _layer(config: RunConfig, kind: Kind, tokens: int) -> _Layer:
    units, item = placement.units(config.model, config.parallelism)[kind], item_bytes(config)
    elements = sum(unit.elements for unit in units)
    footprint, logits = _footprint(config, kind), 0.0
    gradient = elements * item
    if kind == "head":
        logits = _logit_bytes(config, tokens)
    elif kind == "embedding":  # whole on every TP rank, and made even where the output layer owns the weight
        gradient = config.model.vocab_size * config.model.dim * (4 if uses_autocast(config) else item)
    if uses_fsdp(config):
        copy, stays = (
            sum(placement.gathered_bytes(config, unit) for unit in units),
            placement.stays_gathered(config, kind),
        )
    else:
        copy, stays = elements * item if uses_autocast(config) and kind != "embedding" else 0, True
    return _Layer(
        shard=sum(4 * unit.elements / unit.ranks for unit in units),
        copy=copy,
        stays=stays,
        gradient=gradient,
        reduced=4 * elements,
        kept=tokens * footprint.kept,
        recomputed=tokens * (footprint.whole - footprint.kept),
        scratch=tokens * footprint.scratch,
        logits=logits,
    )


def _footprint(config: RunConfig, kind: Kind) -> Footprint:
    if kind == "embedding":
        return Footprint(0, 0, config.model.dim * item_bytes(config))
    if kind == "head":
        kept = norm_bytes(config, config.model.dim / config.parallelism.tp) + config.model.dim * item_bytes(config)
        return Footprint(kept, kept, config.model.dim * item_bytes(config))
    return block_footprint(config, moe=kind == "moe")


def _logit_bytes(config: RunConfig, tokens: int) -> float:
    dim, item, vocab = config.model.dim, item_bytes(config), -(-config.model.vocab_size // config.parallelism.tp)
    if config.train.loss == "plain":  # the log-softmax, its gradient and the logits' gradient, in float32
        return 3 * 4 * tokens * vocab
    if config.train.loss == "compiled":  # the logits and their gradient
        return 2 * item * tokens * vocab
    chunk = min(tokens, max(dim, _MIN_CHUNK_LOGITS // vocab)) * vocab
    weight = vocab * dim
    upcast = 0 if config.train.compile else chunk * (4 if item == 4 else 8)
    return chunk * item + 4 * weight + max(upcast, weight * item if item < 4 else 0)


def _pipeline_buffers(config: RunConfig, schedule: Schedule, stage: Stage) -> float:
    """Every microbatch has a buffer of its own for what it receives, in each direction."""
    if config.parallelism.pp == 1:
        return 0
    directions = 2 * schedule.chunks - stage.layers.count("embedding") - stage.layers.count("head")
    return directions * schedule.microbatches * schedule.tokens * residual_bytes(config)


def _cached(config: RunConfig, schedule: Schedule, layers: list[_Layer], peak: Tensors) -> float:
    """The allocator has a pool for each stream, and never joins small free blocks into a large one."""
    cached = 0.0
    if uses_fsdp(config):  # gradients are made on the stream that reduces, and gathers land on another
        cached += peak.weights - peak.gradients + 2 * max(layer.copy for layer in layers)
    if peak.logits and config.train.loss != "fused":  # what the forward pass freed is too small for the logits
        vocab = config.model.vocab_size / config.parallelism.tp
        cached += max(layer.recomputed for layer in layers) / 2 + schedule.tokens * vocab * item_bytes(config)
    return cached
