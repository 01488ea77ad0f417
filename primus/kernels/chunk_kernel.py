"""Compiles a function that the fused loss calls for each chunk of tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def chunk_kernel(function: Callable[..., Any], compiled: bool, of_any_length: int = 0) -> Callable[..., Any]:
    """Returns the function, compiled if asked. One kernel serves any length of its first `of_any_length` arguments."""
    if not compiled:
        return function
    kernel = torch.compile(function, dynamic=None if of_any_length else False)

    def for_any_length(*arguments: Any, **options: Any) -> Any:
        # As a view, a tensor would have its buffer's size compiled in too.
        marked = [each.detach() if each.is_floating_point() else each.clone() for each in arguments[:of_any_length]]
        for each in marked:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return kernel(*marked, *arguments[of_any_length:], **options)

    return for_any_length if of_any_length else kernel
