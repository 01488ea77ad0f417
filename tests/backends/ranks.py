"""Runs the functions of `cases` on real ranks."""

from types import SimpleNamespace

from tests.support.ranks import on_ranks

_CALL = SimpleNamespace(__module__="tests.backends.cases", __name__="call")


def run_cases(size, cases):
    """Runs each case, which is a function's name and its arguments, and returns the results by the cases' names."""
    return on_ranks(size, _CALL, cases, preload="torchtitan megatron transformers diffusion peft")
