"""Holds each of Primus's custom operators to its fake, which is all that the compiler knows of its outputs."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.library import CustomOpDef
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.softgpu.device import beneath_python

_NAMESPACE = "primus"


def install() -> None:
    register = CustomOpDef.register_kernel

    def register_checked(op: Any, device_types: Any, function: Callable[..., Any] | None = None, /) -> Any:
        if function is None:
            return lambda function: register_checked(op, device_types, function)
        register(op, device_types, _checked(op, function) if op._namespace == _NAMESPACE else function)
        return function

    CustomOpDef.register_kernel = register_checked  # type: ignore[method-assign]


def _checked(op: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        outputs = function(*args, **kwargs)
        if op._abstract_fn and any(isinstance(each, Tensor) and each.is_cuda for each in tree_leaves((args, outputs))):
            with beneath_python():
                fake_args, fake_kwargs = tree_map_only(Tensor, _without_values, (args, kwargs))
                real, fake = _layouts(outputs), _layouts(op._abstract_fn(*fake_args, **fake_kwargs))
            if real != fake:
                raise RuntimeError(f"{op._qualname} returned {real}, and its fake tells the compiler {fake}.")
        return outputs

    return run


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _layouts(outputs: object) -> list[dict[str, Hashable]]:
    """Returns the outputs' layouts, without the strides of dimensions of size 1, which mean nothing."""
    return [
        {
            "dtype": each.dtype,
            "shape": tuple(each.shape),
            "strides": tuple(step for step, size in zip(each.stride(), each.shape, strict=True) if size > 1),
        }
        for each in tree_leaves(outputs)
        if isinstance(each, Tensor) and each.numel()
    ]
