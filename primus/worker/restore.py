"""Gives a starting run its state: its own newest checkpoint under any layout, or else `checkpoint.init_from`."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from primus.backends.protocol import Engine
from primus.config.schema import RunConfig
from primus.data.protocol import Loader
from primus.dispatch.command import worker_command
from primus.errors import Refusal, RunFailure
from primus.runs import checkpoints as store
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.weights.hf_config import has_expert_bias
from primus.weights.source import pretrained_folder
from primus.worker.checkpoints import random_state, saved_state
from primus.worker.world import World

_CONVERTED = ".converted-weights"


def restore(config: RunConfig, folder: RunFolder, world: World, engine: Engine, loader: Loader) -> int:
    """Loads the newest whole checkpoint, or else `checkpoint.init_from`. Returns the steps done."""
    if world.rank == 0:
        store.remove_drafts(folder)
    step, damaged = _newest_whole(folder, folder, world)
    if world.rank == 0:
        for each in damaged:
            announce(folder, f"Step {each} is kept as {store.set_aside(folder, each)}.", "warning")
    if step:
        path = store.checkpoint_dir(folder, step)
        _seek(loader, folder, step, world)
        dcp.load(saved_state(engine), checkpoint_id=path, process_group=world.control)
        _restore_random_state(path, world)
        if world.rank == 0:
            announce(folder, f"Resumed from step {step}.")
    elif config.checkpoint.init_from:
        start_from_weights(config, folder, world, engine)
    engine.resume_at(step)
    return step


def _seek(loader: Loader, folder: RunFolder, step: int, world: World) -> None:
    """Data that only the ranks can tell from the checkpoint's leaves the run with the config that it had."""
    refusal = None
    try:
        loader.seek(json.loads((store.checkpoint_dir(folder, step) / store.POSITION).read_bytes()))
    except Refusal as error:
        refusal = str(error)
    if refusal := next(filter(None, world.gather(refusal)), None):
        if world.rank == 0:
            folder.write_config(store.checkpoint_config(folder, step))
        world.barrier()
        raise Refusal(refusal)


def start_from_weights(config: RunConfig, folder: RunFolder, world: World, engine: Engine) -> None:
    source = config.checkpoint.init_from or ""
    if (earlier := RunFolder(Path(source))).holds_run():
        with contextlib.ExitStack() as held:  # that run may be live
            for each in store.saved_steps(earlier) if world.rank == 0 else ():
                held.enter_context(store.in_use(store.checkpoint_dir(earlier, each)))
            step, _ = _newest_whole(earlier, folder, world)
            held.enter_context(store.in_use(store.checkpoint_dir(earlier, step)))
            trained = store.checkpoint_config(earlier, step)
            if trained.backend.name == config.backend.name:
                _load_weights(earlier, step, trained, world, engine)
            else:
                _load_through_export(earlier, step, trained, folder, world, engine)
        source += f" at step {step}"
    else:
        engine.load_pretrained(pretrained_folder(config))
    if world.rank == 0:
        announce(folder, f"Starting from the weights of {source}.")


def _load_weights(earlier: RunFolder, step: int, trained: RunConfig, world: World, engine: Engine) -> None:
    # A new adapter keeps its initial values.
    has_adapter = bool(trained.lora.rank)
    weights = {f"model.{name}": each for name, each in engine.weights().items() if has_adapter or ".lora_" not in name}
    dcp.load(weights, checkpoint_id=store.checkpoint_dir(earlier, step), process_group=world.control)


def _load_through_export(
    earlier: RunFolder, step: int, trained: RunConfig, folder: RunFolder, world: World, engine: Engine
) -> None:
    """From another backend's run, by way of the one format that every backend writes and reads."""
    scratch, model, failure = folder.path / _CONVERTED, trained.model, None
    if world.rank == 0:
        announce(folder, f"Converting the weights of backend={trained.backend.name}.")
        if model.n_moe_layers and model.moe.bias_rate and not has_expert_bias(model):
            announce(folder, "This model's expert bias cannot be converted, and starts from zero.", "warning")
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


def _newest_whole(source: RunFolder, folder: RunFolder, world: World) -> tuple[int, list[int]]:
    """Its step, or 0 if nothing was ever saved; and the damaged steps after it."""
    damaged: list[int] = []
    for step in reversed(world.gather(store.saved_steps(source))[0]):
        path = store.checkpoint_dir(source, step)
        damage = next(filter(None, world.gather(store.find_damage(path, world.rank, world.size))), None)
        if damage is None:
            return step, damaged
        damaged.append(step)
        if world.rank == 0:
            announce(folder, f"The checkpoint {path} is DAMAGED: {damage}. Trying the one before.", "warning")
    if damaged:
        raise RunFailure(
            f"every checkpoint in {source.checkpoints} is damaged. Restore one from a backup, "
            "or move them away to start again from step 1."
        )
    return 0, []


def _restore_random_state(path: Path, world: World) -> None:
    """On another number of ranks there is no state that is this rank's, and it keeps its seeded one."""
    saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    states = {name: state for name, state in random_state(world).items() if name in saved}
    if states:
        dcp.load(states, checkpoint_id=path, no_dist=True)
    for name, state in states.items():
        (torch.set_rng_state if name.endswith(".cpu") else torch.cuda.set_rng_state)(state)
