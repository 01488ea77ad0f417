"""Runs a block in two halves, checkpoints each by the block's policy, and compiles the block whole or in pieces."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import SAC_IGNORED_OPS, checkpoint
from torchtitan.config import JobConfig
from torchtitan.distributed.activation_checkpoint import apply_ac

from primus.backends.torchtitan import fp8, fused_block
from primus.backends.torchtitan.activations import fused_kernels
from primus.backends.torchtitan.moe import LeanMoE, Seen
from primus.backends.torchtitan.placement import uses_policies
from primus.config.schema import RunConfig
from primus.kernels.attention import ATTENTION_OPS
from primus.kernels.catalog import chosen_kernel, is_traceable
from primus.training.activation_checkpointing import keeping
from primus.training.checkpointing_policies import layer_policies
from primus.training.patching import replace, replaced


@functools.cache
def _checkpoints(lora_rank: int) -> dict[str, tuple[dict[str, Any] | None, ...]]:
    """Returns each policy's checkpoint options: for attention's half, for a dense half, and for a half with experts.

    None stands for no checkpoint. A policy cannot see into the experts' compiled pieces, so their half keeps all or
    nothing. A LoRA adapter's GEMMs are always recomputed.
    """
    gemms, no_gemm = keeping(lambda weight: min(weight) != lora_rank, exchanges=True), keeping(lambda _: False)
    nothing = {"preserve_rng_state": False}
    return {
        "full": (None, None, None),  # one checkpoint encloses the whole block
        "attention": (no_gemm, no_gemm, nothing),
        "projections": (gemms, no_gemm, nothing),
        "gemms": (gemms, gemms, None),
        "none": (None, None, None),
    }


def split_in_halves(block: Any, config: RunConfig) -> None:
    """Makes a block run as its two residual branches, which are the same in all three model families."""
    block.policy, block.moe_enabled = "none", getattr(block, "moe_enabled", False)
    block.checkpoints = _checkpoints(config.lora.rank)
    block.first_half, block.second_half = MethodType(_first_half, block), MethodType(_second_half, block)
    block.attend, block.transform = MethodType(_attend, block), MethodType(_transform, block)
    replace(block, "forward", MethodType(_forward, block))
    block.fuses = fused_block.fuses_attention(block), fused_block.fuses_feed_forward(block)
    block.unsplit_policies = ("full", "gemms", "none") if all(block.fuses) else ()
    if _would_keep_more_than_gemms(block, config) and not _is_checkpointed_whole(config):
        block.checkpoints = block.checkpoints | {"none": block.checkpoints["gemms"]}
        block.unsplit_policies = block.unsplit_policies[:1]


def _would_keep_more_than_gemms(block: Any, config: RunConfig) -> bool:
    """Returns whether a dense block on the fused operators needs checkpoints to keep only what `gemms` keeps.

    Heads with norms are kept both before and after their rotation. A layer outside the fused halves keeps its input.
    And Inductor keeps the forward pass's casts, which the backward pass means to repeat.
    """
    kernels = fused_kernels(config)
    if not kernels or block.moe_enabled:
        return False
    has_head_norms = block.fuses[0] and fused_block.has_head_norms(block)
    return has_head_norms or (config.train.compile and (kernels == "inductor" or not all(block.fuses)))


def _is_checkpointed_whole(config: RunConfig) -> bool:
    """Returns whether TorchTitan puts a checkpoint around every block, whose own policy then stays `none`."""
    mode = config.backend.overrides.get("activation_checkpoint.mode", config.train.activation_checkpoint)
    return not uses_policies(config) and mode != "none"


def _forward(block: Any, x: Tensor, rope: Tensor, attention_masks: Any, positions: Tensor | None = None) -> Any:
    """Runs both halves. A block with experts also returns its router's scores and choices, for `balancing` to take."""
    if block.policy in block.unsplit_policies:  # one kernel then adds attention's output and takes the next norm
        return fused_block.transform(block, *fused_block.attend(block, x, rope, attention_masks, positions))
    return block.second_half(block.first_half(x, rope, attention_masks, positions))


def _first_half(block: Any, *inputs: Any) -> Tensor:
    return _run(block.checkpoints[block.policy][0], block.attend, *inputs)


def _second_half(block: Any, x: Tensor) -> Any:
    return _run(block.checkpoints[block.policy][2 if block.moe_enabled else 1], block.transform, x)


def _run(options: dict[str, Any] | None, half: Callable[..., Any], *inputs: Any) -> Any:
    return half(*inputs) if options is None else checkpoint(half, *inputs, use_reentrant=False, **options)


