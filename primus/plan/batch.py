"""Settles local batch, accumulation and global batch, so that they agree."""

import dataclasses

from primus.config.schema import Train
from primus.errors import Refusal
from primus.plan.layout import divisors


def settle_batch(train: Train, dp: int, given: frozenset[str], pp: int) -> Train:
    """With a global batch, whichever of the other two the user did not set gives way."""
    total = train.global_batch_size
    if total is None:
        local = train.local_batch_size
        if "train.local_batch_size" not in given:
            local = max(local, pp)  # a pipeline needs a sample for each stage
        return dataclasses.replace(train, local_batch_size=local, global_batch_size=local * train.grad_accum * dp)

    fixed = {name: getattr(train, name) for name in ("local_batch_size", "grad_accum") if f"train.{name}" in given}
    fitting = [
        local
        for local in (divisors(total // dp) if total % dp == 0 else [])
        if local == fixed.get("local_batch_size", local)
        and total == local * dp * fixed.get("grad_accum", total // dp // local)
    ]
    if not fitting:
        factors = " x ".join([f"{dp} data-parallel ranks", *(f"train.{name}={fixed[name]}" for name in fixed)])
        unit = dp * fixed.get("local_batch_size", 1) * fixed.get("grad_accum", 1)
        if len(fixed) == 2:
            raise Refusal(f"train.global_batch_size={total} is not {factors} = {unit}. Leave one of the three out.")
        raise Refusal(
            f"train.global_batch_size={total} is not a multiple of {factors}. "
            f"Use a multiple of {unit}, such as {-(-total // unit) * unit}."
        )
    limit = max(train.local_batch_size, pp)
    local = max((each for each in fitting if each <= limit), default=fitting[0])
    return dataclasses.replace(train, local_batch_size=local, grad_accum=total // dp // local)
