"""Which weights a rank holds, and how a step passes over them. Imports no torch."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from primus.config.schema import RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.costs.optimizer import Update
from primus.costs.terms import item_bytes
from primus.families.block_weights import Weight, block_weights
from primus.kernels.collectives import gathers_in_fp8
from primus.training.checkpointing_policies import layer_policies

Kind = Literal["embedding", "dense", "moe", "head"]
NATIVE_MODES = ("none", "selective", "full")


@dataclass(frozen=True)
class Unit:
    """The weights that FSDP gathers and reduces in one collective."""

    name: str
    weights: tuple[Weight, ...]
    ranks: int
    """The number of ranks that the weights are sharded over."""
    stride: int
    """The distance between those ranks."""

    @functools.cached_property
    def elements(self) -> int:
        """Returns the number of elements, including the padding that gives every rank the same number of rows."""
        return sum(map(self._padded, self.weights))

    @functools.cached_property
    def linear_elements(self) -> int:
        return sum(self._padded(weight) for weight in self.weights if weight.role == "linear")

    def _padded(self, weight: Weight) -> int:
        return -(-weight.rows // self.ranks) * self.ranks * weight.columns


class Layer(NamedTuple):
    """A block, the embedding, or the head, which is the last norm and the output layer."""

    kind: Kind
    policy: str = "none"
    """The layer's activation checkpointing policy."""


class Stage(NamedTuple):
    """The layers of one pipeline rank. Without a pipeline it is the whole model."""

    layers: tuple[Layer, ...]
    in_flight: float
    """The number of microbatches whose activations the rank holds at once."""

    @property
    def kinds(self) -> list[Kind]:
        return [layer.kind for layer in self.layers]


@dataclass(frozen=True)
class Schedule:
    """The way in which a local batch passes through the model."""

    microbatches: int
    tokens: int
    """The tokens of one microbatch on one context-parallel rank."""
    chunks: int
    """The number of virtual stages on each pipeline rank."""
    stages: tuple[Stage, ...]


def uses_fsdp(config: RunConfig) -> bool:
    """Returns whether FSDP wraps the model. It does so even over one rank, to cast float32 weights to BF16."""
    layout, casts_weights = config.parallelism, item_bytes(config) < 4 and not config.has_frozen_weights
    return layout.dp_shard * layout.cp > 1 or casts_weights


def uses_policies(config: RunConfig) -> bool:
    """Returns whether Primus checkpoints the blocks. TorchTitan does, if one of its own modes applies to all layers."""
    train, is_overridden = config.train, "activation_checkpoint.mode" in config.backend.overrides
    return not is_overridden and (train.lighter_layers > 0 or train.activation_checkpoint not in NATIVE_MODES)


def reshard_policy(config: RunConfig) -> str:
    return "never" if config.train.keep_gathered else "default"


def stays_gathered(config: RunConfig, kind: Kind) -> bool:
    """Returns whether FSDP keeps a layer unsharded from its forward pass to its backward pass."""
    policy = config.backend.overrides.get("parallelism.fsdp_reshard_after_forward", reshard_policy(config))
    if kind == "head":
        return policy != "always" or config.model.tie_embeddings
    return policy == "never" or (policy == "default" and config.parallelism.pp > 1)


def deferred_reduction(config: RunConfig) -> str:
    """Returns the `train.defer_reduction` that takes effect.

    A pipeline's schedule reduces at the end of each batch whatever the key says, and a step of one pass has nothing to
    defer.
    """
    return config.train.defer_reduction if config.parallelism.pp == 1 and config.train.grad_accum > 1 else "none"


def in_fp8(config: RunConfig, unit: Unit) -> int:
    """Returns the elements of a unit that are gathered in FP8."""
    return unit.linear_elements if gathers_in_fp8(config) else 0


def gathered_bytes(config: RunConfig, unit: Unit) -> int:
    """Returns the size of a unit's gathered weights."""
    return (fp8 := in_fp8(config, unit)) + (unit.elements - fp8) * item_bytes(config)


