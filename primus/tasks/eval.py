"""`task=eval`: the loss of the weights of `checkpoint.init_from` on all of the data."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from primus.config.schema import Config, RunConfig
from primus.errors import Refusal, RunFailure
from primus.plugins import family_of, objective_of, source_of
from primus.tasks import Task
from primus.training.engine import Engine
from primus.weights.source import INIT_FROM
from primus.worker.rank import Rank

_BATCHES_AT_ONCE = 4


class Evaluation(Task):
    name, only_infers = "eval", True

    def check(self, config: Config) -> None:
        if not family_of(config).reads_tokens:
            raise Refusal(f"task=eval is for language models. {config.model.name} has eval.every, during training.")
        objective_of(config).check_scoring(config)
        if config.data.eval_path or config.data.holdout or config.data.weights or config.eval.every:
            raise Refusal(
                "task=eval scores all of data.path once. Leave out data.eval_path, data.holdout, data.weights "
                "and eval.every."
            )

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        if not config.checkpoint.init_from:
            raise Refusal(f"task=eval needs weights. Give {INIT_FROM}: a model's name or folder, a run or an adapter.")
        return super().resolve_inputs(config, given)

    def run(self, rank: Rank) -> None:
        from primus.worker.checkpoint.starting_weights import start_from_weights
        from primus.worker.loop import start_engine
        from primus.worker.objective_hooks import prepare_objective

        engine, _ = start_engine(rank)
        prepare_objective(rank, engine)
        start_from_weights(rank, engine)
        rank.recorder.begin(0, engine)
        loss, count = _mean_loss(rank, engine, _batches(rank, engine))
        if not math.isfinite(loss):
            raise RunFailure(f"the loss is {loss}. Check the weights of {rank.config.checkpoint.init_from}.")
        perplexity = objective_of(rank.config).perplexity(loss)
        peak_gib = rank.world.highest(rank.world.peak_memory_gib())[0]
        rank.update_result(eval_loss=loss, eval_perplexity=perplexity, eval_tokens=count, peak_memory_gib=peak_gib)


def _batches(rank: Rank, engine: Engine) -> Sequence[Callable[[], Any]]:
    """Returns a function that makes each of this rank's batches, so that only a few are in memory at once."""
    config, source = rank.config, source_of(rank.config)
    if (batches := source.every_batch(config, engine.data_rank)) is not None:
        return batches
    rank.say(f"data={config.data.name} has no end, so eval.samples={config.eval.samples} held-out samples are scored.")
    return [lambda batch=batch: batch for batch in source.loader(config, engine.data_rank).held_out()]


def _mean_loss(rank: Rank, engine: Engine, batches: Sequence[Callable[[], Any]]) -> tuple[float, int]:
    """Returns the mean loss over all ranks' batches, and the number of tokens that it is the mean of."""
    config, ranks, total, count = rank.config, rank.group(), 0.0, 0
    for done in range(0, len(batches), _BATCHES_AT_ONCE):
        ranks.progress("scoring", done, len(batches))
        some = [make() for make in batches[done : done + _BATCHES_AT_ONCE]]
        family_of(config).check_batches(config, some)
        by_data_rank = dict(ranks.gather((engine.data_rank, sum(map(objective_of(config).count, some)))))
        total += engine.evaluate(some) * sum(by_data_rank.values())
        count += sum(by_data_rank.values())
    ranks.progress("scoring", len(batches), len(batches))
    return total / count, count
