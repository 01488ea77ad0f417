"""TorchTitan's parallelism, with the cases that 0.2.2 gets wrong put right."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import SAC_IGNORED_OPS
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan.compile import compile_blocks
from primus.backends.torchtitan.models import tie_embeddings
from primus.backends.torchtitan.moe import LeanMoE
from primus.config.schema import RunConfig


@dataclasses.dataclass
class Dims(ParallelDims):
    """TorchTitan turns BF16 off under TP or PP without FSDP. FSDP over one rank keeps it on."""

    mixed_precision: bool = False

    @property
    def fsdp_enabled(self) -> bool:
        return super().fsdp_enabled or (self.mixed_precision and (self.tp_enabled or self.pp_enabled))

    @property
    def uses_ddp(self) -> bool:
        return self.dp_replicate_enabled and not self.fsdp_enabled

    def _mesh_exist(self, name: str, degree: int) -> bool:
        return self.fsdp_enabled if name == "fsdp" else super()._mesh_exist(name, degree)


def parallelize(config: RunConfig, part: Any, dims: Dims, job: JobConfig) -> Any:
    shape = config.model
    for module in part.modules():
        if isinstance(module, LeanMoE):
            module.tp_mesh = dims.get_optional_mesh("tp")
            module.splits_tokens = dims.ep_enabled and not dims.etp_enabled

    stock = get_train_spec(shape.family).parallelize_fn
    steps = vars(sys.modules[stock.__module__])
    replaced: dict[str, Callable[..., None]] = {"apply_compile": lambda model, *_: compile_blocks(model, config, job)}
    if shape.n_moe_layers:
        # FSDP gathers the experts inside a checkpointed block, and marks that for the profiler in one
        # pass but not the other. Selective checkpointing would take it for a diverging recomputation.
        profiler = torch.ops.profiler
        SAC_IGNORED_OPS.update(
            (profiler._record_function_enter_new.default, profiler._record_function_exit._RecordFunction)
        )
    if shape.tie_embeddings:
        replaced["apply_fsdp"] = _with_tied_ends(steps["apply_fsdp"])
    with mock.patch.dict(steps, replaced):
        part = stock(part, dims, job)
    if shape.tie_embeddings:
        tie_embeddings(part)  # TP gives each of the two layers a weight of its own
    return part


def _with_tied_ends(apply_fsdp: Callable[..., None]) -> Callable[..., None]:
    """A shared weight must lie in one FSDP unit, and TorchTitan would make two."""

    def apply(model: Any, mesh: DeviceMesh, **options: Any) -> None:
        tie_embeddings(model)
        ends = {name: getattr(model, name) for name in ("tok_embeddings", "norm", "output")}
        fully_shard(
            list(ends.values()),
            mesh=mesh,
            mp_policy=MixedPrecisionPolicy(options["param_dtype"], options["reduce_dtype"]),
            offload_policy=CPUOffloadPolicy() if options["cpu_offload"] else OffloadPolicy(),
            reshard_after_forward=False,
        )
        model.output.set_gradient_divide_factor(1.0)
        with mock.patch.dict(model._modules, dict.fromkeys(ends)):
            apply_fsdp(model, mesh, **options)

    return apply
