"""Pairs each run with a baseline, in time that is linear in their number."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from primus.config.convert import to_flat
from primus.config.keys import LENGTHS, affects, decides_figures
from primus.config.schema.effects import LABEL, SPEED, TOKENS
from primus.config.secrets import without_secrets
from primus.reports.comparison import ComparedRun
from primus.reports.differences import Flat, differing_keys

_WORKLOAD = ("task", "hw.name", "nodes", "rehearse")
_WORKLOAD_OF_A_MODEL = (
    *(f"model.{name}" for name in ("name", "dim", "n_layers", "ffn_dim")),
    *("backend.name", "precision.name", "train.seq_len", "lora.rank", "data.frames"),
)
"""The keys that make two runs the same job. Any other key is a change whose effect the comparison shows."""
_COMPARED_AT_ONCE = 32
"""The number of baselines that a run is compared with, if none matches it outright."""


class Described(NamedTuple):
    """A run, with the keys that define its job and the settings that decide its figures."""

    run: ComparedRun
    workload: Flat
    settings: Flat

    @property
    def job(self) -> Hashable:
        return tuple(self.workload.items())

    def signature(self, counts: Callable[[str], object] = bool) -> Hashable:
        """Returns a value that is equal for runs of one job that agree in the keys that `counts` accepts."""
        return self.job, frozenset((key, repr(value)) for key, value in self.settings.items() if counts(key))


def describe(run: ComparedRun) -> Described:
    config, flat = run.config, to_flat(run.config)
    keys = (*_WORKLOAD, *(() if config.task in ("preflight", "collectives") else _WORKLOAD_OF_A_MODEL))
    # A run that was skipped has not had its `gpus_per_node` derived.
    per_node = config.gpus_per_node or (1 if config.on_cpu else config.hw.gpus)
    settings = {
        key: value
        for key, value in without_secrets(flat).items()
        if decides_figures(key, config) or (key.endswith(".name") and affects(key, LABEL))
    }
    return Described(run, {key: flat[key] for key in keys} | {"gpus_per_node": per_node}, settings)


def pair(runs: Sequence[Described], baselines: Sequence[Described]) -> dict[int, int]:
    """Returns the number of each run's baseline, by the run's number. Of equally good baselines, the first is taken.

    A baseline serves a second run only if their differences cannot bear on speed.
    """
    waiting, pairs = [number for number, each in enumerate(runs) if each.run.has_config], dict[int, int]()

    def pair_by(signature: Callable[[Described], Hashable], numbers: Iterable[int]) -> None:
        first = {signature(baselines[at]): at for at in reversed(range(len(baselines)))}
        pairs.update({each: at for each in numbers if (at := first.get(signature(runs[each]))) is not None})

    pair_by(Described.signature, waiting)
    pair_by(lambda each: (each.run.result.run_id, each.signature()), waiting)  # a copy is held against its original
    taken = set(pairs.values())
    free = _grouped((at for at in range(len(baselines)) if at not in taken), lambda at: baselines[at].job)
    for job, numbers in _grouped((each for each in waiting if each not in pairs), lambda each: runs[each].job).items():
        pairs |= _nearest({each: runs[each] for each in numbers}, {at: baselines[at] for at in free.get(job, ())})
    completed = [each for each in waiting if each not in pairs and runs[each].run.result.status == "completed"]
    pair_by(lambda each: each.signature(_bears_on_speed), completed)
    return pairs


def _bears_on_speed(key: str) -> bool:
    """Returns whether runs that differ in the key cannot share a baseline.

    Variables do not count, since the comparison is there to find a slowdown that they cause.
    """
    return affects(key, SPEED, TOKENS) and not key.startswith(("env.", *LENGTHS))


def _grouped(numbers: Iterable[int], group_of: Callable[[int], Hashable]) -> dict[Hashable, deque[int]]:
    groups: dict[Hashable, deque[int]] = defaultdict(deque)
    for number in numbers:
        groups[group_of(number)].append(number)
    return groups


def _nearest(runs: dict[int, Described], baselines: dict[int, Described]) -> dict[int, int]:
    """Pairs runs of one job one to one, by the fewest differences."""

    def distance(number: int, at: int) -> int:
        return len(differing_keys([runs[number].settings, baselines[at].settings]))

    # A key whose values the two sides do not share is as far from every baseline, and cannot choose among them.
    ours, theirs = (_values(side.values()) for side in (runs, baselines))
    telling = {key for key in theirs if len(theirs[key]) > 1 and not theirs[key].isdisjoint(ours.get(key, ()))}
    alike = _grouped(baselines, lambda at: baselines[at].signature(telling.__contains__))
    pairs: dict[int, int] = {}
    for signature, numbers in _grouped(runs, lambda each: runs[each].signature(telling.__contains__)).items():
        if partners := alike.get(signature):
            pairs |= zip(sorted(numbers, key=lambda each: distance(each, partners[0])), partners, strict=False)
    taken = set(pairs.values())
    left, free = [each for each in runs if each not in pairs], [at for at in baselines if at not in taken]
    for start in range(0, len(left), _COMPARED_AT_ONCE):
        some, others = (side[start : start + _COMPARED_AT_ONCE] for side in (left, free))
        for _, at, number in sorted((distance(number, at), at, number) for number in some for at in others):
            if number not in pairs and at not in taken:
                pairs[number] = at
                taken.add(at)
    return pairs


def _values(side: Iterable[Described]) -> dict[str, set[str]]:
    values: dict[str, set[str]] = defaultdict(set)
    for each in side:
        for key, value in each.settings.items():
            values[key].add(repr(value))
    return values
