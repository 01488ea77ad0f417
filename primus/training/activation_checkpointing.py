"""Selective activation checkpointing that keeps attention's output, and those of the GEMMs that a rung chooses."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from primus.config.schema import RunConfig
from primus.kernels import turbo
from primus.kernels.attention import ATTENTION_OPS
from primus.kernels.catalog import is_traceable
from primus.training.checkpointing_policies import POLICIES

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


def checkpoint_and_compile(
    block: Any, config: RunConfig, rung: str, gemms: Mapping[str, Callable[[torch.Size], bool]], *, compiles: bool
) -> nn.Module:
    """For another library's block, as a whole. `gemms` says which are kept by each rung that keeps attention."""
    options = {name: keeping(wanted) for name, wanted in gemms.items()} | {"full": {"preserve_rng_state": False}}
    forward = block.forward

    def checkpointed(*inputs: Any, **named: Any) -> Any:
        """Dynamo tells two rungs apart by their names. It would take their policies for one, and share a graph."""
        return checkpoint(forward, *inputs, use_reentrant=False, **options[rung], **named)

    # A policy sees GEMMs only within the compiled graph. But one that breaks within a checkpoint is not compiled.
    if compiles and rung in POLICIES[1:-1] and is_traceable(config, config.kernels.attention):
        block.forward = torch.compile(checkpointed)
        return block
    if compiles:
        block.forward = torch.compile(forward)
    return block if rung == "none" else checkpoint_wrapper(block, **options[rung])
