"""Direct preference optimisation: the mean over pairs of `-log sigmoid` of the chosen answer's reward less the other's.

An answer's reward is `dpo.beta` times how much its log-probability has risen since the start of training.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from primus.config.schema import Config, RunConfig
from primus.data.batches import PreferenceBatch
from primus.errors import Refusal
from primus.objectives import LanguageModel, Objective
from primus.plugins import source_of

if TYPE_CHECKING:
    from torch import Tensor


class Dpo(Objective):
    name = "dpo"
    has_reference = True

    def check(self, config: Config) -> None:
        super().check(config)
        if source_of(config).objective != self.name:
            raise Refusal("objective=dpo needs chosen and rejected answers. Use data=preference.")
        if config.parallelism.tp > 1:
            raise Refusal("DPO needs the whole output layer on each rank. Use parallelism.tp=1.")
        if config.train.loss != "fused":
            raise Refusal(f"DPO scores answers in chunks, and has no train.loss={config.train.loss}. Leave it out.")

    def count(self, batch: PreferenceBatch) -> int:
        return len(batch.pairs)

    def losses(self, config: RunConfig, model: LanguageModel, batch: PreferenceBatch) -> dict[str, Tensor]:
        from torch.nn.functional import softplus

        assert batch.reference is not None, "the reference is scored before the first step"
        chosen, rejected = (config.dpo.beta * (scores(model, batch) - model.tensor(batch.reference))).unbind(1)
        return {
            "loss": softplus(rejected - chosen).sum(),
            "reward_margin": (chosen - rejected).sum(),
            "reward_accuracy": (chosen > rejected).float().sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }


def scores(model: LanguageModel, batch: PreferenceBatch) -> Tensor:
    """`[pairs, 2]`: each answer's log-probability. It is no scatter, whose order of addition on a GPU varies."""
    import torch

    by_token, answers = model.log_probabilities(batch).flatten(), model.tensor(batch.answers).flatten()
    is_own = answers == torch.arange(2 * len(batch.pairs), device=answers.device)[:, None]
    return (by_token * is_own).sum(1).view(-1, 2)
