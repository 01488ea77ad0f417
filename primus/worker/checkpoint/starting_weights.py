"""Loads the weights of `checkpoint.init_from`, or the frozen weights that a LoRA's checkpoint names as its base."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from primus.config.convert import resolved
from primus.config.places import worker_command
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.plugins import task_of
from primus.runs import checkpoints as store
from primus.runs import migrate
from primus.runs.folder import RunFolder
from primus.runs.steps import step_meant
from primus.training.engine import Engine
from primus.training.lora.token_rows import is_of_token_rows
from primus.training.tensors import is_adapter
from primus.weights.base import Base, base_of
from primus.weights.source import INIT_STEP, pretrained_folder
from primus.weights.tensor_names import ROUTING_BIASES
from primus.worker.checkpoint.base_tensors import check_starting_tensors
from primus.worker.checkpoint.index import load_tensors
from primus.worker.rank import Rank
from primus.worker.world import World

_CONVERTED = ".converted-weights"


def start_from_weights(rank: Rank, engine: Engine, *, quietly: bool = False) -> Base | None:
    """Loads the weights of `checkpoint.init_from`. Returns the frozen base if the run trains a LoRA."""
    config, source, base = rank.config, rank.config.checkpoint.init_from or "", None
    if step := starting_step(rank):
        with store.in_use(checkpoint := store.checkpoint_dir(earlier := RunFolder(Path(source)), step)):
            _require_whole(checkpoint, rank.world)
            if base := base_of(checkpoint):
                load_base(rank, engine, base)
            else:
                _load_from_run(rank, engine, earlier, step)
            if store.checkpoint_config(earlier, step).lora.rank:  # otherwise an adapter keeps its initial values
                _load(rank, engine, checkpoint, is_adapter)
    else:
        check_starting_tensors(rank, folder := pretrained_folder(config))
        engine.load_pretrained(folder)
    if not quietly:
        rank.say(f"Starting from the weights of {source}{f' at step {step}' if step else ''}.")
    if not (config.lora.rank and task_of(config).trains):
        return None
    return with_digests(rank, base or Base(source, config.checkpoint.revision, step, ""))


def starting_step(rank: Rank) -> int | None:
    """Returns the step of the run that `checkpoint.init_from` names, or None if it names a model."""
    settings = rank.config.checkpoint
    if isinstance(settings.init_step, int) or not (source := RunFolder(Path(settings.init_from or ""))).holds_run():
        return cast(int | None, settings.init_step)
    # The run has no record of its step, as when its log was lost. A live source may save while the ranks look.
    return rank.world.gather(step_meant(source, None, f"{INIT_STEP}=") if rank.world.rank == 0 else 0)[0]


def with_digests(rank: Rank, base: Base) -> Base:
    """Returns the base with the hashes that show a later change to it. Rank 0 reads its files for that."""
    if base.digests or (base.step and base.fingerprint):
        return base
    hashed = Base.of(rank.config, base.source, base.revision, base.step) if rank.world.rank == 0 else base
    return rank.world.gather(hashed)[0]


def _require_whole(checkpoint: Path, world: World) -> None:
    if not all(world.gather(checkpoint.is_dir())):
        raise RunFailure(f"{checkpoint} was removed after this run was launched. Give another {INIT_STEP}.")
    if damage := _find_damage(checkpoint, world):
        raise RunFailure(f"{checkpoint} is DAMAGED: {damage}. Restore it from a backup, or give another {INIT_STEP}.")


def load_base(rank: Rank, engine: Engine, base: Base) -> None:
    folder, world = base.folder(rank.config), rank.world
    if not base.step:
        engine.load_pretrained(folder)
    elif damage := _find_damage(folder, world):
        raise RunFailure(f"the LoRA's base, {folder}, is damaged: {damage}. Restore it from a backup.")
    else:
        _load_from_run(rank, engine, RunFolder(Path(base.source)), base.step)


def _load_from_run(rank: Rank, engine: Engine, earlier: RunFolder, step: int) -> None:
    """Loads the weights of another run's step, except any adapter."""
    trained = resolved(store.checkpoint_config(earlier, step))
    if trained.backend.name == rank.config.backend.name:
        _load(rank, engine, store.checkpoint_dir(earlier, step), lambda name: not is_adapter(name))
    else:
        _load_through_export(earlier, step, trained, rank, engine)


def _load(rank: Rank, engine: Engine, checkpoint: Path, wanted: Callable[[str], bool]) -> None:
    weights = {f"model.{name}": each for name, each in engine.weights().items() if wanted(name)}
    optional = {*optional_biases(checkpoint, weights), *filter(is_of_token_rows, weights)}  # this run may add tokens
    load_tensors(weights, checkpoint, rank.world, optional=optional)


def optional_biases(checkpoint: Path, names: Iterable[str]) -> set[str]:
    """Returns the routing biases among the tensors' names, if the checkpoint need not have them."""
    biases = {name for name in names if name.endswith(ROUTING_BIASES)}
    run, step = RunFolder(checkpoint.parent.parent), int(checkpoint.name.removeprefix("step-"))
    return biases if biases and migrate.may_lack_routing_biases(store.checkpoint_config(run, step)) else set()


def _load_through_export(earlier: RunFolder, step: int, trained: RunConfig, rank: Rank, engine: Engine) -> None:
    """Loads another backend's run by way of Hugging Face's format, which every backend writes and reads."""
    world, scratch, failure = rank.world, rank.folder.path / _CONVERTED, None
    if world.rank == 0:
        rank.say(f"Converting the weights of backend={trained.backend.name}.")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        # The export gets a separate process, since it sets its backend's library up for a CPU.
        command = worker_command("export", str(earlier.path), str(step), str(scratch), '{"keep_routing_bias": true}')
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
        if done.returncode:
            failure = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
    try:
        if failure := world.gather(failure)[0]:
            raise RunFailure(
                f"could not convert the weights of {earlier.path}: {failure}. "
                "Export that run, and give checkpoint.init_from the export."
            )
        engine.load_pretrained(scratch)
        world.barrier()
    finally:
        if world.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def newest_whole(source: RunFolder, rank: Rank) -> tuple[int, list[int]]:
    """Returns the newest intact step, or 0 if nothing was ever saved, and the damaged steps after it."""
    world, damaged = rank.world, list[int]()
    for step in reversed(world.gather(source.saved_steps() if world.rank == 0 else [])[0]):
        path = store.checkpoint_dir(source, step)
        if (damage := _find_damage(path, world)) is None:
            return step, damaged
        damaged.append(step)
        rank.say(f"The checkpoint {path} is DAMAGED: {damage}. Trying the one before.", "warning")
    if damaged:
        raise RunFailure(
            f"every checkpoint in {source.checkpoints} is damaged. Restore one from a backup, "
            "or move them away to start again from step 1."
        )
    return 0, []


def _find_damage(checkpoint: Path, world: World) -> str | None:
    """Returns what is wrong with a checkpoint, or None. Each rank checks a part of its files.

    If there is no manifest, every rank reports that.
    """
    parts: list[store.Checksums | None] = [None] * world.size
    if world.rank == 0 and (files := store.listed_files(checkpoint)):
        listed = list(files.items())
        parts = [dict(listed[rank :: world.size]) for rank in range(world.size)]
    return next(filter(None, world.gather(store.find_damage(checkpoint, world.scatter(parts)))), None)
