"""Times a stock program's steps, and prints what `against_stock` reads."""

import json
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from primus.config import keys
from primus.config.convert import from_flat, resolved
from primus.config.schema import RunConfig
from primus.worker.monitor.profiling import profiled

Program = tuple[Callable[[int], object], Any]
"""A function that takes the step of a given number, and the model."""


def time_steps(build: Callable[[RunConfig], Program]) -> None:
    """Times the steps of the config that the process has as its argument, in JSON.

    With `task=measure` the other ranks are mirrored, as Primus's are.
    """
    config = resolved(from_flat(keys.flatten(json.loads(sys.argv[1]))))
    if config.task == "measure":
        from primus.tasks.measure.mirror import join_mirror

        join_mirror(config.world_size)
    take_step, model = build(config)
    device, timed = next(model.parameters()).device, []
    for step in range(1, config.train.steps + 1):
        stem = config.folder / "profile" / f"step-{step}-rank0"
        with profiled(stem if step in config.profile.listed_steps else None, device):
            started = time.perf_counter()
            take_step(step)
            torch.get_device_module(device).synchronize()
            timed.append({"step_seconds": time.perf_counter() - started, "time": time.time()})
    print_timings(timed, model)


def print_timings(timed: list[dict[str, float]], model: Any) -> None:
    on_gpu = next(model.parameters()).device.type == "cuda"
    peak = torch.cuda.max_memory_reserved() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    parameters = sum(weight.numel() for weight in model.parameters())
    print(json.dumps({"steps": timed, "peak_memory_gib": peak / 2**30, "parameters": parameters}))
