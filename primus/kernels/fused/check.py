"""The start-up check of the fused operators, which compares each output with its twin's, value by value.

A comparison in norm would not do: FP8's own rounding is 3% to 5%, and would hide a kernel that is a little wrong. But
two right kernels round the same number, so they agree exactly on all but the few values that lie on a boundary. An
error of 0.1% moves several times as many as are allowed here.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from primus.kernels.comparison import TOLERANCES, relative_error
from primus.kernels.fused.cases import Case, Results
from primus.kernels.fused.formats import Cast, scale_for
from primus.kernels.fused.twins import Operators

_STRETCH = 4096
"""The twins take this many tokens at a time, since each of their steps makes a tensor in float32."""
_FLOAT32_NOISE = 1e-5
"""What another order of float32 operations explains, as a share of a value or of the typical value of its token."""
_FP8_SHARE, _WIDER_SHARE, _ANY_FEW = 1e-3, 2e-2, 4
"""The share of the values that may round the other way, in FP8 and in a wider type, and a count that always may."""


def find_problem(operators: Operators, cases: Iterable[Case]) -> str | None:
    """Returns the first way in which the operators differ from their twins, or None if there is none."""
    for case in cases:
        for to in _casts(case):
            if problem := next(_differences(operators, case, to), None):
                return f"in {case.name}, {problem}"
        if case.fp8_type and _hides_nan(operators, case, Cast(case.fp8_type, rows=False, columns=False)):
            return f"in {case.name}, a NaN does not reach the maximum"
    return None


def _casts(case: Case) -> list[Cast | None]:
    """Returns a cast with the current scale, and one of each layout with a scale at which some values saturate."""
    if case.fp8_type is None:
        return [None]
    scale = torch.full((), torch.finfo(case.fp8_type).max / 3, device=case.inputs[0].device)
    return [
        Cast(case.fp8_type, plain=True),
        Cast(case.fp8_type, scale, columns=False),
        Cast(case.fp8_type, scale, rows=False),
    ]


def _stretches(case: Case) -> list[tuple[int, list[Tensor]]]:
    """Returns the first token and the inputs of each stretch, which is a batch of one sample."""
    flat = [each.flatten(0, 1)[None] for each in case.inputs]
    return [(at, [each[:, at : at + _STRETCH] for each in flat]) for at in range(0, flat[0].shape[1], _STRETCH)]


def _differences(operators: Operators, case: Case, to: Cast | None) -> Iterator[str]:
    got = case.call(operators, to, *case.inputs)
    if got.cast and to:
        scale = scale_for(got.cast.maximum, to.dtype) if to.scale is None else to.scale
        if (got.cast.scale != scale).item():
            yield f"the scale is {got.cast.scale.item():.6g} for {scale.item():.6g}"
        to = to._replace(scale=scale)
    matrices, maxima, sums = _matrices(got), [], []
    for first, inputs in _stretches(case):
        wanted = case.call(Operators(), to, *inputs)
        for name, matrix in _matrices(wanted).items():
            if problem := _rounds_otherwise(matrices[name][first : first + len(matrix)], matrix):
                yield f"{problem} in the {name}"
        maxima += [wanted.cast.maximum] if wanted.cast else []
        sums.append(wanted.sums)

    tolerance = max(torch.finfo(case.inputs[-1].dtype).eps, TOLERANCES[torch.float32])
    totals = {
        name: (total, torch.stack([each[name].float() for each in sums]).sum(0)) for name, total in got.sums.items()
    }
    if got.cast:
        totals["maximum"] = got.cast.maximum, torch.stack(maxima).max()
    for name, (total, expected) in totals.items():
        if not (error := relative_error(total.float(), expected)) <= tolerance:
            yield f"the {name} is off by {error:.2%}"


def _matrices(results: Results) -> dict[str, Tensor]:
    """Returns every output that has a row for each token. A transposed layout's padding counts as further tokens."""
    found = dict(results.by_token)
    if cast := results.cast:
        found |= {"FP8 rows": cast.rows, "FP8 columns": None if cast.columns is None else cast.columns.t()}
        found["result before its cast"] = cast.plain
    return {name: each.flatten(0, -2) for name, each in found.items() if each is not None}


def _rounds_otherwise(got: Tensor, wanted: Tensor) -> str | None:
    """Returns what is wrong if any value is further off than a rounding explains, or too many differ at all."""
    info, share = torch.finfo(wanted.dtype), _FP8_SHARE if wanted.itemsize == 1 else _WIDER_SHARE
    size = wanted.float().abs()
    gap = (got.float() - wanted.float()).abs().nan_to_num(torch.inf)
    gap -= _FLOAT32_NOISE * (size + size.mean(-1, keepdim=True))
    if wrong := int((gap > 2 * info.eps * (size + info.smallest_normal)).sum()):
        return f"{wrong:,} of {wanted.numel():,} values are wrong"
    if (differing := int((gap > 0).sum())) > share * wanted.numel() + _ANY_FEW:
        return f"{differing / wanted.numel():.2%} of the values are rounded otherwise"
    return None


def _hides_nan(operators: Operators, case: Case, to: Cast) -> bool:
    """Puts a NaN at the very end of the last input, and returns whether only the twin's maximum shows it."""
    case.inputs[-1][-1, -1, -1] = torch.nan
    got, wanted = case.call(operators, to, *case.inputs), case.call(Operators(), to, *_stretches(case)[-1][1])
    assert got.cast and wanted.cast
    return bool(wanted.cast.maximum.isnan() & ~got.cast.maximum.isnan())
