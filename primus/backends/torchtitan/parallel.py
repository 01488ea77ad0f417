"""TorchTitan's parallelism and compilation, with the cases that 0.2.2 gets wrong put right."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.utils.checkpoint import SAC_IGNORED_OPS
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.models.moe import moe as titan_moe
from torchtitan.protocols.train_spec import get_train_spec

from primus.backends.torchtitan.description import TURBO_MXFP8
from primus.backends.torchtitan.layers import LeanMoE, chosen, run_experts
from primus.backends.torchtitan.models import tie_embeddings
from primus.config.schema import RunConfig
from primus.kernels.catalog import is_traceable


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


def compile_blocks(model: Any, config: RunConfig, job: JobConfig) -> None:
    backend, layout = job.compile.backend, config.parallelism
    one_graph = is_traceable(chosen(config, "attention")) and TURBO_MXFP8 not in job.model.converters
    spreads_experts = config.model.n_moe_layers and layout.ep * layout.tp > 1
    for name, block in model.layers.named_children():
        # Inside the checkpoint, since a graph that breaks within one is not compiled at all.
        inner, has_experts = getattr(block, "_checkpoint_wrapped_module", block), getattr(block, "moe_enabled", False)
        if has_experts and spreads_experts:
            _compile_around_the_exchange(inner, backend)
        elif has_experts or not one_graph:
            inner.forward = torch.compile(inner.forward, backend=backend)
        else:
            model.layers.register_module(name, torch.compile(block, backend=backend, fullgraph=True))
    if spreads_experts:
        _compile_experts(config, backend)
    if layout.tp > 1 and getattr(model, "tok_embeddings", None) is not None:
        model.tok_embeddings.register_forward_hook(_wait_for_collective)


def _wait_for_collective(_: object, __: object, output: Tensor) -> Tensor:
    """Compiled code that is given an unfinished collective's result returns a gradient that DTensor cannot take."""
    return output.clone()


def _compile_around_the_exchange(block: Any, backend: str) -> None:
    """No compiled frame may enclose the exchange of tokens or FSDP's hooks on the experts, even with a graph break.

    AMD got NaN gradients from that on MI300X (AMD-AGI/Primus, pull request 962).
    """
    for name in ("attention_norm", "attention", "ffn_norm"):
        block.register_module(name, torch.compile(getattr(block, name), backend=backend))
    block.moe.route = torch.compile(block.moe.route, backend=backend)
    block.moe.combine = torch.compile(block.moe.combine, backend=backend)


def _compile_experts(config: RunConfig, backend: str) -> None:
    compiled = torch.compile(run_experts(config), backend=backend)

    def run(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, counts: Tensor) -> Tensor:
        if config.parallelism.ep > 1:
            torch._dynamo.mark_dynamic(x, 0)  # each step brings another number of tokens
        return compiled(w1, w2, w3, x, counts)

    titan_moe._run_experts_for_loop = titan_moe._run_experts_grouped_mm = run
