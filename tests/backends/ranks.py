"""Runs the functions of `cases` on real ranks."""

import functools
from types import SimpleNamespace

import pytest

from tests.support.ranks import on_ranks

_CALL = SimpleNamespace(__module__="tests.backends.cases", __name__="call")


def run_cases(size, cases):
    """Each case is a function's name and its arguments."""
    return on_ranks(size, _CALL, cases, preload="torchtitan megatron transformers diffusion peft")


class Tiers:
    """Results by name. The `further` cases have ranks of their own, which only exhaustive tests start."""

    def __init__(self, size, cases, further):
        def run(is_further):
            return run_cases(size, {name: case for name, case in cases.items() if (name in further) == is_further})

        self._run, self._further = functools.cache(run), further

    def __getitem__(self, name):
        return self._run(name in self._further)[name]


def tiered(names, further):
    return [pytest.param(name, marks=[pytest.mark.exhaustive] * (name in further)) for name in names]
