"""The real training loop inside `on_ranks`, in a run's folder."""

import datetime
import functools
import gc
import shlex
import shutil
from pathlib import Path

import torch
import torch.distributed as dist

from primus import api
from primus.config.compose import recompose
from primus.errors import RunFailure
from primus.jobs.claim import claim_folder
from primus.runs.folder import RunFolder
from primus.worker.loop import train
from primus.worker.rank import Rank
from primus.worker.signals import Signals
from primus.worker.watchdog import Watchdog
from primus.worker.world import World
from tests.support.command import metrics, result
from tests.support.configs import plan


@functools.cache
def the_world():
    timeout = datetime.timedelta(minutes=2)
    return World(dist.get_rank(), dist.get_world_size(), torch.device("cpu"), "test", timeout, dist.group.WORLD)


def run(line, path):
    return carry_out(plan(f"{line} gpus_per_node={dist.get_world_size()} run.dir={path}"))


def branch(parent, step, path, line=""):
    return carry_out(api.check(api.compose_branch(parent, shlex.split(line), step=step, to=path)))


def carry_out(planned):
    """Trains, and returns the run's metrics and result, and the reason if it failed."""
    folder, failure = RunFolder(planned.config.folder), None
    dist.barrier()
    if dist.get_rank() == 0:
        claim_folder(planned)[1].close()
    dist.barrier()
    try:
        train(Rank(planned.config, folder, the_world(), Signals(), Watchdog(folder, "test", dist.get_rank(), 1800)))
    except RunFailure as error:
        failure = str(error)
    gc.enable()
    dist.barrier()
    return {"metrics": metrics(folder.path), "result": result(folder.path), "failure": failure}


def resume_copy(source, path, from_step):
    """Resumes a copy of a run, as if the run had been killed after that step's save."""
    if dist.get_rank() == 0:
        shutil.copytree(source, path)
        for step in (each for each in RunFolder(Path(path)).saved_steps() if each > from_step):
            shutil.rmtree(Path(path, "checkpoints", f"step-{step}"))
    dist.barrier()
    return carry_out(api.check(recompose(RunFolder(Path(path)).read_config(), [])))
