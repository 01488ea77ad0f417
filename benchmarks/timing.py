"""Times a stock program's steps, and prints what `against_stock` reads."""

import json
import resource
import time
from collections.abc import Callable

import torch


def time_steps(take_step: Callable[[int], object], steps: int, model: torch.nn.Module) -> None:
    on_gpu, timed = next(model.parameters()).is_cuda, []
    for step in range(1, steps + 1):
        started = time.perf_counter()
        take_step(step)
        if on_gpu:
            torch.cuda.synchronize()
        timed.append({"step_seconds": time.perf_counter() - started, "time": time.time()})
    peak = torch.cuda.max_memory_reserved() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    parameters = sum(weight.numel() for weight in model.parameters())
    print(json.dumps({"steps": timed, "peak_memory_gib": peak / 2**30, "parameters": parameters}))
