"""Follows a run's evaluations, so that the step with the lowest held-out loss is saved and kept."""

import zlib
from collections.abc import Sequence
from typing import Any

from primus.plugins import objective_of
from primus.runs.steps import Score, best_scores
from primus.training.engine import Engine
from primus.worker.rank import Rank


class Best:
    """The lowest held-out loss so far. Every rank must make each call, and all get the same answers."""

    def __init__(self, rank: Rank, engine: Engine, held_out: Sequence[Any]) -> None:
        world = rank.world
        by_data_rank = dict(world.gather((engine.data_rank, _totals(rank, held_out))))
        totals = [sum(column) for column in zip(*by_data_rank.values(), strict=True)]
        self.eval_set = f"{zlib.crc32(repr(totals).encode()):08x}"
        """A name for the held-out samples, which is the same under any layout."""
        self._scores = world.gather(best_scores(rank.folder, self.eval_set) if world.rank == 0 else {})[0]

    @property
    def steps(self) -> set[int]:
        """Returns the best step on each held-out set that the run has been evaluated on."""
        return {score.step for score in self._scores.values()}

    def is_beaten_by(self, step: int, eval_loss: float) -> bool:
        """Notes an evaluation, and returns whether its step is now the best."""
        best = self._scores.get(self.eval_set)
        if is_better := eval_loss < (best.eval_loss if best else float("inf")):
            self._scores[self.eval_set] = Score(eval_loss, step)
        return is_better


def _totals(rank: Rank, batches: Sequence[Any]) -> tuple[int, int]:
    """Returns the number of tokens or samples that count in the loss, and the sum of the samples' checksums."""
    rows = (row for batch in batches for row in getattr(batch, "labels", ()))
    objective = objective_of(rank.config)  # an objective that makes its batches cannot count the loader's
    count = 0 if objective.makes_batches else sum(map(objective.count, batches))
    return count, sum(zlib.crc32(row[row >= 0]) for row in rows)
