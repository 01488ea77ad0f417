"""Asynchronous checkpoints."""

import contextlib
import errno
import os
import re
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from primus.backends.protocol import Engine
from primus.config.schema import RunConfig
from primus.data.protocol import Loader
from primus.errors import RunFailure
from primus.runs import checkpoints as store
from primus.runs.events import announce
from primus.runs.files import write_atomically, write_json
from primus.runs.folder import FollowedFolder, RunFolder
from primus.worker.world import World

_FULL = ("the disk is full", *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))


class Saver:
    """Training waits only for the copy to host memory, and for the save before, if that is still going."""

    def __init__(
        self,
        config: RunConfig,
        folder: RunFolder,
        world: World,
        engine: Engine,
        loader: Loader,
        description: Mapping[str, bytes] | None = None,
    ) -> None:
        """`description` is the files that say what the weights are, by their paths in a checkpoint."""
        self._config, self._folder, self._world = config, folder, world
        self._engine, self._loader, self._description = engine, loader, description or {}
        # Its own group, since its collectives run at the same time as the training's.
        self._group = dist.new_group(backend="gloo", timeout=world.timeout)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None

    def save(self, step: int) -> None:
        self.wait()
        started = time.perf_counter()
        state = {
            name: _on_host(tensor) for name, tensor in (saved_state(self._engine) | random_state(self._world)).items()
        }
        position = {key: value for each in self._world.gather(self._loader.position()) for key, value in each.items()}
        self._pending = self._thread.submit(self._write, step, state, position, time.perf_counter() - started)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """A step that fails lets the save in flight finish, since that is of a step before it."""
        if failure:
            with contextlib.suppress(Exception):
                self.wait()

    def _write(self, step: int, state: dict[str, Any], position: dict[str, Any], paused_seconds: float) -> None:
        folder = RunFolder(self._folder.handle) if isinstance(self._folder, FollowedFolder) else self._folder
        draft, rank = store.draft_dir(folder, step), self._world.rank
        try:
            # Copying ahead is for tensors on a GPU, and from this thread would open GPU 0 on every rank.
            dcp.save(
                state, storage_writer=dcp.FileSystemWriter(draft, per_thread_copy_ahead=0), process_group=self._group
            )
            mine = [*draft.glob(f"__{rank}_*"), *(self._describe(draft, position) if rank == 0 else ())]
            sums = [{str(path.relative_to(draft)): store.checksum(path) for path in mine}] * self._world.size
            dist.all_gather_object(sums, sums[0], group=self._group)
            if rank == 0:
                files = {name: value for each in sums for name, value in each.items()}
                store.publish(folder, step, files, self._config.checkpoint.keep)
                announce(folder, f"Saved step {step} (training paused for {paused_seconds:.2f} s).")
        except (CheckpointException, OSError) as error:
            whole = [each for each in store.saved_steps(folder) if each != step]
            kept = f"Step {whole[-1]}'s checkpoint is intact" if whole else "There is no earlier checkpoint"
            cause = _cause(error)
            fix = "make room in" if cause.startswith(_FULL) else "check"
            raise RunFailure(
                f"could not save step {step}: {cause}. {kept}; {fix} {self._folder.path} and resume."
            ) from error
        dist.barrier(self._group)  # a rank that exits takes the others with it, so none may before the renaming

    def _describe(self, draft: Path, position: dict[str, Any]) -> list[Path]:
        write_json(draft / store.POSITION, position)
        for name, content in self._description.items():
            (draft / name).parent.mkdir(exist_ok=True)
            write_atomically(draft / name, content)
        return [draft / name for name in (".metadata", store.POSITION, *self._description)]


def saved_state(engine: Engine) -> dict[str, torch.Tensor]:
    parts = {"model": engine.weights(), "optimizer": engine.optimizer_state()}
    return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, DTensor):
        # `from_local` would move the copy back to the mesh's device.
        return DTensor(_on_host(tensor.to_local()), tensor._spec, requires_grad=False)
    return tensor.to("cpu", copy=True)


def random_state(world: World) -> dict[str, torch.Tensor]:
    name = f"random.{world.rank}_of_{world.size}"
    states = {f"{name}.cpu": torch.get_rng_state()}
    if world.device.type == "cuda":
        states[f"{name}.cuda"] = torch.cuda.get_rng_state(world.device)
    return states


def _cause(error: BaseException) -> str:
    """The system's words where there are any. torch buries them in a traceback from whichever rank failed."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    found = re.search(r"\[Errno \d+\] ([^\n:]+)", str(error))
    return found[1] if found else f"the disk is full or failing ({str(error).strip().splitlines()[-1]})"
