"""Asks Slurm about jobs. Only `squeue` is used, since many clusters keep no accounting."""

import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from primus.errors import Refusal
from primus.hardware.host import ask
from primus.launchers import JobState, SchedulerError
from primus.launchers.slurm.shell import same_cluster

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SUSPENDED"}
_ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "BOOT_FAIL"),
    "DEADLINE",
}
_LIMITS = {
    "PartitionNodeLimit": "nodes is outside the limits of",
    "PartitionTimeLimit": "launcher.time is over the limit of",
}
_SECONDS_TO_A_PASS = 6
"""How long to wait for the scheduler to look at a new job: twice Slurm's default `batch_sched_delay`."""


def job_states(job_ids: Iterable[str]) -> dict[str, JobState]:
    """Returns the jobs' states from one query. A job that Slurm has forgotten is left out, as are all without Slurm."""
    arrays = sorted({job_id.partition("_")[0] for job_id in job_ids})
    if not arrays or not shutil.which("squeue"):
        return {}
    everything = ("--array", "--all", "--states=all")
    try:
        listed = call("squeue", "--noheader", *everything, f"--jobs={','.join(arrays)}", "--format=%i|%T|%r|%o")
    except SchedulerError as error:
        if "Invalid job id" in str(error):
            return {}
        raise
    rows = [line.split("|", 3) for line in listed.splitlines()]
    return {
        row[0]: JobState(row[1], row[2], row[3], row[1] in _WAITING, row[1] in _ENDED) for row in rows if len(row) == 4
    }


def own_scripts() -> dict[str, Path]:
    """Returns the script of each of this user's pending or running jobs, by job id."""
    try:
        listed = call("squeue", "--noheader", "--all", f"--user={os.getuid()}", "--format=%i|%o")
    except SchedulerError as error:
        raise Refusal(f"Slurm does not answer, so it is unknown what is still queued: {error}") from None
    return {line.partition("|")[0]: Path(line.partition("|")[2]) for line in listed.splitlines()}


def exceeded_limit(job_id: str) -> str | None:
    """Returns the partition's limit that keeps the job from ever starting, or None.

    Most clusters accept such a job, and leave it pending for ever.
    """
    for _ in range(_SECONDS_TO_A_PASS):
        try:
            listed = call("squeue", "--noheader", "--all", f"--jobs={job_id}", "--format=%r|%P")
        except SchedulerError:
            return None
        reason, partition = listed.partition("\n")[0].partition("|")[::2]
        if reason != "PartitionConfig":  # which stands for the real reason until the scheduler's next pass
            break
        time.sleep(1)
    # With several partitions, the reason is that of the last one tried.
    return f"{_LIMITS[reason]} partition {partition}" if reason in _LIMITS and "," not in partition else None


def call(*command: str) -> str:
    """Runs one of Slurm's commands and returns its output, or raises `SchedulerError`."""
    # SQUEUE_PARTITION and its like would hide jobs.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    if (done := ask(list(command), 60, environment | same_cluster(environment))).returncode:
        raise SchedulerError(done.stderr.strip())
    return done.stdout
