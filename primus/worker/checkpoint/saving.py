"""Saves checkpoints in the background."""

import contextlib
import errno
import itertools
import os
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from primus.data.loaders.base import Loader
from primus.errors import RunFailure
from primus.hardware.host import GIB, host_memory_gib
from primus.io.files import Record, write_atomically, write_json
from primus.runs import checkpoints as store
from primus.runs.events import announce
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.retention import prune
from primus.training.engine import Engine
from primus.worker.checkpoint.best import Best
from primus.worker.checkpoint.state import random_state, saved_state
from primus.worker.monitor.health import Watch
from primus.worker.rank import Rank

_FULL = ("the disk is full", *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_PINNED_SHARE = 0.25
"""The largest fraction of the host's memory that a node's state may pin.

It is low because torch rounds each pinned tensor up to a power of two.
"""


class Saver:
    """Writes checkpoints in a thread.

    Training waits only for the copy to host memory, and for the previous save if that is still being written.
    """

    def __init__(
        self,
        rank: Rank,
        engine: Engine,
        loader: Loader,
        description: Mapping[str, bytes],
        best: Best,
        counts: Callable[[int], Record],
    ) -> None:
        """Takes as `description` the files that describe the weights, by their paths in a checkpoint.

        `counts` returns what a step's position holds beside the loader's own. All ranks call it together.
        """
        self._config, self._folder, self._world = rank.config, rank.folder, rank.world
        self._engine, self._loader, self._description, self._best = engine, loader, description, best
        self._counts = counts
        self._group = rank.world.star  # a group apart from training's, whose collectives run at the same time
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._pending_step, self._callbacks = 0, rank.recorder.callbacks
        self._pinned: dict[str, torch.Tensor] | None = None

    def save(self, step: int, watch: Watch) -> None:
        self.wait()
        started = time.perf_counter()
        live = saved_state(self._engine, store.FROZEN in self._description) | random_state(self._world)
        if self._pinned is None:
            self._pinned = _pinned_buffers(live, self._config.gpus_per_node)
        state = {name: _on_host(tensor, self._pinned.get(name)) for name, tensor in live.items()}
        self._world.synchronize()
        position = {key: value for each in self._world.collect(self._loader.position()) for key, value in each.items()}
        position |= self._counts(step)
        watch.note_save(step, self._config.health, is_last=step == self._config.train.steps)
        position[store.HEALTH] = watch.as_json()
        spared, paused_seconds = {*self._best.steps, watch.healthy_step or 0}, time.perf_counter() - started
        self._pending_step = step
        self._pending = self._thread.submit(self._write, step, state, position, spared, paused_seconds)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Waits for any save in flight, and then tells the callbacks of its checkpoint."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
            path = store.checkpoint_dir(self._folder, self._pending_step)
            self._callbacks.checkpoint_saved(self._pending_step, path)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Lets a save in flight finish if a step has failed, since that save holds an earlier, sound step."""
        if failure:
            with contextlib.suppress(Exception):
                self.wait()

    def _write(
        self, step: int, state: dict[str, Any], position: dict[str, Any], spared: set[int], paused_seconds: float
    ) -> None:
        folder = RunFolder(self._folder.handle) if isinstance(self._folder, FollowedFolder) else self._folder
        draft, rank = store.draft_dir(folder, step), self._world.rank
        try:
            # Copying ahead is for tensors on a GPU, and from this thread would open GPU 0 on every rank.
            writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            # Without replicas, what several ranks hold is small. Spread out, it would have each rank open every file.
            planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=self._config.parallelism.dp_replicate == 1)
            dcp.save(state, storage_writer=writer, planner=planner, process_group=self._group)
            # Listing the folder would take as long as there are ranks.
            written = itertools.takewhile(Path.exists, (draft / f"__{rank}_{n}.distcp" for n in itertools.count()))
            mine = [*written, *(self._describe(draft, position) if rank == 0 else ())]
            sums = self._world.collect({str(path.relative_to(draft)): store.checksum(path) for path in mine})
            if rank == 0:
                files = {name: value for each in sums for name, value in each.items()}
                store.publish(folder, step, files, is_milestone=self._config.checkpoint.is_milestone(step))
                prune(folder, step, self._config.checkpoint.keep, spared)
                announce(folder, f"Saved step {step} (training paused for {paused_seconds:.2f} s).")
        except (CheckpointException, OSError) as error:
            whole = [each for each in folder.saved_steps() if each != step]
            kept = f"Step {whole[-1]}'s checkpoint is intact" if whole else "There is no earlier checkpoint"
            cause = _cause(error)
            fix = "make room in" if cause.startswith(_FULL) else "check"
            raise RunFailure(
                f"could not save step {step}: {cause}. {kept}; {fix} {self._folder.path} and resume."
            ) from error
        dist.barrier(self._group)  # a rank that exits ends the others, so none may exit before the renaming

    def _describe(self, draft: Path, position: dict[str, Any]) -> list[Path]:
        write_json(draft / store.POSITION, position)
        for name, content in self._description.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(draft / name, content)
        return [draft / name for name in (".metadata", store.POSITION, *self._description)]


def _pinned_buffers(state: Mapping[str, torch.Tensor], ranks_here: int) -> dict[str, torch.Tensor]:
    """Allocates pinned host memory for the state, which every save reuses.

    It returns no buffers if the host has too little room, which only makes a save slower.
    """
    shards = {name: each.to_local() if isinstance(each, DTensor) else each for name, each in state.items()}
    shards = {name: each for name, each in shards.items() if each.is_cuda and type(each) is torch.Tensor}
    if ranks_here * sum(each.nbytes for each in shards.values()) > _PINNED_SHARE * host_memory_gib() * GIB:
        return {}
    try:
        return {name: torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for name, each in shards.items()}
    except RuntimeError:
        return {}


def _on_host(tensor: torch.Tensor, pinned: torch.Tensor | None) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        # `from_local` would move the copy back to the mesh's device.
        return DTensor(_on_host(tensor.to_local(), pinned), tensor._spec, requires_grad=False)
    return tensor.to("cpu", copy=True) if pinned is None else pinned.copy_(tensor, non_blocking=True)


def _cause(error: BaseException) -> str:
    """Returns the operating system's message for a failed save, if there is one.

    torch buries that message in a traceback from whichever rank failed.
    """
    if isinstance(error, OSError):
        return error.strerror or str(error)
    found = re.search(r"\[Errno \d+\] ([^\n:]+)", str(error))
    return found[1] if found else f"the disk is full or failing ({str(error).strip().splitlines()[-1]})"
