"""Hands runs whose folders are ready to Slurm: as a job, as an array, or as a step of this allocation."""

import contextlib
import dataclasses
import itertools
import json
import os
import shlex
import shutil
import subprocess
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from primus.config.places import CODE_ROOT
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.jobs.status import observe
from primus.launchers.containers.engines import require_image_files
from primus.launchers.lifeline import die_with_parent
from primus.launchers.slurm import script
from primus.launchers.slurm.batch_job import conclude_attempt
from primus.launchers.slurm.queue import Ticket, call, exceeded_limit
from primus.runs.files import write_atomically, write_json
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Result, conclude, read_result, update_result

_NAME_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
ASK_SECONDS = 3
"""Between two queries of a follower, which every user of the cluster pays for."""


def next_submission(root: Path, skip: int = 0) -> Path:
    """The folder for the script, Slurm's own log, and a copy of the code."""
    free = (path for number in itertools.count(1) if not (path := root / "slurm" / str(number)).exists())
    return next(itertools.islice(free, skip, None))


def submit(config: RunConfig, root: Path, folders: Sequence[RunFolder]) -> list[str]:
    """Returns the job ids. All the runs must need what `config` needs."""
    import submitit

    require_image_files(config.container)
    submission = next_submission(root)
    executor = script.executor(config, submission, len(folders))
    _prepare(submission, folders)
    cluster = {name: os.environ[name] for name in _NAME_THE_CLUSTER if name in os.environ}
    try:
        with submitit.helpers.clean_env():  # of the allocation that this shell may be in
            os.environ.update(cluster)
            job = executor._submit_command(shlex.join(script.step_command(config, submission, "slurm-task")))
    except submitit.core.utils.FailedJobError as error:
        _withdraw(submission)
        said = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
        raise Refusal(
            f"Slurm did not take the job: {'; '.join(filter(None, said))}. Check the launcher settings."
        ) from None
    if limit := exceeded_limit(job.job_id):
        call("scancel", job.job_id)
        _withdraw(submission)
        raise Refusal(f"The job would never start, and was withdrawn: {limit}. `sinfo --long` shows the limits.")
    ids = [f"{job.job_id}_{index}" for index in range(len(folders))] if len(folders) > 1 else [job.job_id]
    for folder, job_id in zip(folders, ids, strict=True):
        write_json(folder.ticket_file, dataclasses.asdict(Ticket(job_id, str(submission))))
    return ids


class QueuedJob:
    """A submitted run, followed through its waits and requeues."""

    outlives_launcher = True

    def __init__(self, folder: RunFolder) -> None:
        self.folder: RunFolder = FollowedFolder(folder.path)
        self._next_query = 0.0

    def poll(self) -> Result | None:
        if time.monotonic() < self._next_query:
            return None
        self._next_query = time.monotonic() + ASK_SECONDS
        (seen,) = observe([self.folder])
        if seen.is_live:
            return None
        stored = read_result(self.folder)
        return stored if stored.is_final else conclude(self.folder, seen.result.status, seen.result.reason)


class AllocationJob:
    """A run started with srun inside the allocation that the launcher is already in."""

    outlives_launcher = False

    def __init__(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> None:
        self.folder: RunFolder = FollowedFolder(folder.path)
        self._lock, self._attempt = lock, uuid.uuid4().hex[:8]
        submission = next_submission(folder.path)
        _prepare(submission, [folder])
        update_result(folder, status="running", attempt=self._attempt, job_id=os.environ["SLURM_JOB_ID"])
        self._log = submission / "srun.log"
        with self._log.open("wb") as log:
            self._srun = subprocess.Popen(
                ["bash", "-c", step_script(config, submission)],
                env=os.environ | {"PRIMUS_ATTEMPT": self._attempt},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )

    def poll(self) -> Result | None:
        if (request := self.folder.stop_request()) and request.at_once:
            self._srun.terminate()  # srun passes it on as SIGKILL
        if (status := self._srun.poll()) is None:
            return None
        with self._lock:
            return conclude_attempt(self.folder, self._attempt, status, self._log)


def step_script(config: RunConfig, submission: Path) -> str:
    """What starts the ranks inside an allocation."""
    size = script.shape(config)
    size["ntasks"] = size["nodes"] * size["ntasks-per-node"]
    options = [*(f"--{name}={value}" for name, value in size.items()), "--overlap", *script.srun_options(config)]
    srun = shlex.join(["srun", *options, *script.step_command(config, submission, "slurm-task")])
    return "\n".join([*config.launcher.setup_lines, f"exec {srun}"])


def _withdraw(submission: Path) -> None:
    """Of a job that never started, so that the folder holds only what `_prepare` has just copied."""
    shutil.rmtree(submission)
    with contextlib.suppress(OSError):
        submission.parent.rmdir()


def _prepare(submission: Path, folders: Sequence[RunFolder]) -> None:
    leave_out = shutil.ignore_patterns("__pycache__", "conf", "sweeps")
    shutil.copytree(
        CODE_ROOT / "primus", submission / "code" / "primus", ignore=leave_out, copy_function=shutil.copyfile
    )
    write_atomically(submission / "runs.json", json.dumps([str(folder.path) for folder in folders]))
