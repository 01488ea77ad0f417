"""Selective activation checkpointing that keeps attention's output, and those of the GEMMs that a rung chooses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from primus.kernels import turbo
from primus.kernels.attention import ATTENTION_OPS

_aten = torch.ops.aten
_WEIGHT_OF = {
    _aten.mm.default: 1,
    _aten.addmm.default: 2,
    _aten._scaled_mm.default: 1,
    **dict.fromkeys(turbo.GEMM_OPS, 2),
}
"""Each GEMM, with the place of its weight among its arguments."""
# A tensor's maximum, for its FP8 scale, is one number. TP's scattered sums are as small as the residual stream.
_ALWAYS_KEPT = {*ATTENTION_OPS, _aten.max.default, torch.ops._c10d_functional.reduce_scatter_tensor.default}


def keeping(wants_gemm: Callable[[torch.Size], bool]) -> dict[str, Any]:
    """The options of `torch.utils.checkpoint`. A GEMM is known by the shape of its weight."""

    def policy(_: object, operator: Any, *args: Any, **__: Any) -> CheckpointPolicy:
        is_kept = wants_gemm(args[_WEIGHT_OF[operator]].shape) if operator in _WEIGHT_OF else operator in _ALWAYS_KEPT
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy), "preserve_rng_state": False}
