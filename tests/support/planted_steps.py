"""Gives a run's steps planted times and a planted lack of memory, by their local batch size."""

from pathlib import Path

from tests.support.forked_ranks import python_path

_HOOK = """
import os, torch
import primus.worker.timing
from primus.training.step import TorchEngine

stock, clock, rank = TorchEngine.step, [0.0], int(os.environ["RANK"])
primus.worker.timing.perf_counter = lambda: clock[0]

def step(engine, batches):
    size = len(batches[0].inputs)
    clock[0] += {seconds}.get(size, [1, 1])[rank]
    if rank == 1 and engine._steps_done + 1 == {too_large}.get(size):
        torch.empty(1 << 60, dtype=torch.uint8)
    return stock(engine, batches)

TorchEngine.step = step
"""


def planted(folder, *, seconds=None, too_large=None):
    """Returns the overrides for a run of two ranks on a CPU.

    `seconds` has each rank's time for a step, as a timing reads it. `too_large` has the step in which rank 1 runs out.
    """
    Path(folder, "planted.py").write_text(_HOOK.format(seconds=seconds or {}, too_large=too_large or {}))
    return f"+env.PYTHONPATH={python_path(folder)} +backend.overrides.experimental.custom_import=planted"