def _attend(block: Any, x: Tensor, *others: Any) -> Tensor:
    if block.fuses[0]:
        x, attended = fused_block.attend(block, x, *others)
        return x + block.attention.wo(attended)
    return x + block.attention(block.attention_norm(x), *others)


def _transform(block: Any, x: Tensor) -> Any:
    if block.fuses[1]:
        return fused_block.transform(block, x)
    if not block.moe_enabled:
        return x + block.feed_forward(block.ffn_norm(x))
    moe = block.moe
    seen: Seen = []
    if isinstance(moe, LeanMoE):
        return x + moe(block.ffn_norm(x), seen=seen), *seen[0]
    with replaced(moe.router, forward=functools.partial(moe.router.forward, seen=seen)):  # DeepEP's layer
        return x + moe(block.ffn_norm(x)), *seen[0]


def checkpoint_blocks(
    model: Any, config: RunConfig, job: JobConfig, *, op_sac_save_list: set[Any], **more: Any
) -> None:
    """Applies activation checkpointing. It replaces TorchTitan's `apply_ac`, which has one policy for all layers."""
    if not uses_policies(config):
        if config.model.n_moe_layers:
            # FSDP gathers the experts inside a checkpointed block, and marks that for the profiler in one
            # pass but not the other. Selective checkpointing would take the marks for a diverging recomputation.
            profiler = torch.ops.profiler
            SAC_IGNORED_OPS.update(
                (profiler._record_function_enter_new.default, profiler._record_function_exit._RecordFunction)
            )
        external = {operator for operator in ATTENTION_OPS if operator.namespace != "aten"}
        apply_ac(model, job.activation_checkpoint, op_sac_save_list=op_sac_save_list | external, **more)
        return
    frames: Any = torch._C._dynamo.eval_frame
    frames._set_lru_cache(False)  # as `apply_ac` does: recomputing must find the forward pass's graph
    for name, block in model.layers.named_children():
        block.policy = layer_policies(config)[int(name)]
        if block.policy == "full":
            model.layers.register_module(name, checkpoint_wrapper(block, preserve_rng_state=False))


def compile_blocks(model: Any, config: RunConfig, job: JobConfig) -> None:
    """Compiles each block, whole if it can and otherwise in pieces.

    It replaces TorchTitan's `apply_compile`, which allows no graph break and so no kernel that cannot be traced. A
    graph that breaks inside a checkpoint is not compiled at all, so such a block is compiled inside its checkpoints.
    """
    compiled, layout = functools.partial(torch.compile, backend=job.compile.backend), config.parallelism
    one_graph = is_traceable(config, chosen_kernel(config, "attention")) and not fp8.breaks_graph(job)
    for name, wrapped in model.layers.named_children():
        block = getattr(wrapped, "_checkpoint_wrapped_module", wrapped)
        if one_graph and not block.moe_enabled:
            model.layers.register_module(name, compiled(wrapped, fullgraph=True))
            continue
        block.unsplit_policies = ()
        first = "first_half" if one_graph else "attend"
        setattr(block, first, compiled(getattr(block, first)))
        if block.moe_enabled and layout.ep * layout.tp > 1:
            _compile_around_all_to_all(block, compiled)
        else:
            block.transform = compiled(block.transform)
    if layout.tp > 1 and getattr(model, "tok_embeddings", None) is not None:
        model.tok_embeddings.register_forward_hook(_wait_for_collective)


def _compile_around_all_to_all(block: Any, compiled: Callable[..., Any]) -> None:
    """Compiles the pieces of a MoE layer separately, leaving its communication outside compiled code.

    No compiled frame may enclose the tokens' all-to-all or FSDP's hooks on the experts, even with a graph break. AMD
    got NaN gradients from that on MI300X (AMD-AGI/Primus, pull request 962).
    """
    moe = block.moe
    block.ffn_norm = compiled(block.ffn_norm)
    moe.experts.compiled = compiled(moe.experts.compute)
    if moe.shared_experts is not None:
        moe.shared_experts = compiled(moe.shared_experts)
    if isinstance(moe, LeanMoE):
        replace(moe, "route", compiled(moe.route))
        replace(moe, "combine", compiled(moe.combine))


def _wait_for_collective(_: object, __: object, output: Tensor) -> Tensor:
    """Waits for the embedding's collective, by copying its result.

    Compiled code that is given an unfinished collective's result returns a gradient that DTensor cannot take.
    """
    return output.clone()
