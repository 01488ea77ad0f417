"""The operations of Triton's IR that work element by element.

An integer has no sign in the IR, and is held as a signed one. An operation that means an unsigned one views it so.
"""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from tests.support.softgpu.ttir.parse import Operation

Array = NDArray[Any]
Compute = Callable[..., Any]


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def as_unsigned(compute: Compute) -> Compute:
    return lambda a, b: compute(unsigned(a), unsigned(b)).view(a.dtype)


def _quotient(a: Array, b: Array) -> Array:
    """Divides integers and rounds towards zero, as C does. NumPy is fastest with a single divisor."""
    if a.min() >= 0 and b.min() > 0:
        return a // (b.flat[0] if b.size == 1 else b)
    return (a - np.fmod(a, b)) // b


def _high_half(a: Array, b: Array) -> Array:
    if a.itemsize != 4:
        raise NotImplementedError("The software GPU has tl.umulhi only for 32 bits.")
    return (a.astype(np.uint64) * b >> 32).astype(np.uint32)


def _through_torch(function: Compute) -> Compute:
    return lambda x: function(torch.from_numpy(x.astype(np.float64))).numpy().astype(x.dtype)


_MATH: dict[str, Compute] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "sinh", "cosh", "floor", "ceil", "trunc")},
    **{name: getattr(np, name) for name in ("rint", "fmod", "copysign", "isnan", "isinf", "isfinite", "signbit")},
    **dict.fromkeys(("absf", "absi", "fabs"), np.abs),
    **dict.fromkeys(("pow", "pown"), np.power),
    "nearbyint": np.rint,
    "fdivide": np.divide,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _through_torch(torch.erf),
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
}
"""Both the IR's `math` operations and the functions of ROCm's device library have these names."""
_PLAIN: dict[str, Compute] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), np.add),
    **dict.fromkeys(("arith.subf", "arith.subi"), np.subtract),
    **dict.fromkeys(("arith.mulf", "arith.muli"), np.multiply),
    **dict.fromkeys(("arith.divf", "tt.precise_divf"), np.divide),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), np.maximum),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), np.minimum),
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maxui": as_unsigned(np.maximum),
    "arith.minui": as_unsigned(np.minimum),
    "arith.negf": np.negative,
    "arith.remf": np.fmod,
    "arith.divsi": _quotient,
    "arith.remsi": lambda a, b: a - _quotient(a, b) * b,
    "arith.divui": as_unsigned(np.floor_divide),
    "arith.remui": as_unsigned(np.remainder),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": as_unsigned(np.right_shift),
    "tt.mulhiui": as_unsigned(_high_half),
    "tt.precise_sqrt": np.sqrt,
    **{f"math.{name}": function for name, function in _MATH.items()},
}
_CASTS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.fptosi"), lambda x, to: x.astype(to)),
    **dict.fromkeys(("arith.extsi", "arith.sitofp"), lambda x, to: -x.astype(to) if x.dtype == bool else x.astype(to)),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), lambda x, to: unsigned(x).astype(to)),
    "arith.fptoui": lambda x, to: x.astype(f"u{to.itemsize}").view(to),
    "arith.trunci": lambda x, to: (x & 1 if to.kind == "b" else x).astype(to),
    "tt.fp_to_fp": lambda x, to: (_saturated(x, to) if to.itemsize == 1 else x).astype(to),
}


def _saturated(x: Array, dtype: np.dtype) -> Array:
    """Casts to FP8 as Triton does, which stops at the largest finite value."""
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(x.astype(np.float32, copy=False), -largest, largest)


def elementwise(operation: Operation) -> Compute | None:
    """Returns the function of its operands that the operation stands for, if it is one of this module's."""
    name = operation.name
    if name in _PLAIN:
        return _PLAIN[name]
    if name in _CASTS:
        if operation.attribute("rounding") not in (None, "rtne"):
            raise NotImplementedError("The software GPU rounds only to the nearest value.")
        return functools.partial(_CASTS[name], to=operation.types[-1].dtype)
    if name in ("arith.cmpi", "arith.cmpf"):
        return _comparison(operation.text.split(",")[0].strip(), of_floats=name == "arith.cmpf")
    if name == "tt.clampf":
        keeps_nan = operation.attribute("propagateNan") == "all"
        larger, smaller = (np.maximum, np.minimum) if keeps_nan else (np.fmax, np.fmin)
        return lambda x, low, high: smaller(larger(x, low), high)
    if name == "tt.extern_elementwise":
        return _library_function(operation.attribute("symbol") or "", operation.types[-1].dtype)
    return None


def _comparison(predicate: str, *, of_floats: bool) -> Compute:
    """Returns a predicate's comparison.

    Of three letters, the first is its sign (`s`, `u`) or its NaN rule (`o`, `u`).
    """
    compare = getattr(operator, predicate[-2:])
    if predicate in ("eq", "ne", "une") or predicate[0] == "s" or (predicate[0] == "o" and predicate != "one"):
        return compare
    if not of_floats:
        return lambda a, b: compare(unsigned(a), unsigned(b))
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), predicate[0] == "u", compare(a, b))


def _library_function(symbol: str, dtype: np.dtype) -> Compute:
    name = re.sub(r"^__(ocml|triton_hip)_(fast_)?|_f\d+$", "", symbol)
    if not (function := _MATH.get(name) or _MATH.get(name.removesuffix("f"))):
        raise NotImplementedError(f"The software GPU has no {symbol}. Add it to ttir/arithmetic.py.")
    return lambda *operands: function(*operands).astype(dtype, copy=False)
