"""Saves a run's state behind the training's back."""

import re
import time
from concurrent.futures import Future, ThreadPoolExecutor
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
from primus.runs.files import write_json
from primus.runs.folder import RunFolder
from primus.worker.world import World

POSITION = "position.json"


class Saver:
    """Training waits only for the copy to host memory, and for the save before, if that is still going."""

    def __init__(self, config: RunConfig, folder: RunFolder, world: World, engine: Engine, loader: Loader) -> None:
        self._config, self._folder, self._world, self._engine, self._loader = (
            config,
            folder,
            world,
            engine,
            loader,
        )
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

    def _write(self, step: int, state: dict[str, Any], position: dict[str, Any], paused_seconds: float) -> None:
        draft, rank = store.draft_dir(self._folder, step), self._world.rank
        try:
            # Copying ahead is for tensors on a GPU, and from this thread would open GPU 0 on every rank.
            dcp.save(
                state, storage_writer=dcp.FileSystemWriter(draft, per_thread_copy_ahead=0), process_group=self._group
            )
            mine = list(draft.glob(f"__{rank}_*"))
            if rank == 0:
                write_json(draft / POSITION, position)
                mine += [draft / ".metadata", draft / POSITION]
            sums = [{path.name: store.checksum(path) for path in mine}] * self._world.size
            dist.all_gather_object(sums, sums[0], group=self._group)
            if rank == 0:
                files = {name: value for each in sums for name, value in each.items()}
                store.publish(self._folder, step, files, self._config.checkpoint.keep)
                announce(self._folder, f"Saved step {step} (training paused for {paused_seconds:.2f} s).")
        except (CheckpointException, OSError) as error:
            whole = [each for each in store.saved_steps(self._folder) if each != step]
            kept = f"Step {whole[-1]}'s checkpoint is intact" if whole else "There is no earlier checkpoint"
            raise RunFailure(
                f"could not save step {step}: {_cause(error)}. {kept}; make room in {self._folder.path} and resume."
            ) from error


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
