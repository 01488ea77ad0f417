"""The kernel benchmark of `kernels.fused`: the Triton operators are checked, and then whole blocks are timed.

An operator alone would be no fair race, since Inductor fuses its twin with whatever stands beside it.
"""

import functools

import torch

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.kernels import fused
from primus.kernels.benchmark import KernelTiming, median_seconds, missing_library
from primus.kernels.comparison import first_line, forward_and_backward
from primus.kernels.fused.cases import cases, shapes_of
from primus.kernels.fused.check import find_problem
from primus.plugins import backend_of


def time_fused(config: RunConfig, names: list[str], device: torch.device) -> dict[str, KernelTiming]:
    """Checks Triton's operators, and times both candidates if `auto` is left with a choice."""
    if problem := missing_library("triton") or _problem(config, device):
        return {name: KernelTiming(problem=problem if name == "triton" else None) for name in names}
    if len(names) == 1:
        return {"triton": KernelTiming()}
    with torch.random.fork_rng(devices=[] if device.type == "cpu" else [device]):
        return {name: _time_blocks(updated(config, {"kernels.fused": name}), device) for name in names}


def _problem(config: RunConfig, device: torch.device) -> str | None:
    try:
        return find_problem(fused.operators("triton"), cases(shapes_of(config), device))
    except Exception as error:
        return f"it raised {first_line(error)}"


def _time_blocks(config: RunConfig, device: torch.device) -> KernelTiming:
    """Times both passes of one block of each kind, built as the run would build it."""
    seconds = 0.0
    try:
        with torch.compiler.set_stance("default" if config.train.compile else "force_eager"):
            for block in backend_of(config).compiled_blocks(config, device):
                run = functools.partial(forward_and_backward, block.compute, block.inputs, [*block.weights.values()])
                run()
                seconds += median_seconds(run, device)
    except Exception as error:
        return KernelTiming(problem=f"it raised {first_line(error)}")
    finally:
        torch.compiler.reset()  # or these blocks would count against the run's own limit of recompilations
    return KernelTiming(seconds)
