"""Runs the functions of `cases` on real ranks. Only they import Megatron, and they do so once, before they fork."""

from types import SimpleNamespace

from tests.support.ranks import on_ranks

_CALL = SimpleNamespace(__module__="tests.backends.megatron.cases", __name__="call")


def run_cases(size, cases):
    """Runs each case, which is a function's name followed by its arguments, on that many ranks."""
    return on_ranks(size, _CALL, cases, preload="torchtitan megatron")