@functools.lru_cache(maxsize=64)
def units(model: Model, layout: Parallelism) -> dict[Kind, tuple[Unit, ...]]:
    """Returns the FSDP units of each kind of layer, with the weights that one tensor-parallel rank has."""
    ranks, tp, dim = layout.dp_shard * layout.cp, layout.tp, model.dim
    table = Weight(-(-model.vocab_size // tp), dim)
    found: dict[Kind, tuple[Unit, ...]] = {
        "embedding": () if model.tie_embeddings else (Unit("embedding", (table,), ranks, tp),),
        "dense": (Unit("block", block_weights(model, tp, moe=False), ranks, tp),),
        "head": (Unit("output layer", (Weight(dim), table), ranks, tp),),
    }
    if not model.n_moe_layers:
        return found

    moe, block = model.moe, block_weights(model, tp, moe=True)
    if layout.ep == 1:
        experts = (Weight(moe.n_experts, dim * moe.ffn_dim // tp, "experts"),) * 3
        return found | {"moe": (Unit("MoE block", block + experts, ranks, tp),)}
    local, shards = moe.n_experts // layout.ep, ranks * tp // layout.ep
    # With fewer experts than ranks to shard them over, TorchTitan shards each expert's rows.
    rows = local if shards <= local else local * moe.ffn_dim
    experts = (Weight(rows, local * moe.ffn_dim * dim // rows, "experts"),) * 3
    return found | {"moe": (Unit("MoE block", block, ranks, tp), Unit("expert", experts, shards, layout.ep))}


def update(config: RunConfig, stage: Stage) -> Update:
    """Returns the cost model of the optimizer's step on one rank of the stage."""
    kinds, by_kind = stage.kinds, units(config.model, config.parallelism)
    elements = {kind: kinds.count(kind) * sum(unit.elements / unit.ranks for unit in by_kind[kind]) for kind in by_kind}
    return Update(config, sum(elements.values()), elements["dense"] + elements.get("moe", 0))


def microbatch_size(config: RunConfig) -> int:
    size = config.backend.overrides.get("parallelism.pipeline_parallel_microbatch_size", 1)
    return size if config.parallelism.pp > 1 else config.train.local_batch_size


def schedule(config: RunConfig) -> Schedule:
    layout, train, native, size = config.parallelism, config.train, config.backend.overrides, microbatch_size(config)
    name = native.get("parallelism.pipeline_parallel_schedule", "1F1B").lower()
    chunks = 1 if layout.pp == 1 or name in ("1f1b", "gpipe") else 2
    microbatches = train.local_batch_size // size

    def in_flight(rank: int) -> float:
        later = layout.pp - 1 - rank
        if name in ("gpipe", "loopedbfs"):
            return microbatches
        return min(microbatches, later + 1 if chunks == 1 else (layout.pp + 2 * later + 1) / 2)

    rank_layers = _split(config.model, layer_policies(config), layout.pp, chunks)
    stages = tuple(Stage(layers, in_flight(rank)) for layers, rank in rank_layers.items())
    return Schedule(microbatches, size * train.seq_len // layout.cp, chunks, stages)


@functools.lru_cache(maxsize=64)
def _split(model: Model, policies: tuple[str, ...], ranks: int, chunks: int) -> dict[tuple[Layer, ...], int]:
    """Splits the layers over the pipeline, and returns each distinct set of layers with the first rank that has it.

    The embedding and the head count as one layer each.
    """
    dense = model.n_layers - model.n_moe_layers
    blocks = (Layer("dense" if index < dense else "moe", policy) for index, policy in enumerate(policies))
    layers = [Layer("embedding"), *blocks, Layer("head")]
    each, extra = divmod(len(layers), ranks * chunks)
    starts = [chunk * each + min(chunk, extra) for chunk in range(ranks * chunks + 1)]
    rank_layers: dict[tuple[Layer, ...], int] = {}
    for rank in range(ranks):
        spans = (layers[starts[chunk] : starts[chunk + 1]] for chunk in range(rank, ranks * chunks, ranks))
        rank_layers.setdefault(tuple(layer for span in spans for layer in span), rank)
    return rank_layers
