"""Lists the private names of torch that Primus uses, so that a release that lacks one fails at start-up."""

import pkgutil

import torch

from primus.config.schema import RunConfig
from primus.errors import RunFailure

CHECKED_RELEASES = "2.11 to 2.16"
PRIVATE_API = {
    "training": (
        "torch._foreach_mul_",
        "torch._scaled_mm",
        "torch._higher_order_ops:inductor_compiled_code",
        "torch._inductor.config:emulate_precision_casts",
        "torch.distributed.distributed_c10d:_get_default_group",
        "torch.distributed.distributed_c10d:_set_pg_timeout",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroupGloo._Options._timeout",
        "torch.distributed.tensor:DTensor._local_tensor",
        "torch.distributed.tensor:DTensor._spec",
        "torch:ops._c10d_functional.reduce_scatter_tensor.default",
        "torch:ops.aten._scaled_mm.default",
        "torch:ops.aten._scaled_dot_product_fused_attention_overrideable.default",
    ),
    "train.compile=true": (
        "torch._dynamo:mark_dynamic",
        "torch._dynamo:maybe_mark_dynamic",
        "torch._inductor.config:compile_threads",
        "torch._inductor.config:unsafe_marked_cacheable_functions",
        "torch.nn.attention:_backend_from_string",
        "torch.nn.attention:_sdpa_kernel",
    ),
    "train.loss=fused": (
        "torch._C._autograd:_get_current_graph_task_keep_graph",
        "torch._C:_FunctionBase.maybe_clear_saved_tensors",
    ),
    "a LoRA": (
        "torch._dynamo.config:skip_fwd_side_effects_in_bwd_under_checkpoint",
        "torch.utils._pytree:tree_map_only",
        "torch:Tensor._make_wrapper_subclass",
    ),
    "packed conversations": (
        "torch:Tensor._version",
        "torch:ops.aten._flash_attention_backward",
        "torch:ops.aten._flash_attention_forward",
        "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
        "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    ),
    "optimizer.algorithm=muon": (
        "torch._foreach_add_",
        "torch.distributed.tensor:DTensor.__create_chunk_list__",
        "torch.distributed.tensor:DTensor.__get_tensor_shard__",
    ),
    "kernels.all_gather=copy_engines": (
        "torch.distributed._symmetric_memory:get_mem_pool",
        "torch.distributed._symmetric_memory:rendezvous",
        "torch.distributed._symmetric_memory:set_backend",
    ),
    "data.group_by_length": ("torch._dynamo.config:automatic_dynamic_shapes", "torch._dynamo.config:recompile_limit"),
    "profile.steps": ("torch.cuda.memory:_dump_snapshot", "torch.cuda.memory:_record_memory_history"),
    "task=measure": (
        "torch._C._distributed_c10d:FakeProcessGroup.Options._timeout",
        "torch._C._distributed_c10d:FakeProcessGroup._create_internal",
        "torch._C._distributed_c10d:_create_work_from_future",
        "torch.distributed:ProcessGroup.unbox",
        "torch.distributed:Work.boxed",
    ),
    "backend=torchtitan": (
        "torch._C._dynamo.eval_frame:_set_lru_cache",
        "torch._grouped_mm",
        "torch._utils:_get_available_device_type",
        "torch.distributed._functional_collectives:AsyncCollectiveTensor.trigger_wait",
        "torch.distributed._functional_collectives:all_to_all_single",
        "torch.distributed._functional_collectives:all_to_all_single_autograd",
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:checkpoint_wrapper",
        "torch:ops.profiler._record_function_enter_new.default",
        "torch:ops.profiler._record_function_exit._RecordFunction",
        "torch.utils.checkpoint:SAC_IGNORED_OPS",
    ),
    "backend=megatron": ("torch:Tensor._make_wrapper_subclass",),
    "backend=transformers": (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:checkpoint_wrapper",
        "torch.distributed.device_mesh:DeviceMesh._flatten",
        "torch.utils._pytree:tree_map",
        "torch.utils._pytree:tree_map_only",
    ),
    "backend=diffusion": (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:checkpoint_wrapper",
        "torch.distributed.device_mesh:DeviceMesh._flatten",
    ),
}
"""The private names in the form that `pkgutil.resolve_name` takes, by the feature that needs them."""


def require_private_api(config: RunConfig) -> None:
    """Fails the run if this torch lacks a private name that the run needs."""
    needed = {
        "training": True,
        "train.compile=true": config.train.compile,
        "train.loss=fused": config.train.loss == "fused" and config.unit == "tokens",
        "a LoRA": config.lora.rank and config.unit == "tokens",
        "packed conversations": config.isolates_documents,
        "data.group_by_length": config.data.group_by_length,
        "profile.steps": config.profile.steps,
        f"optimizer.algorithm={config.optimizer.algorithm}": True,
        f"kernels.all_gather={config.kernels.all_gather}": True,
        f"task={config.task}": True,
        f"backend={config.backend.name}": True,
    }
    for use in filter(needed.get, PRIVATE_API):
        if gone := [name.replace(":", ".") for name in PRIVATE_API[use] if not exists(name)]:
            raise RunFailure(
                f"torch {torch.__version__} has no {', '.join(gone)}, which Primus needs for {use}. "
                f"Use torch {CHECKED_RELEASES}, or a newer Primus."
            )


def exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True
