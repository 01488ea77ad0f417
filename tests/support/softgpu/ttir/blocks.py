"""The operations of Triton's IR that make, reshape and multiply blocks of values.

A value is an array whose first axis is over the programs that run together. Any axis may have size 1 where all of
its entries are equal, so a broadcast costs nothing.
"""

import re
from collections.abc import Callable

import numpy as np

from tests.support.softgpu.ttir.arithmetic import Array, Compute
from tests.support.softgpu.ttir.memory import Pointers
from tests.support.softgpu.ttir.parse import Operation

Value = Array | Pointers


def spread(x: Array, shape: tuple[int, ...]) -> Array:
    """Returns the value at the full size of its block."""
    return np.broadcast_to(x, (len(x), *shape))


def as_promised(operation: Operation, x: Value) -> Value:
    """Holds a vector of integers to its `tl.max_contiguous` and `tl.multiple_of`.

    The compiler widens loads and stores on their word, so a false one gives wrong results only on hardware.
    """
    hints = dict(re.findall(r"tt\.(contiguity|divisibility) = dense<(\d+)>", operation.text))
    if isinstance(x, np.ndarray) and x.ndim == 2 and "contiguity" in hints:
        runs = x.reshape(-1, min(int(hints["contiguity"]), x.shape[1]))
        if (np.diff(runs) != 1).any() or (runs[:, 0] % int(hints.get("divisibility", 1))).any():
            raise RuntimeError(f"A Triton kernel promises {hints} of the offsets {x[0]}.")
    return x


def reshaping(operation: Operation) -> Compute | None:
    """Returns the function of its operands that the operation stands for, if it is one of this module's."""
    match operation.name:
        case "arith.constant" | "tt.make_range" | "ub.poison":
            constant = _constant(operation)
            return lambda: constant
        case "tt.broadcast":
            return lambda x: x
        case "tt.splat":
            ones = (1,) * len(operation.types[-1].shape)
            return _for_pointers_too(lambda x: x.reshape(-1, *ones))
        case "tt.unsplat":
            return _for_pointers_too(lambda x: x.reshape(-1))
        case "tt.expand_dims":
            index = (slice(None),) * (operation.integer("axis") + 1) + (None,)
            return _for_pointers_too(lambda x: x[index])
        case "tt.reshape":
            before, after = operation.types
            return _for_pointers_too(lambda x: spread(x, before.shape).reshape(-1, *after.shape))
        case "tt.trans":
            order = [int(axis) + 1 for axis in re.findall(r"\d+", operation.text.split("i32:")[1].split(">")[0])]
            return _for_pointers_too(lambda x: x.transpose(0, *order))
        case "tt.join":
            return lambda a, b: np.stack(np.broadcast_arrays(a, b), -1)
        case "tt.split":
            return lambda x: (x[..., 0], x[..., -1])
        case "tt.bitcast" | "arith.bitcast":
            dtype = operation.types[-1].dtype
            return lambda x: x.cast(dtype) if isinstance(x, Pointers) else x.view(dtype)
        case "arith.select":
            return _select
        case "tt.dot":
            left, right, _ = (each.shape for each in operation.types)
            return lambda a, b, total: _dot(spread(a, left), spread(b, right), total)
    return None


def _constant(operation: Operation) -> Array:
    if operation.name == "tt.make_range":
        return np.arange(operation.integer("start"), operation.integer("end"), dtype=np.int32)[None]
    literal = re.sub(r"dense<|>", "", operation.text.split(" : ")[0].strip()) or "0"
    if literal in ("true", "false"):
        rank = len(operation.types[-1].shape) if " : " in operation.text else 0
        return np.full((1,) * (rank + 1), literal == "true")
    (kind,) = operation.types
    ones = (1,) * (len(kind.shape) + 1)
    if literal.startswith("0x"):
        return np.full(ones, int(literal, 16), f"u{kind.dtype.itemsize}").view(kind.dtype)
    return np.full(ones, int(literal) if kind.dtype.kind in "ib" else float(literal), kind.dtype)


def _for_pointers_too(reshape: Callable[[Array], Array]) -> Callable[[Value], Value]:
    return lambda x: Pointers(x.memory, reshape(x.places)) if isinstance(x, Pointers) else reshape(x)


def _select(condition: Array, a: Value, b: Value) -> Value:
    if condition.all():
        return a
    if isinstance(a, Pointers) or isinstance(b, Pointers):
        if not (isinstance(a, Pointers) and isinstance(b, Pointers) and a.memory is b.memory):
            raise NotImplementedError("The software GPU cannot choose between pointers into two tensors.")
        return Pointers(a.memory, np.asarray(_select(condition, a.places, b.places)))
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _dot(a: Array, b: Array, total: Array) -> Array:
    wide = total.dtype if total.itemsize >= 4 else np.float32
    return (a.astype(wide) @ b.astype(wide) + total).astype(total.dtype, copy=False)
