"""Asynchronous checkpoints, and loading them under any layout."""

import contextlib
import errno
import itertools
import json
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

from primus.config.convert import resolved
from primus.config.differences import differences
from primus.data.loaders.base import Loader
from primus.data.loaders.prefetch import Prefetcher
from primus.errors import Refusal, RunFailure
from primus.hardware.host import GIB, host_memory_gib
from primus.io.files import write_atomically, write_json
from primus.runs import checkpoints as store
from primus.runs import migrate
from primus.runs.events import announce
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.retention import prune
from primus.training.engine import Engine
from primus.training.tensors import is_adapter
from primus.weights.base import Base, base_of
from primus.worker.checkpoint.best import Best
from primus.worker.checkpoint.index import load_tensors
from primus.worker.checkpoint.starting_weights import (
    load_base,
    newest_whole,
    optional_biases,
    start_from_weights,
    with_digests,
)
from primus.worker.monitor.health import Watch
from primus.worker.rank import Rank
from primus.worker.world import World

_FULL = ("the disk is full", *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
_PINNED_SHARE = 0.25
"""Of the host's memory, that a node's state may take to be pinned. torch rounds each tensor up to a power of two."""


class Saver:
    """Training waits only for the copy to host memory, and for the save before, if that is still going."""

    def __init__(
        self, rank: Rank, engine: Engine, loader: Loader, description: Mapping[str, bytes], best: Best
    ) -> None:
        """`description` is the files that say what the weights are, by their paths in a checkpoint."""
        self._config, self._folder, self._world = rank.config, rank.folder, rank.world
        self._engine, self._loader, self._description, self._best = engine, loader, description, best
        self._group = rank.world.star  # not the training's, whose collectives run at the same time
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future[None] | None = None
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
        watch.note_save(step, self._config.health, is_last=step == self._config.train.steps)
        position[store.HEALTH] = watch.as_json()
        spared, paused_seconds = {*self._best.steps, watch.healthy_step or 0}, time.perf_counter() - started
        self._pending = self._thread.submit(self._write, step, state, position, spared, paused_seconds)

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
        dist.barrier(self._group)  # a rank that exits takes the others with it, so none may before the renaming

    def _describe(self, draft: Path, position: dict[str, Any]) -> list[Path]:
        write_json(draft / store.POSITION, position)
        for name, content in self._description.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(draft / name, content)
        return [draft / name for name in (".metadata", store.POSITION, *self._description)]


def saved_state(engine: Engine, adapter_only: bool = False) -> dict[str, torch.Tensor]:
    weights = {name: each for name, each in engine.weights().items() if is_adapter(name) or not adapter_only}
    parts = {"model": weights, "optimizer": engine.optimizer_state()}
    return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}


def _pinned_buffers(state: Mapping[str, torch.Tensor], ranks_here: int) -> dict[str, torch.Tensor]:
    """Every save reuses them. There are none where the host has too little room, which only makes a save slower."""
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


def restore(rank: Rank, engine: Engine, loader: Prefetcher) -> tuple[int, Base | None, Watch]:
    """Loads the newest whole checkpoint, or else `checkpoint.init_from`.

    Returns the steps done, and the base if checkpoints hold an adapter alone. A run keeps the form it began with.
    """
    folder, branch = rank.folder, rank.config.branch
    if rank.world.rank == 0:
        store.remove_drafts(folder)
    step = _newest(rank)
    if not step:
        if branch.parent:
            raise RunFailure(f"{folder.checkpoints} is empty. Branch from step {branch.step} of {branch.parent} again.")
        base = start_from_weights(rank, engine) if rank.config.checkpoint.init_from else None
        engine.resume_at(0)
        return 0, base, Watch()
    position = _position(folder, step)
    oldest = min(folder.saved_steps())
    watch = Watch(**migrate.upgrade_health(position.get(store.HEALTH, {}), oldest))
    if step == branch.step:
        watch = Watch().with_steps_of(watch if _carry_over(rank, loader, position) else Watch())
        watch.healthy_step = oldest  # the parent's healthy checkpoint is not in this folder
    else:
        _seek(loader, position, folder, step, rank.world)
    if base := base_of(store.checkpoint_dir(folder, step)):
        load_base(rank, engine, base)
        base = with_digests(rank, base)
    _load(rank, engine, step)
    rank.say(f"Branched from step {step} of {branch.parent}." if step == branch.step else f"Resumed from step {step}.")
    return step, base, watch


def roll_back(rank: Rank, engine: Engine) -> tuple[int, Watch]:
    """To the newest whole checkpoint, with the data left where it is."""
    _load(rank, engine, step := _newest(rank))
    return step, Watch(
        **_position(rank.folder, step).get(store.HEALTH, {})
    ) if step != rank.config.branch.step else Watch()


def _newest(rank: Rank) -> int:
    step, damaged = newest_whole(rank.folder, rank)
    for each in damaged if rank.world.rank == 0 else ():
        rank.say(f"Step {each} is kept as {store.set_aside(rank.folder, each)}.", "warning")
    return step


def _position(folder: RunFolder, step: int) -> dict[str, Any]:
    return store.read_position(store.checkpoint_dir(folder, step))


def _load(rank: Rank, engine: Engine, step: int) -> None:
    """On another number of ranks there is no random state that is this rank's, and it keeps its seeded one."""
    path, random = store.checkpoint_dir(rank.folder, step), random_state(rank.world)
    state = saved_state(engine, base_of(path) is not None) | random
    for name in (
        load_tensors(state, path, rank.world, optional={*random, *optional_biases(path, state)}) & random.keys()
    ):
        (torch.set_rng_state if name.endswith(".cpu") else torch.cuda.set_rng_state)(random[name])
    engine.resume_at(step)


def _seek(loader: Loader, position: dict[str, Any], folder: RunFolder, step: int, world: World) -> None:
    """Data that only the ranks can tell from the checkpoint's leaves the run with the config that it had."""
    refusal = None
    try:
        loader.seek(position)
    except Refusal as error:
        refusal = str(error)
    if refusal := next(filter(None, world.gather(refusal)), None):
        if world.rank == 0:
            folder.write_config(store.checkpoint_config(folder, step))
        world.barrier()
        raise Refusal(refusal)


def _carry_over(rank: Rank, loader: Prefetcher, position: dict[str, Any]) -> bool:
    """Gives a branch its place in the data. Returns whether its losses should be like its parent's."""
    config, beginning, notes = rank.config, loader.position(), []
    parent = resolved(store.checkpoint_config(rank.folder, config.branch.step))
    with contextlib.suppress(Refusal):
        notes = loader.carry_over(position, parent)
    if not all(rank.world.gather(bool(notes))):
        loader.seek(beginning)
        rank.say("The parent's place does not fit this data or its order, so it starts from its beginning.", "warning")
        return False
    for note in notes:
        rank.say(note)
    is_same_data = position.get("identity") == json.loads(json.dumps(beginning.get("identity")))
    return is_same_data and not differences(parent, config, ["train.global_batch_size"])
