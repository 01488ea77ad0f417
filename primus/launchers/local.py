"""Runs a job's ranks on this machine, and sees to it that they end together.

`torchrun` does the same job, but it imports torch before any rank starts, and kills the ranks
30 seconds after a Ctrl-C, which is too soon to save a large model.
"""

import math
import shlex
import time
import uuid
from pathlib import Path
from typing import IO

from primus.callbacks.background import report_exit
from primus.config.convert import resolved
from primus.config.places import worker_command
from primus.config.schema import RunConfig
from primus.errors import Refusal, RunFailure
from primus.hardware.detect import local_gpus, mask_conflict
from primus.hardware.match import describe, has_torch, lacks_its_gpu, matching_gpus
from primus.launchers import Job, Launcher
from primus.launchers.containers.engines import provide_image
from primus.launchers.lifeline import Child
from primus.launchers.ranks import record_silent_exit, start_rank
from primus.launchers.restarts import attempt_name, prepare_restart
from primus.plan.libraries import library_problem
from primus.plugins import task_of
from primus.runs.events import RankError, recorded_errors
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Result, conclude, read_result, update_result

_EXIT_GRACE_SECONDS = 60
"""How long ranks may take to exit once the run has its final status."""


class Local(Launcher):
    name = "local"

    def obstacle(self, config: RunConfig) -> str | None:
        if not config.needs_ranks:
            return None
        if not config.on_cpu and (conflict := mask_conflict()):
            return conflict
        gpus = matching_gpus(config)
        if lacks_its_gpu(config):
            instead = "leave hw out to use them" if local_gpus() else "try model=llama3_tiny hw=cpu"
            return (
                f"hw={config.hw.name} is not what this machine has: found {describe(local_gpus())}. "
                f"Add dry_run=true to see what would run, task=plan to see if it fits, or rehearse=true to try it in "
                f"miniature on the CPU; submit it with launcher=slurm, or {instead}."
            )
        nodes, ranks = task_of(config).processes(config)
        if nodes > 1:
            return f"nodes={config.nodes} needs a cluster, and launcher=local runs on this machine. Add launcher=slurm."
        if gpus and ranks > len(gpus):
            return (
                f"gpus_per_node={config.gpus_per_node} is more than this machine has: found {describe(gpus)}. "
                f"Use {len(gpus)} or fewer."
            )
        if config.container.name == "none" and not has_torch():
            return "This Python has no torch, so it can only launch. Add container=docker, or install requirements.txt."
        return library_problem(config) if config.uses_this_python and "PYTHONPATH" not in config.env else None

    def command(self, config: RunConfig, root: Path, runs: int = 1, earlier: int = 0) -> tuple[str, str]:
        title = f"Command, once for each RANK from 0 to {_ranks(config) - 1}"
        return title, shlex.join(worker_command("run", str(root)))

    def prepare(self, config: RunConfig) -> None:
        provide_image(config.container)

    def start(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> Job:
        return LocalJob(config, folder, lock)


def _ranks(config: RunConfig) -> int:
    return math.prod(task_of(config).processes(config))


class LocalJob:
    """The ranks of one run, as child processes. When one of them ends early, it ends the others."""

    outlives_launcher = False

    def __init__(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> None:
        self._followed, self._lock = FollowedFolder(folder.path), lock
        self.folder: RunFolder = self._followed
        self._start, self._restarts = uuid.uuid4().hex[:8], 0
        self._exit_deadline: float | None = None
        self._start_ranks(config)

    @property
    def _attempt(self) -> str:
        return attempt_name(self._start, self._restarts)

    def _start_ranks(self, config: RunConfig) -> None:
        update_result(self.folder, status="running", attempt=self._attempt)
        self._ranks: list[Child] = []
        try:
            for rank in range(_ranks(config)):
                self._ranks.append(start_rank(config, self.folder, rank, self._attempt))
        except (Refusal, OSError) as error:
            self._end_ranks()
            with self._lock:
                conclude(self.folder, "failed", f"its ranks could not start: {error}")
            raise RunFailure(f"The ranks could not start: {error}") from None

    def poll(self) -> Result | None:
        if self._followed.is_gone:
            self._end_ranks()
            self._lock.close()
            raise RunFailure(
                f"{self.folder.path} was removed, or moved to another file system, while the run wrote in it. "
                "If it was moved, resume it where it is now."
            )
        ended = {rank: code for rank, process in enumerate(self._ranks) if (code := process.poll()) is not None}
        request = self.folder.stop_request()
        if not ended and not (request and request.at_once):
            return None
        result = read_result(self.folder)
        if result.is_final and ended and len(ended) < len(self._ranks):
            self._exit_deadline = self._exit_deadline or time.monotonic() + _EXIT_GRACE_SECONDS
            if time.monotonic() < self._exit_deadline:
                return None
        self._end_ranks()
        for rank in () if result.is_final else ended:
            record_silent_exit(self.folder, self._attempt, rank, self._ranks[rank])
        if prepare_restart(self.folder, self._attempt):
            self._restarts += 1
            self._start_ranks(resolved(self.folder.read_config()))
            return None
        with self._lock:
            result = read_result(self.folder)
            if not result.is_final and request and request.at_once and not (ended and self._errors()):
                result = conclude(self.folder, "stopped", f"{request.cause}, without saving")
            elif not result.is_final:
                result = conclude(self.folder, "failed", str(self._errors()[0]))
        report_exit(self.folder, result)
        return result

    def _errors(self) -> list[RankError]:
        return recorded_errors(self.folder, self._attempt)

    def _end_ranks(self) -> None:
        for process in self._ranks:
            process.end()
