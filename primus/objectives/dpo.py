"""Direct preference optimisation: the mean over pairs of `-log sigmoid` of the chosen answer's reward less the other's.

An answer's reward is `dpo.beta` times how much its log-probability has risen since the start of training. The starting
weights score every pair once, before the first step, so that no second model is held.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from primus.config.schema import Config, RunConfig
from primus.data.batches import ANSWERS, PAIRS, REFERENCE, Batch
from primus.data.preference import Preference
from primus.errors import Refusal
from primus.objectives import LanguageModel, Objective
from primus.objectives.context import PrepareContext
from primus.plugins import source_of

if TYPE_CHECKING:
    from torch import Tensor


class Dpo(Objective):
    name = "dpo"
    has_reference = True
    chosen_by = "data=preference"

    def check(self, config: Config) -> None:
        super().check(config)
        if not isinstance(source_of(config), Preference):
            raise Refusal("objective=dpo needs chosen and rejected answers. Use data=preference.")
        if config.parallelism.tp > 1:
            raise Refusal("DPO needs the whole output layer on each rank. Use parallelism.tp=1.")
        if config.train.loss != "fused":
            raise Refusal(f"DPO scores answers in chunks, and has no train.loss={config.train.loss}. Leave it out.")

    def check_scoring(self, config: Config) -> None:
        raise Refusal("task=eval scores text or chats. For the chosen answers, use data=chat data.field=chosen.")

    def prepare(self, context: PrepareContext) -> None:
        """Scores every pair with the starting weights, and stores the scores in the run's folder for the loader.

        A run with a checkpoint keeps its scores. Any other run scores again, since it may start from other weights.
        """
        config, ranks, source = context.config, context.ranks, source_of(context.config)
        assert isinstance(source, Preference), "check has refused any other data"
        if all(ranks.gather(context.has_checkpoint and source.read_reference(source.examples(config)) is not None)):
            return
        context.load_starting_weights()
        batches, scored_here = source.every_batch(config, context.data_rank), dict[int, list[float]]()
        for done, make_batch in enumerate(batches):
            ranks.progress("scoring the reference", done, len(batches))
            batch = make_batch()
            scored_here |= zip(batch.extras[PAIRS].tolist(), context.infer(scores, batch).tolist(), strict=True)
        ranks.progress("scoring the reference", len(batches), len(batches))
        scored = {pair: both for of_rank in ranks.gather(scored_here) for pair, both in of_rank.items()}
        if ranks.rank == 0:
            source.write_reference(config, scored)

    def count(self, batch: Batch) -> int:
        return len(batch.extras[PAIRS])

    def losses(self, config: RunConfig, model: LanguageModel, batch: Batch) -> dict[str, Tensor]:
        from torch.nn.functional import softplus

        rewards = config.dpo.beta * (scores(model, batch) - model.tensor(batch.extras[REFERENCE]))
        chosen, rejected = rewards.unbind(1)
        return {
            "loss": softplus(rejected - chosen).sum(),
            "reward_margin": (chosen - rejected).sum(),
            "reward_accuracy": (chosen > rejected).float().sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


def scores(model: LanguageModel, batch: Batch) -> Tensor:
    """Returns the log-probability of each pair's chosen and rejected answer, as `[pairs, 2]`.

    It sums under a mask, because a scatter adds in an order that varies on a GPU.
    """
    import torch

    by_token, answers = model.log_probabilities(batch).flatten(), model.tensor(batch.extras[ANSWERS]).flatten()
    is_in_answer = answers == torch.arange(2 * len(batch.extras[PAIRS]), device=answers.device)[:, None]
    return (by_token * is_in_answer).sum(1).view(-1, 2)
