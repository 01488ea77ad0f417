"""Gives all the runs of a sweep or a search the same starting step and commits, so that they compare."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from primus.config.convert import spell, to_flat, updated
from primus.config.keys import PINS
from primus.config.places import name_or_absolute
from primus.config.schema import Config, Request
from primus.errors import Refusal
from primus.plan.estimate import Plan
from primus.plan.resolve import resolve
from primus.runs.checkpoints import Lease
from primus.runs.folder import RunFolder
from primus.runs.result import read_result

_SHARED = {pin: source for pin, source in PINS.items() if pin != "data.template_sha256"}
"""Where no template is named, each point has its own tokenizer's."""


class Pins:
    """The first run that takes a version of some weights or data decides it for the others."""

    def __init__(self, earlier: Iterable[RunFolder] = ()) -> None:
        self._versions: dict[tuple[str, str], Any] = {}
        self._leases: set[Lease | None] = set()
        for run in earlier:
            with suppress(Refusal):
                self._learn(run.read_config(), read_result(run).given)

    def resolve(self, request: Request) -> Plan:
        flat = to_flat(request.config)
        known = {
            pin: self._versions.get((pin, _name(flat[source]))) for pin, source in _SHARED.items() if not flat[pin]
        }
        plan = resolve(replace(request, config=updated(request.config, known)))
        self._learn(plan.config, request.given)
        self._leases.add(plan.lease)
        return plan

    def _learn(self, config: Config, given: Collection[str]) -> None:
        flat = to_flat(config)
        for pin, source in _SHARED.items():
            if flat[pin] and pin not in given:
                self._versions.setdefault((pin, _name(flat[source])), flat[pin])


def _name(source: Any) -> str:
    return name_or_absolute(spell(source))
