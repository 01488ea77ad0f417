"""Which weights a Megatron rank holds, and how a step passes over them. Imports no torch."""

from typing import NamedTuple

from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.costs.optimizer import Sharing, Update
from primus.families.decoder import attention_weights, block_weights, expert_parameters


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
    tables: int
    """How many of the embedding and the output layer it has."""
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
        found.append(Stage(moe, is_first, is_last, tables, in_flight, weights, moe.count(True) * sparse.experts))
    return found


def sharing(config: RunConfig) -> Sharing:
    """The distributed optimizer is sharded over all of a stage's ranks, replicas included."""
    layout = config.parallelism
    return Sharing((layout.dp_shard if uses_fsdp(config) else layout.dp) * layout.tp)


def updated_parameters(config: RunConfig, stage: Stage) -> float:
    """Those whose master weights and optimizer state one rank has."""
    layout = config.parallelism
    if uses_fsdp(config):
        return (stage.weights + stage.experts) / layout.dp_shard
    return stage.weights / layout.dp + stage.experts / expert_dp(layout)


def update(config: RunConfig, stage: Stage) -> Update:
    layout, own = config.parallelism, updated_parameters(config, stage)
    outer = stage.tables * embedding_parameters(config) * layout.tp / sharing(config).ranks
    return Update(config, own, own - outer, sharing(config))
