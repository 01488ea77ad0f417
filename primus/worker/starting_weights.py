"""Gives an engine the weights of `checkpoint.init_from`, or those that a LoRA's checkpoint names as its base."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from primus.backends import Engine
from primus.backends.tensors import is_adapter
from primus.config.convert import resolved
from primus.config.places import worker_command
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.plugins import task_of
from primus.runs import checkpoints as store
from primus.runs.folder import RunFolder
from primus.weights.base import Base, base_of
from primus.weights.hf_config import has_expert_bias
from primus.weights.source import pretrained_folder
from primus.worker.checkpoint_index import load_tensors
from primus.worker.rank import Rank
from primus.worker.world import World

_CONVERTED = ".converted-weights"


def start_from_weights(rank: Rank, engine: Engine, *, quietly: bool = False) -> Base | None:
    """Returns where the frozen weights are, if the run has a LoRA."""
    config, source = rank.config, rank.config.checkpoint.init_from or ""
    base, step = None, None
    if (earlier := RunFolder(Path(source))).holds_run():
        with contextlib.ExitStack() as held:  # that run may be live
            for each in earlier.saved_steps() if rank.world.rank == 0 else ():
                held.enter_context(store.in_use(store.checkpoint_dir(earlier, each)))
            step, _ = newest_whole(earlier, rank)
            held.enter_context(store.in_use(checkpoint := store.checkpoint_dir(earlier, step)))
            if base := base_of(checkpoint):
                load_base(rank, engine, base)
            else:
                _load_from_run(rank, engine, earlier, step)
                _keep_for_adapter(rank, earlier, step)
            if store.checkpoint_config(earlier, step).lora.rank:  # otherwise an adapter keeps its initial values
                _load(rank, engine, checkpoint, is_adapter)
    else:
        engine.load_pretrained(pretrained_folder(config))
    if not quietly:
        rank.say(f"Starting from the weights of {source}{f' at step {step}' if step else ''}.")
    return (base or Base.of(config, source, config.checkpoint.revision, step)) if config.lora.rank else None


def load_base(rank: Rank, engine: Engine, base: Base) -> None:
    folder, world = base.folder(rank.config), rank.world
    if not base.step:
        engine.load_pretrained(folder)
    elif damage := _find_damage(folder, world):
        raise RunFailure(f"the LoRA's base, {folder}, is damaged: {damage}. Restore it from a backup.")
    else:
        _load_from_run(rank, engine, RunFolder(Path(base.source)), base.step)


def _keep_for_adapter(rank: Rank, earlier: RunFolder, step: int) -> None:
    if rank.world.rank or not (rank.config.lora.rank and task_of(rank.config).trains):
        return
    try:
        store.keep_mark(earlier, step).write_text("A LoRA has this step as its base. Remove this file to let it go.\n")
    except OSError:
        rank.say(f"The adapter needs step {step} of {earlier.path}, which that run removes if it goes on.", "warning")


def _load_from_run(rank: Rank, engine: Engine, earlier: RunFolder, step: int) -> None:
    """All but any adapter."""
    trained = resolved(store.checkpoint_config(earlier, step))
    if trained.backend.name == rank.config.backend.name:
        _load(rank, engine, store.checkpoint_dir(earlier, step), lambda name: not is_adapter(name))
    else:
        _load_through_export(earlier, step, trained, rank, engine)


def _load(rank: Rank, engine: Engine, checkpoint: Path, wanted: Callable[[str], bool]) -> None:
    weights = {f"model.{name}": each for name, each in engine.weights().items() if wanted(name)}
    load_tensors(weights, checkpoint, rank.world)


def _load_through_export(earlier: RunFolder, step: int, trained: RunConfig, rank: Rank, engine: Engine) -> None:
    """From another backend's run, by way of the one format that every backend writes and reads."""
    world, scratch, model, failure = rank.world, rank.folder.path / _CONVERTED, trained.model, None
    if world.rank == 0:
        rank.say(f"Converting the weights of backend={trained.backend.name}.")
        if model.n_moe_layers and model.moe.bias_rate and not has_expert_bias(model):
            rank.say("This model's expert bias cannot be converted, and starts from zero.", "warning")
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        # In a process of its own, since exporting sets its backend's library up for a CPU.
        command = worker_command("export", str(earlier.path), str(step), str(scratch), "{}")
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
    """Its step, or 0 if nothing was ever saved; and the damaged steps after it."""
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
    """Each rank reads a share of the files. If there is no manifest, each says so."""
    shares: list[store.Checksums | None] = [None] * world.size
    if world.rank == 0 and (files := store.listed_files(checkpoint)):
        listed = list(files.items())
        shares = [dict(listed[rank :: world.size]) for rank in range(world.size)]
    return next(filter(None, world.gather(store.find_damage(checkpoint, world.deal(shares)))), None)
