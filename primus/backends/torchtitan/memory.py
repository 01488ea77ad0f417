"""Estimates TorchTitan's peak memory, by simulating the backward pass layer by layer. Imports no torch.

The buffers are those of FSDP's own collectives. The direct ones need less, but may lose the kernel benchmark.
"""

from collections.abc import Iterator
from typing import NamedTuple

from primus.backends.torchtitan import placement
from primus.backends.torchtitan.activations import (
    Footprint,
    block_footprint,
    cast_scratch,
    compiles_fp8,
    fused_kernels,
    mx_bytes,
    norm_bytes,
    residual_bytes,
)
from primus.backends.torchtitan.placement import Layer, Schedule, Stage, Unit, uses_fsdp
from primus.config.schema import RunConfig
from primus.costs import deepep
from primus.costs import lora as lora_costs
from primus.costs.terms import ITEM_BYTES, Tensors, item_bytes, loss_peaks
from primus.kernels.catalog import fp8_expert_kernels
from primus.kernels.collectives import keeps_fp8_shards


class _Layer(NamedTuple):
    """One layer's memory for one microbatch, in bytes."""

    shard: float = 0
    """This rank's float32 weights. Their gradients take as much."""
    fp8_shard: float = 0
    """This rank's weights in FP8, if they are kept from one gather to the next."""
    copy: float = 0
    """The gathered or cast weights that the layer computes with."""
    stays: bool = False
    """Whether the copy lives from the forward pass to the backward pass."""
    arriving: float = 0
    """The all-gather's output buffer."""
    gradient: float = 0
    """The unsharded gradient, as the backward pass computes it."""
    early_gradient: float = 0
    """The part of the gradient that exists while the layer's activations are still needed."""
    reduced: float = 0
    """The unsharded gradient in `precision.reduce_dtype`, as FSDP reduce-scatters it."""
    reducing: float = 0
    """The input and output buffers of the layer's largest reduce-scatter."""
    tied: float = 0
    """The gradient of an output layer whose weight is also the embedding's."""
    kept: float = 0
    recomputed: float = 0
    scratch: float = 0


class _Moment(NamedTuple):
    """The bytes that change during a pass, at one moment of it."""

    gradients: float
    gathered: float
    activations: float
    logits: float = 0
    slack: float = 0


def tensors(config: RunConfig) -> Tensors:
    schedule = placement.schedule(config)
    if config.lora.rank:
        blocks = [_footprint(config, layer) for layer in schedule.stages[0].layers[1:-1]]
        again = max(each.whole - each.kept + each.scratch for each in blocks)
        return lora_costs.tensors(config, sum(each.kept for each in blocks), again)
    different = {layer for stage in schedule.stages for layer in stage.layers}
    layers = {layer: _layer(config, layer, schedule.tokens) for layer in different}
    peaks = [_peak(config, schedule, stage, [layers[each] for each in stage.layers]) for stage in schedule.stages]
    return max(peaks, key=lambda peak: peak.reserved)


def _peak(config: RunConfig, schedule: Schedule, stage: Stage, layers: list[_Layer]) -> Tensors:
    """Returns the peak of one pipeline stage, with what a GPU's allocator reserves beyond the live tensors."""
    weights = sum(layer.shard for layer in layers)
    moments = [*_moments(config, schedule, stage, layers, is_last=True)]
    if config.train.grad_accum > 1 and config.parallelism.pp == 1 and _holds_over(config):
        moments += _moments(config, schedule, stage, layers, is_last=False)
    buckets = weights if config.parallelism.dp_replicate > 1 and not uses_fsdp(config) else 0  # DDP's buckets
    fp8_shards = sum(layer.fp8_shard for layer in layers)
    update, in_pipeline = placement.update(config, stage), _pipeline_buffers(config, schedule, stage)

    def at(moment: _Moment, stranded: float = 0) -> Tensors:
        of_passes = Tensors(
            weights=weights,
            gradients=moment.gradients,
            optimizer=update.state_bytes,
            gathered=moment.gathered + buckets + fp8_shards,
            activations=moment.activations + in_pipeline,
            logits=moment.logits,
            slack=moment.slack + stranded,
        )
        return update.peak(of_passes, weights + buckets)

    alive = at(max(moments, key=lambda each: sum(each) - each.slack))
    if config.on_cpu:
        return alive
    if uses_fsdp(config):
        moment = max(moments, key=lambda each: sum(each[1:]))._replace(gradients=weights)
    else:
        moment = max(moments, key=sum)
    # Two kinds of free memory cannot be reused. FSDP gathers on a stream with its own pool, and what a block frees
    # is too fragmented for the logits.
    stranded = 2 * max(layer.arriving for layer in layers) + max(layer.recomputed for layer in layers)
    if moment.logits:
        stranded += schedule.tokens * cast_scratch(config, moe="moe" in stage.kinds)
    return alive.within(at(moment, stranded + deepep.queue_bytes(config)))


