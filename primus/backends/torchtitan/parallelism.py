"""The layout of the ranks as TorchTitan's meshes, and the parallelisation of a model over them."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan import blocks, patches
from primus.backends.torchtitan.moe import LeanMoE, divide_experts, use_deepep
from primus.backends.torchtitan.replacements import fuse_output, tie_embeddings, use_ulysses
from primus.config.schema import RunConfig
from primus.kernels.context_parallel import uses_ulysses
from primus.plugins import objective_of
from primus.training.fsdp import reduce_by_plain_sums
from primus.training.lora.frozen import held_whole
from primus.training.patching import replaced
from primus.training.timeouts import use_world_timeout


@dataclasses.dataclass
class Dims(ParallelDims):
    """TorchTitan's degrees of parallelism and their meshes."""

    mixed_precision: bool = False
    """Whether float32 weights are cast for each pass. FSDP does the casting, so it is on even over one rank."""

    @property
    def fsdp_enabled(self) -> bool:
        return super().fsdp_enabled or self.mixed_precision

    @property
    def uses_ddp(self) -> bool:
        return self.dp_replicate_enabled and not self.fsdp_enabled

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return self.fsdp_enabled if name == "fsdp" else super()._mesh_exist(name, degree)


def parallel_dims(job: JobConfig, config: RunConfig) -> Dims:
    """Builds the run's meshes and their process groups. All ranks call it together."""
    degrees = job.parallelism
    dims = Dims(
        dp_replicate=degrees.data_parallel_replicate_degree,
        dp_shard=degrees.data_parallel_shard_degree,
        cp=degrees.context_parallel_degree,
        tp=degrees.tensor_parallel_degree,
        pp=degrees.pipeline_parallel_degree,
        ep=degrees.expert_parallel_degree,
        etp=degrees.expert_tensor_parallel_degree,
        world_size=dist.get_world_size(),
        mixed_precision=job.training.mixed_precision_param != "float32" and not config.has_frozen_weights,
    )
    use_world_timeout(mesh.get_group() for mesh in dims.get_all_one_dimensional_meshes().values())
    return dims


def parallelize(config: RunConfig, part: nn.Module, dims: Dims, job: JobConfig) -> nn.Module:
    """Applies TP, EP, activation checkpointing, compilation and FSDP or DDP to the model or to a pipeline stage."""
    for module in part.modules():
        if isinstance(module, LeanMoE):
            module.tp_mesh = dims.get_optional_mesh("tp")
            module.splits_tokens = dims.ep_enabled and not dims.etp_enabled
    if config.kernels.dispatch == "deepep":
        use_deepep(part, config, dims.get_mesh("ep"))
    part = _parallelize_family(config, part, dims, job)
    if config.train.loss == "fused" or config.generates or objective_of(config).needs_sampling:
        fuse_output(part, config)
    reduce_by_plain_sums(part)
    if config.on_cpu:
        patches.adapt_model(part)
    return part


def _parallelize_family(config: RunConfig, part: Any, dims: Dims, job: JobConfig) -> Any:
    """Calls a family's `parallelize_fn`, with Primus's checkpointing and compilation, and tied embeddings."""
    stock = get_train_spec(config.model.architecture).parallelize_fn
    family = sys.modules[stock.__module__]
    steps: dict[str, Callable[..., None]] = {
        "apply_ac": lambda model, _, **options: blocks.checkpoint_blocks(model, config, job, **options),
        "apply_compile": lambda model, *_: blocks.compile_blocks(model, config, job),
    }
    if uses_ulysses(config):
        steps["apply_cp_to_attention_module"] = use_ulysses
    for block in part.layers.values():
        blocks.split_in_halves(block, config)

    def shard(unit: Any, **options: Any) -> Any:  # EP has replaced the experts' weights by the time of this call
        return fully_shard(unit, ignored_params=held_whole(part, config), **options)

    if config.model.tie_embeddings:
        steps["apply_fsdp"] = functools.partial(_apply_fsdp_tied, family.apply_fsdp, shard)
    with (
        replaced(family.apply_fsdp.__module__, fully_shard=shard),  # first, since `steps` may replace `apply_fsdp`
        replaced(family, **steps),
        replaced(ExpertParallel, _partition_fn=divide_experts),
    ):
        part = stock(part, dims, job)
    if config.model.tie_embeddings:
        tie_embeddings(part)  # TP gives each of the two layers a weight of its own
    return part


def _apply_fsdp_tied(
    apply_fsdp: Callable[..., None], shard: Callable[..., Any], model: Any, mesh: DeviceMesh, **options: Any
) -> None:
    """Applies FSDP with the embedding, the last norm and the output layer in one unit.

    A shared weight must lie in one FSDP unit, and TorchTitan would make two.
    """
    tie_embeddings(model)
    ends = {name: getattr(model, name) for name in ("tok_embeddings", "norm", "output")}
    shard(
        list(ends.values()),
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(options["param_dtype"], options["reduce_dtype"]),
        offload_policy=CPUOffloadPolicy() if options["cpu_offload"] else OffloadPolicy(),
        reshard_after_forward=False,
    )
    model.output.set_gradient_divide_factor(1.0)
    with replaced(model, **dict.fromkeys(ends)):
        apply_fsdp(model, mesh, **options)
