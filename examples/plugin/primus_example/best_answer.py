"""An objective that makes its own batches: rejection sampling on `data=sums`.

The model answers the first sum of each sample several times, and is trained on whichever of its answers is nearest to
the right one. It never sees the right answer itself, so start it with `checkpoint.init_from` from a run on
`data=sums` that is often right already.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from primus import api

if TYPE_CHECKING:
    from torch import Tensor

NEWLINE = ord("\n")


class BestAnswer(api.Objective):
    name = "best_answer"
    needs_sampling = True

    @dataclass(frozen=True)
    class Settings:
        """The keys `plugins.best_answer.*`."""

        tries: int
        temperature: float

    def check(self, config: api.Config) -> None:
        super().check(config)
        settings = api.plugin_settings(config, self.name, self.Settings)
        if config.data.kind != "sums" or config.train.seq_len < 64:
            raise api.Refusal(
                "objective=best_answer needs whole sums. Use data=sums and a train.seq_len of 64 or more."
            )
        if settings.tries < 1 or settings.temperature < 0:
            raise api.Refusal("Give plugins.best_answer.tries of at least 1, and a temperature of at least 0.")

    def make_batches(self, context: api.BatchContext, batches: Sequence[api.Batch]) -> list[api.Batch]:
        settings = api.plugin_settings(context.config, self.name, self.Settings)
        inputs = np.zeros((len(context.places), context.config.train.seq_len), np.int64)
        labels, rewards = np.full_like(inputs, api.IGNORED), np.zeros(len(inputs), np.float32)
        # A row whose labels are all ignored only fills up a batch of held-out samples.
        samples = enumerate(pair for batch in batches for pair in zip(batch.inputs, batch.labels, strict=True))
        sums = {row: first_sum(tokens.tolist()) for row, (tokens, wanted) in samples if (wanted != api.IGNORED).any()}

        rows = [row for row in sums for _ in range(settings.tries)]
        answers = context.sample(
            [sums[row][0] for row in rows],
            places=[context.places[row] for row in rows],
            max_tokens=24,
            temperature=settings.temperature,
            has_stopped=lambda tokens: tokens[-1] == NEWLINE,
        )
        context.add_metric("reward", (reward(each, sums[row][1]) for row, each in zip(rows, answers, strict=True)))

        for number, (row, (question, right)) in enumerate(sums.items()):
            tries = answers[number * settings.tries : (number + 1) * settings.tries]
            best = max(tries, key=lambda each: reward(each, right))
            end = len(question) + len(best.tokens) - 1
            inputs[row, :end], labels[row, len(question) - 1 : end] = [*question, *best.tokens][:-1], best.tokens
            rewards[row] = reward(best, right)
        parts = zip(*(np.split(each, len(batches)) for each in (inputs, labels, rewards)), strict=True)
        return [api.Batch(tokens, wanted, extras={"rewards": scores}) for tokens, wanted, scores in parts]

    make_eval_batches = make_batches

    def count(self, batch: api.Batch) -> int:
        return int((batch.labels != api.IGNORED).any(1).sum())

    def losses(self, config: api.RunConfig, model: api.LanguageModel, batch: api.Batch) -> dict[str, "Tensor"]:
        return {"loss": model.cross_entropy(batch), "best_reward": model.tensor(batch.extras["rewards"]).sum()}


def first_sum(tokens: list[int]) -> tuple[list[int], list[int]]:
    """Returns the tokens of a sample's first question, such as `27+15=`, and those of its answer with the newline."""
    equals = tokens.index(ord("=")) + 1
    return tokens[:equals], tokens[equals : tokens.index(NEWLINE) + 1]


def reward(answer: api.Completion, right: list[int]) -> float:
    """Returns the fraction of the right answer that the answer begins with."""
    return sum(answer.tokens[:length] == right[:length] for length in range(1, len(right) + 1)) / len(right)