def _holds_over(config: RunConfig) -> bool:
    """Returns whether FSDP holds gathered weights or unreduced gradients from one pass of a step to the next."""
    return uses_fsdp(config) and (config.train.keep_gathered or placement.deferred_reduction(config) == "all")


def _moments(
    config: RunConfig, schedule: Schedule, stage: Stage, layers: list[_Layer], *, is_last: bool
) -> Iterator[_Moment]:
    """Yields each moment at which the memory may peak, in a step's last pass or else in the pass before it.

    The loss comes first. Then each layer has four moments: early, midway and late in its backward pass, and as its
    gradient is reduced.
    """
    fsdp, pipelined, deferred = uses_fsdp(config), config.parallelism.pp > 1, placement.deferred_reduction(config)
    total, follows_a_pass = sum(layer.shard for layer in layers), config.train.grad_accum > 2 - is_last
    adds_whole = fsdp and deferred == "all"
    accumulating = (follows_a_pass and not adds_whole) or (pipelined and not fsdp)
    gradients = total if accumulating else 0.0
    copies = sum(layer.copy for layer in layers if layer.stays)
    if (fsdp and pipelined) or (adds_whole and follows_a_pass):  # FSDP adds up unsharded gradients first
        copies += sum(layer.reduced for layer in layers)
    activations = stage.in_flight * sum(layer.kept for layer in layers)
    is_gathered = fsdp and config.train.keep_gathered and follows_a_pass and not pipelined
    sending = 0.0

    if stage.layers[-1].kind == "head":
        for logits, slack, in_backward in loss_peaks(config, schedule.tokens):
            more = 0 if pipelined or is_gathered else _gathered_at_loss(config, layers, in_backward=in_backward)
            yield _Moment(gradients, copies + more, activations, logits, slack)

    uncast = item_bytes(config) / ITEM_BYTES[config.precision.reduce_dtype]
    is_held = fsdp and config.parallelism.dp_replicate > 1 and deferred == "none"
    for layer, following, may_peak in _backward(layers):
        prefetched = 0 if following.stays else following.arriving
        if may_peak:
            held = copies + sending + prefetched + (0 if layer.stays else layer.copy)
            yield _Moment(gradients, held, activations + layer.recomputed + layer.scratch)
            yield _Moment(gradients, held + layer.early_gradient, activations + layer.recomputed)
            yield _Moment(gradients, held + layer.gradient, activations - layer.kept + layer.scratch)
        activations -= layer.kept
        if pipelined:
            continue
        if layer.tied:  # nothing is reduced or freed until the embedding has added its gradient
            copies += layer.tied
            continue
        copies -= layer.copy if layer.stays and (is_last or not config.train.keep_gathered) else 0
        if adds_whole and not is_last:
            copies += 0 if follows_a_pass else layer.reduced
            continue
        if fsdp:
            sending = layer.reduced
            copies -= layer.reduced if adds_whole else 0
        if fsdp and may_peak:
            reducing = max(layer.reducing, layer.reduced * (2 if adds_whole else 1 + uncast))
            yield _Moment(gradients, copies + prefetched + reducing, activations)
        # A gradient that is all-reduced over replicas is held until the pass ends, even if it adds to an earlier one.
        gradients += layer.shard if not accumulating or is_held else 0
    for layer in layers if fsdp and pipelined else ():
        copies -= layer.copy * layer.stays + layer.reduced
        yield _Moment(gradients, copies + layer.reducing, 0)
        gradients += 0 if accumulating else layer.shard
    yield _Moment(total, sending, 0)


def _backward(layers: list[_Layer]) -> Iterator[tuple[_Layer, _Layer, bool]]:
    """Yields each layer in the order of the backward pass, with the next layer and whether the peak can be there.

    Memory changes steadily along a run of equal layers, so the peak can only be near either end of the run.
    """
    order = [None, None, *layers[::-1], _Layer(), None]
    for first, before, layer, following, last in zip(*(order[start:] for start in range(5)), strict=False):
        assert layer and following
        yield layer, following, not (first is before is layer is following is last)


