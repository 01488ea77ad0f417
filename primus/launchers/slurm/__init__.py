"""The Slurm launcher, which submits runs as a job or an array, or starts one as a step of the current allocation."""

import contextlib
import itertools
import json
import math
import os
import re
import shlex
import shutil
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from primus.config.places import CODE_ROOT
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.io.files import write_atomically
from primus.launchers import Job, JobState, Launcher, Ticket
from primus.launchers.containers.engines import require_image_files
from primus.launchers.lifeline import Child
from primus.launchers.restarts import attempt_name, prepare_restart
from primus.launchers.slurm.batch_job import AGAIN, AGAIN_STATUS, conclude_attempt
from primus.launchers.slurm.options import (
    as_arguments,
    job_size,
    parse_options,
    sbatch_options,
    srun_options,
    time_limit_seconds,
)
from primus.launchers.slurm.queue import call, exceeded_limit, job_states, own_scripts
from primus.launchers.slurm.shell import TIME, passed_variables, written_variables
from primus.plugins import task_of
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Result, update_result

_FOR_SRUN_TOO = (
    *("partition", "account", "qos", "reservation", "constraint", "nodelist", "exclude", "time", "mem"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-task", "exclusive"),
)
# What decides how many ranks there are, or how a job is followed and requeued.
_RESERVED = {
    "nodes": "nodes",
    "ntasks": "nodes and gpus_per_node",
    "ntasks-per-node": "gpus_per_node",
    "array": "-m",
    "time": "launcher.time",
    "signal": "launcher.signal_seconds",
    "wait": "launcher.wait",
    "output": "run.dir",
    "error": "run.dir",
    "wrap": "launcher.setup",
}


class Slurm(Launcher):
    name, title = "slurm", "Slurm"

    def check(self, config: Config) -> None:
        launcher = config.launcher
        if limit := launcher.time or written_variables().get(TIME):
            time_limit_seconds(limit, "launcher.time" if launcher.time else TIME)
        texts = {name: value for name, value in vars(launcher).items() if isinstance(value, str) and name != "setup"}
        for command in ("sbatch", "srun"):
            for name, value in getattr(launcher, command).items():
                if not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
                    raise Refusal(f"launcher.{command}.{name} is not an option's long name, such as mail-type.")
                if instead := _RESERVED.get(name.replace("_", "-")):
                    raise Refusal(f"launcher.{command}.{name} is set by Primus. Use {instead}.")
                texts[f"{command}.{name}"] = value
        for name, value in ({f"launcher.{name}": value for name, value in texts.items()} | written_variables()).items():
            if not value.isprintable():
                raise Refusal(f"{name} has a line break or a control character. Keep it to one line.")

    def obstacle(self, config: RunConfig) -> str | None:
        if not shutil.which("sbatch"):
            return "launcher=slurm needs sbatch, and it is not on the PATH. Run this on the cluster's login node."
        nodes = 1 if task_of(config).mirrors else config.nodes
        allocated = int(os.environ.get("SLURM_JOB_NUM_NODES", nodes))
        if config.launcher.use_allocation and "SLURM_JOB_ID" in os.environ and nodes > allocated:
            return (
                f"nodes={config.nodes} is more than the {allocated} of the allocation that this shell is in. "
                "Use fewer, or launcher.use_allocation=false to submit a job of its own."
            )
        return None

    def queues(self, config: RunConfig) -> bool:
        return not (config.launcher.use_allocation and "SLURM_JOB_ID" in os.environ)

    def command(self, config: RunConfig, root: Path, runs: int = 1, earlier: int = 0) -> tuple[str, str]:
        if not self.queues(config):
            return "Command, in this allocation", step_script(config, next_submission(root))
        task = shlex.join(step_command(config, submission := next_submission(root, earlier), "slurm-task"))
        return "Batch script", _executor(config, submission, runs)._make_submission_file_text(task, "")

    def code_root(self, root: Path) -> Path:
        return next_submission(root) / "code"

    def mpi_command(self, config: RunConfig, ranks: int, exported: list[str]) -> list[str]:
        per_node = min(ranks, config.gpus_per_node)
        options = {"nodes": -(-ranks // per_node), "ntasks": ranks, "ntasks-per-node": per_node}
        options |= {name: value for name, value in sbatch_options(config).items() if name in _FOR_SRUN_TOO}
        mpi = [] if "mpi" in config.launcher.srun else ["--mpi=pmix"]
        return ["srun", *as_arguments(options), *srun_options(config), *mpi]

    def prepare(self, config: RunConfig) -> None:
        require_image_files(config.container)

    def start(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> Job:
        return AllocationJob(config, folder, lock)

    def resources(self, config: RunConfig) -> object:
        return [sbatch_options(config), super().resources(config)]

    def submit(self, config: RunConfig, root: Path, folders: Sequence[RunFolder]) -> list[Ticket]:
        import submitit

        require_image_files(config.container)
        submission = next_submission(root)
        executor = _executor(config, submission, len(folders))
        _prepare(submission, folders)
        passed = passed_variables({*sbatch_options(config), *parse_options(config.launcher.sbatch)})
        read = sorted(name for name in written_variables() | passed if name.startswith("SBATCH_"))
        try:
            with submitit.helpers.clean_env():  # of the allocation that this shell may be in
                os.environ.update(passed)
                job = executor._submit_command(shlex.join(step_command(config, submission, "slurm-task")))
        except submitit.core.utils.FailedJobError as error:
            _withdraw(submission)
            said = [line.removeprefix("sbatch: ").removeprefix("error: ") for line in str(error).splitlines()]
            shells = f", and the shell's {', '.join(read)}" if read else ""
            raise Refusal(
                f"Slurm did not take the job: {'; '.join(filter(None, said))}. Check the launcher settings{shells}."
            ) from None
        if limit := exceeded_limit(job.job_id):
            call("scancel", job.job_id)
            _withdraw(submission)
            raise Refusal(f"The job would never start, and was withdrawn: {limit}. `sinfo --long` shows the limits.")
        ids = [f"{job.job_id}_{index}" for index in range(len(folders))] if len(folders) > 1 else [job.job_id]
        return [Ticket(job_id, str(submission)) for job_id in ids]

    def observe(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        return job_states(job_ids)

    def lost_ticket(self, folder: RunFolder) -> Ticket | None:
        scripts = own_scripts() if (folder.path / "slurm").is_dir() else {}
        ours = (Ticket(job_id, str(path.parent)) for job_id, path in scripts.items() if folder.path in path.parents)
        return next(ours, None)

    def cancel(self, job_ids: Sequence[str]) -> None:
        call("scancel", *job_ids)


def next_submission(root: Path, skip: int = 0) -> Path:
    """Returns the next free folder for a submission, which holds the script, Slurm's log and a copy of the code."""
    free = (path for number in itertools.count(1) if not (path := root / "slurm" / str(number)).exists())
    return next(itertools.islice(free, skip, None))


class AllocationJob:
    """A run started with srun inside the allocation that the launcher is already in."""

    outlives_launcher = False

    def __init__(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> None:
        self.folder: RunFolder = FollowedFolder(folder.path)
        self._lock, self._start, self._restarts = lock, uuid.uuid4().hex[:8], 0
        submission = next_submission(folder.path)
        _prepare(submission, [folder])
        self._log, self._script = submission / "srun.log", step_script(config, submission)
        self._start_ranks()

    @property
    def _attempt(self) -> str:
        return attempt_name(self._start, self._restarts)

    def _start_ranks(self) -> None:
        update_result(self.folder, status="running", attempt=self._attempt, job_id=os.environ["SLURM_JOB_ID"])
        with self._log.open("ab") as log:
            self._srun = Child(["bash", "-c", self._script], log, env=os.environ | {"PRIMUS_ATTEMPT": self._attempt})

    def poll(self) -> Result | None:
        if (request := self.folder.stop_request()) and request.at_once:
            self._srun.terminate()  # srun passes it on as SIGKILL
        if (status := self._srun.poll()) is None:
            return None
        if prepare_restart(self.folder, self._attempt):
            self._restarts += 1
            self._start_ranks()
            return None
        with self._lock:
            return conclude_attempt(self.folder, self._attempt, status, self._log)


def step_script(config: RunConfig, submission: Path) -> str:
    """Returns the shell script that starts the ranks inside an allocation."""
    size = job_size(config)
    options = [*as_arguments(size | {"ntasks": math.prod(size.values()), "overlap": True}), *srun_options(config)]
    srun = shlex.join(["srun", *options, *step_command(config, submission, "slurm-task")])
    return "\n".join([*config.launcher.setup_lines, f"exec {srun}"])


def _withdraw(submission: Path) -> None:
    """Removes the folder of a submission whose job never started. It holds only what `_prepare` has just copied."""
    shutil.rmtree(submission)
    with contextlib.suppress(OSError):
        submission.parent.rmdir()


def _prepare(submission: Path, folders: Sequence[RunFolder]) -> None:
    """Copies Primus's code into the submission's folder, so that a later edit does not change a queued job."""
    leave_out = shutil.ignore_patterns("__pycache__", "conf", "sweeps")
    shutil.copytree(CODE_ROOT / "primus", submission / "code/primus", ignore=leave_out, copy_function=shutil.copyfile)
    write_atomically(submission / "runs.json", json.dumps([str(folder.path) for folder in folders]))


def _executor(config: RunConfig, submission: Path, runs: int) -> Any:
    """Returns submitit's executor for one job, or for an array of `runs` that need the same resources."""
    import submitit

    if any(character in str(submission) for character in "%\\\n"):
        raise Refusal(f"Slurm reads % and \\ in {submission.parent.parent} as patterns. Choose another run.dir.")
    # Its constructor refuses a machine without Slurm, where a dry run must still work.
    anywhere = type("Executor", (submitit.SlurmExecutor,), {"affinity": classmethod(lambda _: 1)})
    made = anywhere(submission)
    finish = shlex.join(step_command(config, submission, "slurm-finish"))
    made.update_parameters(
        job_name="primus-sweep" if runs > 1 else "".join(filter(str.isprintable, config.run.name)),
        time=None,
        wckey=None,
        stderr_to_stdout=True,
        array_parallelism=config.launcher.parallel,
        additional_parameters=sbatch_options(config),
        srun_args=srun_options(config),
        setup=[
            *config.launcher.setup_lines,
            "set +e",
            "trap : TERM  # outlive the ranks, to record how they ended",
            f"for (({AGAIN} = 0; ; {AGAIN}++)); do  # the ranks start again after a timing, or to back off",
            f"export {AGAIN}",
        ],
        teardown=[f"{finish} $?", "status=$?", f"((status == {AGAIN_STATUS})) || exit $status", "done"],
    )
    if runs > 1:
        made.parameters["map_count"] = runs
    return made


def step_command(config: RunConfig, submission: Path, verb: str) -> list[str]:
    """Returns the command that runs `verb` from the copy of the code that was made at submission."""
    program = submission / "code" / "primus" / "launchers" / "slurm" / "__main__.py"
    return [config.launcher.python or sys.executable, "-P", "-u", str(program), verb, str(submission)]
