"""Lets a layer whose keys and values are read by later layers, as in Gemma 4, be checkpointed and compiled whole."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

_SHARED = "shared_kv_states"
"""The keyword of the dictionary in which such a layer leaves its keys and values."""


def with_keys_returned(module: Any, wrap: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """Returns `wrap(module)`, which may checkpoint and compile it.

    Nothing can leave a compiled checkpoint but as an output. So a module that would store its keys and values returns
    them, and a hook outside stores them.
    """
    if not any(getattr(each, "store_full_length_kv", False) for each in module.modules()):
        return wrap(module)
    module.forward = partial(_returning_keys, module.forward)
    (wrapped := wrap(module)).register_forward_hook(_store_keys, with_kwargs=True)
    return wrapped


def _returning_keys(forward: Callable[..., Any], *inputs: Any, **named: Any) -> tuple[Any, dict[Any, Any]]:
    stored: dict[Any, Any] = {}
    return forward(*inputs, **{name: stored if name == _SHARED else each for name, each in named.items()}), stored


def _store_keys(_: nn.Module, __: Any, named: dict[str, Any], outputs: tuple[Any, dict[Any, Any]]) -> Any:
    if outputs[1]:
        named[_SHARED].update(outputs[1])
    return outputs[0]
