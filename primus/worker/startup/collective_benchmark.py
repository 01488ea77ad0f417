"""Checks and times FSDP's all-gathers and reductions, by training a small model as wide as the run's with each.

The ranks use their real links, and GEMMs run beside the collectives, since what each way costs those is the point.
"""

import contextlib
import datetime
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.kernels.benchmark import KernelTiming
from primus.kernels.collectives import gathers_in_fp8
from primus.kernels.comparison import TOLERANCES, first_line, relative_error
from primus.plugins import task_of
from primus.training.collectives import Collectives, defer_until_last
from primus.training.fsdp import Meshes, shard_model
from primus.training.tensors import local_shard, seeded_for
from primus.training.timeouts import use_world_timeout

_BLOCKS, _PASSES, _ROUNDS, _MOST_TOKENS = 3, 2, 3, 8192
_MEETING_TIMEOUT = datetime.timedelta(minutes=5)
_meshes_made = itertools.count()


def time_collectives(kind: str, config: RunConfig, names: list[str], device: torch.device) -> dict[str, KernelTiming]:
    """Compares each of those values of `kernels.KIND` with FSDP's own collectives, and times the ones that agree.

    Mirrored ranks have no links to time and no sums to compare, so they take the first that runs.
    """
    plain = updated(config, {"kernels.all_gather": "fsdp", "kernels.reduce_scatter": "fsdp"})
    base, mirrors = config if kind == "reduce_scatter" else plain, task_of(config).mirrors
    timings = {}
    with _mesh_like_the_runs(config, device) as mesh:
        expected, error = None, None
        if not mirrors:
            try:
                expected = _build_step(plain, mesh, device)[0]()
            except torch.OutOfMemoryError as cause:
                error = first_line(cause)
            _meet_after(kind, "fsdp", error)
        if error:
            return dict.fromkeys(names, KernelTiming(problem="its check ran out of memory"))
        for name in names:
            try:
                timings[name] = _check_and_time(updated(base, {f"kernels.{kind}": name}), mesh, device, expected)
                error = None
            except Exception as cause:
                error = first_line(cause)
                timings[name] = KernelTiming(problem=f"it raised {error}")
            if not mirrors:
                _meet_after(kind, name, error)
            gc.collect()  # FSDP's modules are held in cycles
            if mirrors and not timings[name].problem:
                break
    return timings


@contextlib.contextmanager
def _mesh_like_the_runs(config: RunConfig, device: torch.device) -> Iterator[DeviceMesh]:
    """Gives a mesh of the ranks that FSDP will group, and frees its communicators afterwards.

    Its axes have names that no other mesh has, or DTensor's caches could put it in a later mesh's place.
    """
    layout, number = config.parallelism, next(_meshes_made)
    copies, parts = f"copies{number}", f"parts{number}"
    sizes = {"stages": layout.pp, copies: layout.dp_replicate, parts: layout.dp_shard * layout.cp, "rest": layout.tp}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == parts}
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    use_world_timeout(groups := mesh.get_all_groups())
    yield mesh[copies, parts] if copies in sizes else mesh[parts]
    torch.get_device_module(device).synchronize()
    for group in groups:
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)


def _check_and_time(
    config: RunConfig, mesh: DeviceMesh, device: torch.device, expected: list[Tensor] | None
) -> KernelTiming:
    """Takes all rounds whatever their results, since the other ranks do.

    The weights change sign from round to round, which keeps the output and negates the gradients. Memory that is read
    too early then holds the last round's wrong values, and not its right ones.
    """
    synchronize = torch.get_device_module(device).synchronize
    tolerance, seconds, problem = TOLERANCES[getattr(torch, config.precision.dtype)], [], None
    step, model = _build_step(config, mesh, device)
    for number in range(1 + _ROUNDS):  # the first compiles and allocates
        synchronize()
        started = time.perf_counter()
        results = step()
        synchronize()
        seconds.append(time.perf_counter() - started)
        for place, (got, wanted) in enumerate(zip(results, expected or (), strict=False)):
            if not (difference := relative_error(-got if place and number % 2 else got, wanted)) <= tolerance:
                problem = problem or f"its {'gradient' if place else 'output'} is off by {difference:.2g} of FSDP's"
        for weight in model.parameters():
            local_shard(weight).neg_()
    return KernelTiming(problem=problem) if problem else KernelTiming(statistics.median(seconds[1:]))


def _meet_after(kind: str, name: str, error: str | None) -> None:
    """Waits for all ranks to finish with a candidate. A rank that raised an error alone ends the run.

    Its peers are then waiting in a collective that it will never join.
    """
    meeting = dist.all_reduce(torch.zeros(1), async_op=True)
    if error is None:
        meeting.wait()
        return
    try:
        meeting.wait(_MEETING_TIMEOUT)
    except RuntimeError:
        raise RunFailure(
            f"The benchmark of kernels.{kind}={name} failed on only some ranks ({error}). If this node is sound, "
            "kernels.all_gather=fsdp and kernels.reduce_scatter=fsdp leave the benchmark out."
        ) from None


class _Block(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.empty(dim))  # a small weight, which stays in FSDP's buffers
        sizes = ((dim, dim), (dim, 4 * dim), (4 * dim, dim))
        self.layers = nn.Sequential(*(nn.Linear(*each, bias=False) for each in sizes))

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.layers(hidden * self.gain)


def _build_step(config: RunConfig, mesh: DeviceMesh, device: torch.device) -> tuple[Callable[[], list[Tensor]], Any]:
    """Returns a function that takes the small model's passes and gives its output and gradients, and the model."""
    multiple = math.lcm(16, mesh.size(mesh.ndim - 1))
    dim, passes = -(-config.model.dim // multiple) * multiple, min(config.train.grad_accum, _PASSES)
    model = _build_model(config, dim, mesh, device)
    collectives = Collectives([model], config, device)
    with seeded_for(f"inputs of rank {dist.get_rank()}", 0, device):
        shape = (passes, min(4 * dim, _MOST_TOKENS), dim)
        batches = torch.randn(shape, dtype=getattr(torch, config.precision.dtype), device=device)

    def step() -> list[Tensor]:
        model.zero_grad()
        with collectives.unchanged_weights():
            for index, batch in enumerate(batches):
                defer_until_last(model, config, is_last=index == passes - 1)
                with collectives.training_pass(is_last=index == passes - 1):
                    (output := model(batch.detach().requires_grad_())).backward(batch)
        return [output.detach(), *(local_shard(each.grad) for each in model.parameters())]

    return step, model


def _build_model(config: RunConfig, dim: int, mesh: DeviceMesh, device: torch.device) -> Any:
    """Returns the small model under FSDP. Its weights are gathered in FP8 if the run's are."""
    with torch.device("meta"):
        model = nn.Sequential(*(_Block(dim) for _ in range(_BLOCKS)))
    if in_fp8 := gathers_in_fp8(config):
        from torchao import float8

        recipe = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=config.on_cpu)
        float8.convert_to_float8_training(model, config=recipe)
    shard_model(model, model, config, Meshes(mesh, None))
    model.to_empty(device=device)
    with seeded_for(f"shard {mesh.get_local_rank(mesh.ndim - 1)}", 0, device):
        for weight in model.parameters():
            local_shard(weight).normal_(std=weight.size(-1) ** -0.5 if weight.ndim > 1 else 1)
    if in_fp8:
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
    return model
