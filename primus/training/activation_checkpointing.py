"""Selective activation checkpointing, which keeps the outputs of attention and of the GEMMs that a policy chooses."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from primus.config.schema import RunConfig
from primus.kernels import frozen_gemm, turbo
from primus.kernels.attention import ATTENTION_OPS, FLEX_OPS
from primus.kernels.catalog import is_traceable
from primus.kernels.ulysses import EXCHANGE_OP
from primus.plugins import family_of
from primus.training.checkpointing_policies import KEEP_EXCHANGES, POLICIES

_aten = torch.ops.aten
_WEIGHT_OF = {
    _aten.mm.default: 1,
    _aten.addmm.default: 2,
    _aten._scaled_mm.default: 1,
    frozen_gemm.GEMM_OP: 1,
    **dict.fromkeys(turbo.GEMM_OPS, 2),
}
"""Each GEMM operator, with the index of the weight among its arguments."""
# These cost little to keep: the maximum for an FP8 scale is one number, and the output of TP's reduce-scatter is as
# small as the residual stream.
_ALWAYS_KEPT = {*ATTENTION_OPS, _aten.max.default, torch.ops._c10d_functional.reduce_scatter_tensor.default}


def keeping(wants_gemm: Callable[[torch.Size], bool], *, exchanges: bool = False) -> dict[str, Any]:
    """Returns options for `torch.utils.checkpoint` that keep attention, and the GEMMs whose weight shape is wanted.

    With `exchanges` they also keep what Ulysses has received, so that it is not sent again.
    """
    kept = _ALWAYS_KEPT | ({EXCHANGE_OP} if exchanges else set())

    def policy(_: object, operator: Any, *args: Any, **__: Any) -> CheckpointPolicy:
        is_kept = wants_gemm(args[_WEIGHT_OF[operator]].shape) if operator in _WEIGHT_OF else operator in kept
        return CheckpointPolicy.MUST_SAVE if is_kept or operator in FLEX_OPS else CheckpointPolicy.PREFER_RECOMPUTE

    return {"context_fn": functools.partial(create_selective_checkpoint_contexts, policy), "preserve_rng_state": False}


def checkpoint_and_compile(
    block: Any, config: RunConfig, policy: str, gemms: Mapping[str, Callable[[torch.Size], bool]], *, compiles: bool
) -> nn.Module:
    """Returns a block of transformers or diffusers under a checkpointing policy, and compiled whole if `compiles`.

    For each policy that keeps attention's output, `gemms` tells from a weight's shape whether its GEMM is kept too.
    """
    with_exchanges = KEEP_EXCHANGES if family_of(config).reads_tokens else ()
    options = {name: keeping(wanted, exchanges=name in with_exchanges) for name, wanted in gemms.items()}
    options["full"] = {"preserve_rng_state": False}
    forward = block.forward

    def checkpointed(*inputs: Any, **named: Any) -> Any:
        """Looks the policy up by name. Dynamo guards on that, but would give two policy functions the same graph."""
        return checkpoint(forward, *inputs, use_reentrant=False, **options[policy], **named)

    # A policy sees a compiled block's GEMMs only if the checkpoint is inside the graph. But a graph that breaks inside
    # a checkpoint is not compiled at all, so the attention kernel must be traceable.
    if compiles and policy in POLICIES[1:-1] and is_traceable(config, config.kernels.attention):
        block.forward = torch.compile(_own_copy(checkpointed, type(block)))
        return block
    if compiles:
        block.forward = torch.compile(forward)
    return block if policy == "none" else checkpoint_wrapper(block, **options[policy])


def _own_copy(function: Any, kind: type) -> Callable[..., Any]:
    """Returns the function with a copy of its code for this class of module.

    Dynamo keeps at most eight graphs for one piece of code, and takes its inputs' shapes for dynamic once two differ.
    """
    return types.FunctionType(_code_for(function.__code__, kind), function.__globals__, closure=function.__closure__)


@functools.cache
def _code_for(code: types.CodeType, kind: type) -> types.CodeType:
    return code.replace(co_name=f"{code.co_name}_{kind.__name__}")
