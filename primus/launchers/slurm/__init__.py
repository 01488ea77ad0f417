"""Slurm: runs whose folders are ready go to it as a job, as an array, or as a step of this allocation."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from primus.config.places import CODE_ROOT
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.launchers import Job, JobState, Launcher, Ticket
from primus.launchers.containers.engines import require_image_files
from primus.launchers.lifeline import die_with_parent
from primus.launchers.slurm import script
from primus.launchers.slurm.batch_job import conclude_attempt
from primus.launchers.slurm.queue import call, exceeded_limit, job_states
from primus.runs.files import write_atomically
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Result, update_result

_NAME_THE_CLUSTER = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")


_FOR_SRUN_TOO = (
    *("partition", "account", "qos", "reservation", "constraint", "nodelist", "exclude", "time", "mem"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "exclusive"),
)


class Slurm(Launcher):
    name, title = "slurm", "Slurm"

    def check(self, config: Config) -> None:
        script.check_launcher(config.launcher)

    def obstacle(self, config: RunConfig) -> str | None:
        if not shutil.which("sbatch"):
            return "launcher=slurm needs sbatch, and it is not on the PATH. Run this on the cluster's login node."
        allocated = int(os.environ.get("SLURM_JOB_NUM_NODES", config.nodes))
        if config.launcher.use_allocation and "SLURM_JOB_ID" in os.environ and config.nodes > allocated:
            return (
                f"nodes={config.nodes} is more than the {allocated} of the allocation that this shell is in. "
                "Use fewer, or launcher.use_allocation=false to submit a job of its own."
            )
        return None

    def queues(self, config: RunConfig) -> bool:
        return not script.uses_allocation(config)

    def command(self, config: RunConfig, root: Path, runs: int = 1, earlier: int = 0) -> tuple[str, str]:
        if self.queues(config):
            return "Batch script", script.script(config, next_submission(root, earlier), runs)
        return "Command, in this allocation", step_script(config, next_submission(root))

    def code_root(self, root: Path) -> Path:
        return next_submission(root) / "code"

    def mpi_command(self, config: RunConfig, ranks: int, exported: list[str]) -> list[str]:
        per_node = min(ranks, config.gpus_per_node)
        options = {"nodes": -(-ranks // per_node), "ntasks": ranks, "ntasks-per-node": per_node}
        options |= {name: value for name, value in script.sbatch_options(config).items() if name in _FOR_SRUN_TOO}
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
        return [
            "srun",
            *words,
            *script.srun_options(config),
            *([] if "mpi" in config.launcher.srun else ["--mpi=pmix"]),
        ]

    def prepare(self, config: RunConfig) -> None:
        require_image_files(config.container)

    def start(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> Job:
        return AllocationJob(config, folder, lock)

    def resources(self, config: RunConfig) -> object:
        return [script.sbatch_options(config), super().resources(config)]

    def submit(self, config: RunConfig, root: Path, folders: Sequence[RunFolder]) -> list[Ticket]:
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
        return [Ticket(job_id, str(submission)) for job_id in ids]

    def observe(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        return job_states(job_ids)

    def cancel(self, job_ids: Sequence[str]) -> None:
        call("scancel", *job_ids)


def next_submission(root: Path, skip: int = 0) -> Path:
    """The folder for the script, Slurm's own log, and a copy of the code."""
    free = (path for number in itertools.count(1) if not (path := root / "slurm" / str(number)).exists())
    return next(itertools.islice(free, skip, None))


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
