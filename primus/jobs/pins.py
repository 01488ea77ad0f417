"""Gives a sweep's or a search's runs the same starting step, commits and default of `tune`, so that they compare."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from primus.config.convert import format_value, to_flat, updated
from primus.config.keys import PINS, Tree
from primus.config.places import name_or_absolute
from primus.config.schema import Config, Request
from primus.errors import Refusal
from primus.plan.estimate import Plan
from primus.plan.resolve import resolve
from primus.plan.tunable import is_tuned_by_default, keys_to_tune, why_not_planned
from primus.runs.checkpoints import Lease
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.sweep import read_point
from primus.weights.source import INIT_FROM, INIT_STEP

_SHARED = {pin: source for pin, source in PINS.items() if pin != "data.template_sha256"}
"""The pins that all runs share. The template's hash is left out, since each point may use its tokenizer's."""


class Pins:
    """The steps and commits that a sweep's runs have taken.

    The first run that resolves some weights or data decides the version for every run that names them in the same way.
    """

    def __init__(self, earlier: Iterable[RunFolder] = ()) -> None:
        self._versions: dict[tuple[str, str, Any], Any] = {}
        self._leases: set[Lease | None] = set()
        self._began_untuned = False
        for run in earlier:
            with suppress(Refusal):
                flat = to_flat(config := run.read_config())
                self._began_untuned = self._began_untuned or _predates_tuning_by_default(run, config)
                self._learn(flat, _asked_by(run, flat))

    def resolve(self, request: Request) -> Plan:
        """Plans a run with the versions that are already decided, and remembers those that it decides."""
        asked = to_flat(request.config)
        known = {pin: self._versions.get((pin, _name(asked[source]), asked[pin])) for pin, source in _SHARED.items()}
        shared = {pin: at for pin, at in known.items() if at}
        shared |= {"tune": False} if self._began_untuned and request.config.tune is None else {}
        plan = resolve(replace(request, config=updated(request.config, shared)))
        self._learn(to_flat(plan.config), asked)
        self._leases.add(plan.lease)
        return plan

    def _learn(self, resolved: Tree, asked: Tree) -> None:
        for pin, source in _SHARED.items():
            if resolved[pin]:
                self._versions.setdefault((pin, _name(resolved[source]), asked[pin]), resolved[pin])


def _predates_tuning_by_default(run: RunFolder, config: Config) -> bool:
    """Returns whether a stored run is untuned, though its command would be tuned today."""
    if config.tune is not False or not is_tuned_by_default(config) or why_not_planned(config):
        return False
    result = read_result(run)
    stated = {*result.given, *(change["key"] for change in result.changes)}
    return result.status != "skipped" and "tune" not in stated and bool(keys_to_tune(config, stated))


def _asked_by(run: RunFolder, resolved: Tree) -> Tree:
    """Returns what a stored run's overrides said of each pin: nothing, a name such as `best`, or the version itself."""
    typed = dict(each.partition("=")[::2] for each in read_point(run) or ())
    if typed.get(INIT_FROM, "").rstrip("/").endswith("checkpoints/best"):
        typed[INIT_STEP] = "best"
    given = read_result(run).given
    return {pin: typed.get(pin, resolved[pin]) if pin in given else None for pin in _SHARED}


def _name(source: Any) -> str:
    return name_or_absolute(format_value(source))
