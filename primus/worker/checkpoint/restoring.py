"""Loads a run's checkpoint under any layout: to resume, to begin a branch, or to roll back."""

import contextlib
import json
from typing import Any

import torch

from primus.config.convert import resolved
from primus.config.differences import differences
from primus.data.loaders.base import Loader
from primus.data.loaders.prefetch import Prefetcher
from primus.errors import Refusal, RunFailure, counted
from primus.runs import checkpoints as store
from primus.runs import migrate
from primus.runs.folder import RunFolder
from primus.runs.metrics import steps_from_end
from primus.training.engine import Engine
from primus.training.fp8.history import STATE_PREFIX
from primus.weights.base import Base, base_of
from primus.worker.checkpoint.index import load_tensors
from primus.worker.checkpoint.starting_weights import (
    load_base,
    newest_whole,
    optional_biases,
    start_from_weights,
    with_digests,
)
from primus.worker.checkpoint.state import random_state, saved_state
from primus.worker.monitor.health import Watch
from primus.worker.rank import Rank
from primus.worker.world import World


def restore(rank: Rank, engine: Engine, loader: Prefetcher) -> tuple[int, Base | None, Watch]:
    """Loads the newest intact checkpoint, or else `checkpoint.init_from`.

    Returns the steps done, the frozen base if checkpoints hold only an adapter, and the recent losses. A run whose
    checkpoints began with all the weights goes on saving them all.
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
    if rank.world.rank == 0 and (taken := next(steps_from_end(folder), {}).get("step", 0)) > step:
        rank.say(
            f"The run had reached step {taken} without saving it, so it takes {counted(taken - step, 'step')} again."
        )
    return step, base, watch


def roll_back(rank: Rank, engine: Engine) -> tuple[int, Watch]:
    """Loads the newest intact checkpoint, and leaves the loader where it is. Returns its step and recent losses."""
    _load(rank, engine, step := _newest(rank))
    if step == rank.config.branch.step:
        return step, Watch()
    return step, Watch(**_position(rank.folder, step).get(store.HEALTH, {}))


def _newest(rank: Rank) -> int:
    """Returns the step of the newest intact checkpoint, and sets any damaged ones after it aside."""
    step, damaged = newest_whole(rank.folder, rank)
    for each in damaged if rank.world.rank == 0 else ():
        rank.say(f"Step {each} is kept as {store.set_aside(rank.folder, each)}.", "warning")
    return step


def _position(folder: RunFolder, step: int) -> dict[str, Any]:
    return store.read_position(store.checkpoint_dir(folder, step))


def _load(rank: Rank, engine: Engine, step: int) -> None:
    """Loads a step's weights, optimizer state and random state.

    With another number of ranks, no saved random state belongs to this rank, and it keeps its seeded one. A step that
    was taken in another precision has no history for delayed scaling, which then starts a new one.
    """
    path, random = store.checkpoint_dir(rank.folder, step), random_state(rank.world)
    state = saved_state(engine, base_of(path) is not None) | random
    history = {name for name in state if name.startswith(f"optimizer.{STATE_PREFIX}")}
    found = load_tensors(state, path, rank.world, optional={*random, *history, *optional_biases(path, state)})
    for name in found & random.keys():
        (torch.set_rng_state if name.endswith(".cpu") else torch.cuda.set_rng_state)(random[name])
    for name in history - found:
        state[name].zero_()
    engine.resume_at(step)


def _seek(loader: Loader, position: dict[str, Any], folder: RunFolder, step: int, world: World) -> None:
    """Moves the loader to the saved position.

    If any rank finds that the data has changed, the run gets its checkpoint's config back and is refused.
    """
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
    """Gives a branch its parent's place in the data. Returns whether its losses should be like its parent's."""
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
