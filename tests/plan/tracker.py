"""One rank of a real engine, in a fake process group, under PyTorch's memory tracker.

Run as a program, so that the fake group and the CPU patches stay out of the tests' own process.
"""

import gc
import json
import os
import sys

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed._tools.mem_tracker import MemTracker
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from primus.backends import load_backend
from primus.data.loader import open_loader
from tests.support.configs import settled


class StepTracker(MemTracker):
    """Without its statistics for each module, which allow a module only one pass."""

    def _pre_fw_hook(self, *_): ...
    def _post_fw_hook(self, *_): ...
    def _pre_bw_hook(self, *_): ...
    def _post_bw_hook(self, *_): ...

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if (sent := message(func, args)) is not None:
            self.messages.append(sent)
        return super().__torch_dispatch__(func, types, args, kwargs)


def message(func, args):
    """The operation, the type and the elements of the whole buffer."""
    name = str(func)
    if name.startswith("c10d._allgather_base_"):
        return "all_gather", args[0].dtype, args[0].numel()
    if name.startswith("c10d._reduce_scatter_base_"):
        return "reduce_scatter", args[1].dtype, args[1].numel()
    if name.startswith("c10d.allreduce_"):
        return "all_reduce", args[0][0].dtype, args[0][0].numel()
    if name.startswith("_c10d_functional.all_gather_into_tensor"):
        return "all_gather", args[0].dtype, args[0].numel() * args[1]
    if name.startswith("_c10d_functional.reduce_scatter_tensor"):
        return "reduce_scatter", args[0].dtype, args[0].numel()
    if name.startswith("_c10d_functional.all_to_all_single"):
        return "all_to_all", args[0].dtype, args[0].numel()
    return None


def track(config, rank):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(config.world_size)}
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=config.world_size, pg_options=FakeProcessGroup.Options())
    try:
        engine = load_backend(config).build(config, torch.device("cpu"))
        loader = open_loader(config, engine.data_rank)
        engine.optimizer_state()  # a first step would run without it
        tracker = StepTracker()
        tracker.messages = []
        tracker.track_external(*engine._parts, *engine._trainer.optimizers)
        gc.collect()
        with tracker:
            engine.step(loader.next_step())
        peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
        return {"peak": peak, "messages": [[op, str(dtype)[6:], size] for op, dtype, size in tracker.messages]}
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    for line in json.load(sys.stdin):
        print("tracked", json.dumps([line, track(settled(line), 0)]), flush=True)