def _gathered_at_loss(config: RunConfig, layers: list[_Layer], *, in_backward: bool) -> float:
    """Returns the weights that are gathered at the loss, beyond the copies that stay gathered anyway."""
    *_, last_block, head = layers
    if in_backward:
        return last_block.arriving + head.copy * (not head.stays)
    return head.arriving + head.copy * (not head.stays)


def _layer(config: RunConfig, layer: Layer, tokens: int) -> _Layer:
    kind = layer.kind
    units, item = placement.units(config.model, config.parallelism)[kind], item_bytes(config)
    elements, footprint = sum(unit.elements for unit in units), _footprint(config, layer)
    gradient, early_gradient, tp = float(elements * item), 0, config.parallelism.tp
    summed, keeps_fp8 = ITEM_BYTES[config.precision.reduce_dtype], keeps_fp8_shards(config)
    if kind == "embedding":
        # Every TP rank computes the whole table's gradient, copies out its own part, and adds a tied output layer's.
        table = config.model.vocab_size * config.model.dim * item
        gradient = table + (tp > 1) * (1 + config.model.tie_embeddings) * table / tp
    elif kind == "moe":  # the gradient of the experts' last matrix comes first
        early_gradient = units[-1].weights[-1].size * item
        if config.parallelism.ep > 1 and config.parallelism.pp == 1:  # the experts are reduced before attention's turn
            early_gradient = summed * _reducing(units[-1]) - placement.gathered_bytes(config, units[-1])
    return _Layer(
        shard=sum(4 * unit.elements / unit.ranks for unit in units),
        fp8_shard=sum(placement.in_fp8(config, unit) / unit.ranks for unit in units) * keeps_fp8,
        copy=sum(placement.gathered_bytes(config, unit) for unit in units) if uses_fsdp(config) else 0,
        stays=placement.stays_gathered(config, kind),
        arriving=sum(placement.gathered_bytes(config, unit) for unit in units if unit.ranks > 1),
        gradient=gradient,
        early_gradient=early_gradient,
        reduced=summed * elements,
        reducing=summed * max(map(_reducing, units), default=0),
        tied=elements * item if kind == "head" and config.model.tie_embeddings else 0,
        kept=tokens * footprint.kept + _kept_fp8_weights(config, layer),
        recomputed=tokens * (footprint.whole - footprint.kept),
        scratch=tokens * footprint.scratch,
    )


def _kept_fp8_weights(config: RunConfig, layer: Layer) -> float:
    """Returns the FP8 copies of weights that a layer keeps for its backward pass.

    Only a layer that does not recompute its GEMMs keeps any.
    """
    precision, units = config.precision, placement.units(config.model, config.parallelism)[layer.kind]
    if precision.scaling == "mx":  # Primus-Turbo's layers keep every weight
        return sum(unit.linear_elements for unit in units) * (layer.policy == "none") * mx_bytes(config)
    # Of torchao's layers, the compiler chooses to keep the MLP's.
    if layer == ("dense", "none") and compiles_fp8(config) and not fused_kernels(config):
        return sum(weight.size for weight in units[0].weights[-3:])
    if layer.kind == "moe" and layer.policy in ("none", "gemms") and "turbo_fp8" in fp8_expert_kernels(config):
        return sum(weight.size for weight in units[-1].weights[-3:])
    return 0


def _reducing(unit: Unit) -> int:
    """Returns the elements of a unit's reduce-scatter buffers. Over one rank, FSDP copies in place of a collective."""
    return 3 * unit.elements if unit.ranks == 1 else unit.elements + unit.elements // unit.ranks


def _footprint(config: RunConfig, layer: Layer) -> Footprint:
    kind, hidden = layer.kind, config.model.dim * item_bytes(config)
    if kind == "embedding":
        return Footprint(0, 0, hidden)
    if kind == "head":
        kept = norm_bytes(config, config.model.dim / config.parallelism.tp) + hidden
        logits = config.model.vocab_size / config.parallelism.tp * item_bytes(config)  # the logits' gradient
        return Footprint(kept, kept, hidden + logits * (config.train.loss != "fused"))
    return block_footprint(config, layer.policy, moe=kind == "moe")


def _pipeline_buffers(config: RunConfig, schedule: Schedule, stage: Stage) -> float:
    """Returns the buffers that a stage receives into. Every microbatch has one for each direction."""
    if config.parallelism.pp == 1:
        return 0
    directions = 2 * schedule.chunks - stage.kinds.count("embedding") - stage.kinds.count("head")
    return directions * schedule.microbatches * schedule.tokens * residual_bytes(config)
