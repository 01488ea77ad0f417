"""Asks Optuna which point comes next and which trial is hopeless. The study is kept only in memory."""

import math
import statistics
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from primus.config.schema import Config
from primus.config.search_space import Dimension, Space
from primus.io.files import Tail
from primus.runs.folder import RunFolder
from primus.runs.metrics import far_above
from primus.runs.search import Draw

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.distributions import BaseDistribution

PARTS = 10
"""The number of times that a trial is judged, evenly over its steps, so that trials of different lengths compare."""
PARTS_OF_GRACE, COMPLETED_BEFORE_PRUNING = 3, 3
_GUIDED_DRAWS, _MAX_DRAWS = 10, 5000
_MINIMISED = ("final_loss", "eval_loss", "step_seconds")


def result_field(config: Config) -> str:
    """Returns the name that `search.metric` has in `result.json`."""
    names = {"loss": "final_loss", "speed": f"{config.unit}_per_second_per_device"}
    return names.get(config.search.metric, config.search.metric)


def is_minimised(field: str) -> bool:
    return field in _MINIMISED


class Study:
    def __init__(self, space: Space, config: Config, earlier_draws: int = 0) -> None:
        """Seeds the samplers with the number of earlier draws too, or a resume would draw the first points again."""
        import optuna  # the import takes half a second, and no other command needs it

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        seed, at_random = (config.search.seed + earlier_draws) % 2**32, min(10, max(3, config.search.trials // 3))
        with warnings.catch_warnings(action="ignore"):  # some releases warn that constant_liar is experimental
            self._guided = optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random, constant_liar=True)
        self._random = optuna.samplers.RandomSampler(seed)
        self._study = optuna.create_study(
            direction="minimize" if is_minimised(result_field(config)) else "maximize",
            pruner=optuna.pruners.MedianPruner(COMPLETED_BEFORE_PRUNING, n_warmup_steps=PARTS_OF_GRACE),
        )
        self._space, self._distributions = space, {each.key: _distribution(each) for each in space.dimensions}
        self._states = optuna.trial.TrialState
        self._drawn: set[tuple[str, ...]] = set()
        self._trials: dict[int, Trial] = {}
        """The Optuna trial of each draw, by the draw's `id`. Stored draws that differed in a dropped key are equal."""

    def ask(self) -> Draw | None:
        """Returns a point that was not drawn before, or None if none is left.

        Among few values TPE repeats its favourite, so after some repeats the point is drawn at random.
        """
        for attempt in range(_MAX_DRAWS if len(self._drawn) < self._space.size else 0):
            self._study.sampler = self._guided if attempt < _GUIDED_DRAWS else self._random
            trial = self._study.ask(self._distributions)
            if (overrides := tuple(map(str, self._space.varied(trial.params)))) not in self._drawn:
                return self._note(Draw(list(overrides), trial.params), trial)
            self._study.tell(trial, state=self._states.FAIL)
        return None

    def recall(self, draw: Draw) -> None:
        """Adds a point that an earlier command drew."""
        self._study.enqueue_trial(draw.params)
        self._note(draw, self._study.ask(self._distributions))

    def _note(self, draw: Draw, trial: "Trial") -> Draw:
        self._drawn.add(tuple(draw.overrides))
        self._trials[id(draw)] = trial
        return draw

    def report(self, draw: Draw, part: int, value: float) -> None:
        self._trials[id(draw)].report(value, part)

    def is_hopeless(self, draw: Draw) -> bool:
        return self._trials[id(draw)].should_prune()

    def tell(self, draw: Draw) -> None:
        """Tells the study how a trial ended.

        A trial without a value counts as pruned, which steers later draws away from it. A failed trial would not do
        that.
        """
        state = self._states.PRUNED if draw.value is None else self._states.COMPLETE
        self._study.tell(self._trials[id(draw)], draw.value, state)


def _distribution(dimension: Dimension) -> "BaseDistribution":
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    low, high = dimension.bounds
    if dimension.interval and not dimension.is_whole:
        return FloatDistribution(low, high, log=dimension.interval.is_log)
    if dimension.interval or dimension.is_ordered:
        return IntDistribution(int(low), int(high), log=bool(dimension.interval and dimension.interval.is_log))
    return CategoricalDistribution(range(len(dimension.values)))


class Progress:
    """The median of a trial's metric over each tenth of its steps, read as they are written."""

    def __init__(self, folder: RunFolder, steps: int, field: str) -> None:
        self._tail, self._steps, self._name = Tail(folder.metrics_file), steps, field.removeprefix("final_")
        self._values: list[Any] = []
        self._step = 0
        self._first_loss: float | None = None
        self._least_loss = math.inf
        self.has_diverged = False
        """True if, after the grace period, a whole tenth stayed far above the trial's first loss.

        Telling that needs no other trial.
        """

    def new_parts(self) -> Iterator[tuple[int, float]]:
        """Yields the number and the median of each tenth that was completed since the last call."""
        for line in self._tail.read():
            if "loss" not in line or line["step"] <= self._step:  # taken again after a requeue or a rollback
                continue
            before, self._step = self._step, line["step"]
            self._values += [line[self._name]] if line.get(self._name) is not None else []
            self._first_loss = first = line["loss"] if self._first_loss is None else self._first_loss
            self._least_loss = min(self._least_loss, line["loss"])
            if (part := self._step * PARTS // self._steps) > before * PARTS // self._steps:
                self.has_diverged = part >= PARTS_OF_GRACE and self._least_loss > far_above(first)
                values, self._values, self._least_loss = self._values, [], math.inf
                if values:
                    yield part, statistics.median(values)
