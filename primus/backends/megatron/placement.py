"""Which weights a Megatron rank holds, and how a step passes over them. Imports no torch."""

from typing import NamedTuple

from primus.config.schema import Config, RunConfig
from primus.config.schema.machine import Parallelism
from primus.config.schema.model import Model
from primus.costs.optimizer import Sharing, Update
from primus.families.block_weights import attention_weights, block_weights, expert_parameters


class Block(NamedTuple):
    """The numbers of one rank's parameters in a transformer block."""

    attention: int
    feed_forward: int
    """The parameters of a dense network, or of the shared experts."""
    replicated: int
    """The parameters that every tensor-parallel rank has whole: norms, the router, and latent down projections."""
    experts: int = 0

    @property
    def total(self) -> int:
        return sum(self)


class Stage(NamedTuple):
    """The layers of one pipeline rank. Without a pipeline it is the whole model."""

    moe: tuple[bool, ...]
    """A flag for each block, which says whether it has experts."""
    is_first: bool
    is_last: bool
    tables: int
    """The number of vocabulary-sized weights on the stage: the embedding and the output layer."""
    in_flight: int
    """The number of microbatches whose activations the rank holds at once."""
    weights: int
    """The number of a rank's parameters, without those of the routed experts."""
    experts: int


def uses_fsdp(config: RunConfig) -> bool:
    """Returns whether the run uses Megatron's FSDP2, which works with neither pipelines nor expert parallelism.

    Any other run uses the distributed optimizer, which shards only the optimizer's state.
    """
    layout = config.parallelism
    return layout.dp_shard > 1 and layout.pp == layout.ep == 1 and config.backend.overrides.get("use_torch_fsdp2", True)


def expert_tp(layout: Parallelism) -> int:
    """Returns the number of ranks that each expert is split over.

    Under expert parallelism an expert stays whole. Otherwise it is split as a dense layer is.
    """
    return layout.tp if layout.ep == 1 else 1


def expert_dp(layout: Parallelism) -> int:
    """Returns the number of ranks that have the same experts."""
    return layout.dp * layout.tp // (layout.ep * expert_tp(layout))


def micro_batch_size(config: Config) -> int:
    if config.parallelism.pp == 1:
        return config.train.local_batch_size
    return config.backend.overrides.get("micro_batch_size", 1)


def microbatches(config: RunConfig) -> int:
    """Returns the number of microbatches that a rank runs in one step."""
    return config.train.grad_accum * config.train.local_batch_size // micro_batch_size(config)


def microbatch_tokens(config: RunConfig) -> int:
    return micro_batch_size(config) * config.train.seq_len


def recomputed_blocks(config: RunConfig, stage: Stage) -> int:
    """Returns how many blocks are recomputed whole, counting from the stage's first block."""
    if config.train.activation_checkpoint != "full":
        return 0
    return min(len(stage.moe), config.backend.overrides.get("recompute_num_layers", len(stage.moe)))


def embedding_parameters(config: RunConfig) -> int:
    """Returns the number of one rank's parameters in the embedding. The output layer has as many."""
    return config.model.vocab_size // config.parallelism.tp * config.model.dim


def block(config: RunConfig, *, moe: bool) -> Block:
    model, layout, weights = config.model, config.parallelism, block_weights(config.model, moe=moe)
    attention = sum(weight.size for weight in attention_weights(model) if weight.is_split)
    feed_forward = sum(weight.size for weight in weights if weight.is_split) - attention
    replicated = sum(weight.size for weight in weights if not weight.is_split)
    routed = model.moe.n_experts // layout.ep * expert_parameters(model) // expert_tp(layout) if moe else 0
    return Block(attention // layout.tp, feed_forward // layout.tp, replicated, routed)


def stage_layers(model: Model, pp: int) -> list[range]:
    """Returns the indices of each pipeline stage's layers.

    Layers that are left over go to the middle stages first, since the first and last stages also have the embedding and
    the loss.
    """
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
    """Returns the ranks that divide Muon's work.

    The distributed optimizer is sharded over all of a stage's ranks, replicas included.
    """
    layout = config.parallelism
    return Sharing((layout.dp_shard if uses_fsdp(config) else layout.dp) * layout.tp)


def updated_parameters(config: RunConfig, stage: Stage) -> float:
    """Returns the number of parameters whose master weights and optimizer state one rank has."""
    layout = config.parallelism
    if uses_fsdp(config):
        return (stage.weights + stage.experts) / layout.dp_shard
    return stage.weights / layout.dp + stage.experts / expert_dp(layout)


def update(config: RunConfig, stage: Stage) -> Update:
    """Returns the cost model of the optimizer's step on one rank of the stage."""
    layout, updated = config.parallelism, updated_parameters(config, stage)
    outer = stage.tables * embedding_parameters(config) * layout.tp / sharing(config).ranks
    return Update(config, updated, updated - outer, sharing(config))
