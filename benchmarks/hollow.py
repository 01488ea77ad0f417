"""Counts one whole training step on the hollow software GPU, as rank 0 among mirrored ranks.

`count_step` starts this module in a process of its own, since Primus and the stock programs patch the same libraries.
"""

import gc
import importlib
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from benchmarks.shapes import STOCK_PROGRAMS
from primus import api
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.hardware.environment import rank_variables
from tests.support.softgpu.counts import Counts, take_counts
from tests.support.softgpu.machine import ROOT, Machine

_BLOCK = re.compile(r"(.+\.)?(layers|blocks)\.\d+")


@dataclass(frozen=True)
class Step:
    counts: Counts
    kept_bytes: list[int]
    """How far the allocated memory grew from the start of each block's forward pass to the start of the next's."""

    def to_json(self) -> str:
        return json.dumps([self.counts.to_json(), self.kept_bytes])

    @classmethod
    def from_json(cls, text: str) -> "Step":
        counts, kept_bytes = json.loads(text)
        return cls(Counts.from_json(counts), kept_bytes)


def config_of(line: str) -> RunConfig:
    """Returns the config of a command that names its `hw`. Its kernels are PyTorch's, since nothing benchmarks them."""
    return api.plan([*line.split(), "task=plan"]).config


def variables_for(line: str) -> dict[str, str]:
    """Returns the environment of that command's rank 0, on a hollow card."""
    config = config_of(line)
    identity = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(config.world_size)}
    needs_turbo = config.kernels.dispatch == "deepep" or config.kernels.grouped_mm.startswith("turbo")
    needs_turbo |= config.precision.scaling == "mx"
    machine = Machine(config.hw.name, config.gpus_per_node, hollow=True, libraries=needs_turbo)
    return machine.environment(os.environ | rank_variables(config, os.environ) | identity)


def count_step(line: str, side: str = "Primus") -> Step:
    """Counts one step of a command on a hollow GPU. `side` is `Primus` or `stock`."""
    command = [sys.executable, "-m", "benchmarks.hollow", line, side]
    done = subprocess.run(command, cwd=ROOT, env=variables_for(line), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{side}'s step of `{line}` failed on the hollow device:\n{done.stderr[-6000:]}")
    return Step.from_json(done.stdout.splitlines()[-1])


def count_step_here(line: str, side: str) -> Step:
    """Counts the second step, since the first compiles and makes the optimizer's state."""
    import torch

    from primus.tasks.measure.mirror import join_mirror

    gc.disable()  # as in training
    with tempfile.TemporaryDirectory() as scratch:
        config = updated(config_of(line), {"run.dir": scratch})
        join_mirror(config.world_size)
        take_step, model = _build_primus(config) if side == "Primus" else _build_stock(config)
        allocated: list[int] = []
        for name, block in model.named_modules():
            if _BLOCK.fullmatch(name):
                block.register_forward_pre_hook(lambda *_: allocated.append(torch.cuda.memory_allocated()))
        take_step(2)  # stock TorchTitan logs its step 1, which waits for the device
        gc.collect()
        take_counts()
        allocated.clear()
        take_step(3)
    starts = allocated[: config.model.n_layers]
    return Step(take_counts(), [after - before for before, after in itertools.pairwise(starts)])


def _build_primus(config: RunConfig) -> tuple[Any, Any]:
    import torch

    from primus.data.base import open_loader
    from primus.plugins import backend_of
    from primus.tasks.measure.steps import within_own_vocabulary

    engine: Any = backend_of(config).build(config, torch.device("cuda", 0))
    loader = open_loader(config, engine.data_rank)
    model = engine._stage if config.backend.name == "megatron" else engine._parts[0]
    return lambda _: engine.step(within_own_vocabulary(config, loader.next_step())), model


def _build_stock(config: RunConfig) -> tuple[Any, Any]:
    return importlib.import_module(f"benchmarks.{STOCK_PROGRAMS[config.backend.name]}").build(config)


if __name__ == "__main__":
    print(count_step_here(*sys.argv[1:]).to_json())
