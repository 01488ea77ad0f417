"""Runs inside a Slurm job: a task that supervises each rank, and a last step that records the result or requeues."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from primus.callbacks.background import report_exit
from primus.config.convert import resolved
from primus.config.schema import Config
from primus.errors import Refusal
from primus.launchers import SchedulerError
from primus.launchers.containers.engines import provide_image
from primus.launchers.ranks import record_silent_exit, start_rank
from primus.launchers.restarts import attempt_name, prepare_restart, remember_back_off
from primus.launchers.slurm.queue import call, job_states
from primus.plugins import use_copies
from primus.runs.events import RankError, announce, record_error, recorded_errors
from primus.runs.folder import FollowedFolder, RunFolder
from primus.runs.result import Result, conclude, read_result, update_result
from primus.runs.tuning import TIMED_STATUS

AGAIN, AGAIN_STATUS = "PRIMUS_AGAIN", 76
"""The variable in which the batch script counts how often it has started the ranks again, and what asks it to."""
_WARNED = "warned"
_REPORT_REQUEUE_SECONDS = 5
"""How long a requeue waits for the trackers. The job's time limit is near, and would end it unrequeued."""


def main(verb: str, submission: str, srun_status: str = "0") -> int:
    use_copies(_folder(Path(submission)).plugins)
    return run_task(Path(submission)) if verb == "slurm-task" else finish(Path(submission), int(srun_status))


def run_task(submission: Path) -> int:
    """Starts one rank and waits for it. It turns Slurm's warning into a request to save, and explains a crash."""
    signals: set[int] = set()
    for number in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, lambda received, _: signals.add(received))
    folder, attempt, rank = _folder(submission), _attempt(), int(os.environ["SLURM_PROCID"])
    config = resolved(folder.read_config())
    if _restarts() > config.launcher.max_requeues or (_restarts() and read_result(folder).status == "completed"):
        return 0
    if rank == 0 and "PRIMUS_ATTEMPT" not in os.environ:
        update_result(folder, status="running", reason=None, attempt=attempt, job_id=_job_id(), requeues=_restarts())
    try:
        provide_image(config.container)
        process = start_rank(config, folder, rank, attempt)
    except (Refusal, OSError) as error:  # the login node cannot know what a compute node lacks
        record_error(folder, attempt, RankError(rank, str(error), is_cause=True))
        return 1

    while (code := _wait(process)) is None:
        if not signals:
            continue
        # srun is ending the job because another rank failed, or the user wants no save.
        if recorded_errors(folder, attempt) or ((request := folder.stop_request()) and request.at_once):
            process.end()
            return 1
        if signal.SIGUSR2 in signals and rank == 0:
            folder.attempt_dir(attempt).mkdir(parents=True, exist_ok=True)
            (folder.attempt_dir(attempt) / _WARNED).touch()
        process.terminate()
    process.end()
    if code == TIMED_STATUS or (code == 0 and read_result(folder).is_final):
        return 0
    record_silent_exit(folder, attempt, rank, process)
    return 1


def finish(submission: Path, srun_status: int) -> int:
    """Records how the run ended, or requeues it, and returns the job's status.

    It returns `AGAIN_STATUS` instead if the batch script is to start the ranks again.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    folder, attempt = _folder(submission), _attempt()
    if (result := read_result(folder)).status == "completed":
        remember_back_off(folder, attempt)
        report_exit(folder, result)
        return int(result.went_wrong)
    config = folder.read_config()
    limit = config.launcher.max_requeues
    spent = f"it has been requeued launcher.max_requeues={limit} times"
    if _restarts() > limit:
        report_exit(folder, conclude(folder, "stopped", spent))
        return 1

    state = _own_state()
    restarts = state == "RUNNING" and prepare_restart(folder, attempt)  # otherwise the settings were not at fault
    warned = (folder.attempt_dir(attempt) / _WARNED).exists() or srun_status == 128 + signal.SIGUSR2
    warned |= restarts and _is_past_the_warning(config)
    if restarts and not warned:
        return AGAIN_STATUS
    failed = bool(recorded_errors(folder, attempt)) and not restarts
    if (warned or state == "PREEMPTED") and not failed and not folder.stop_request():
        at = f"the time limit or preemption at step {result.steps_done}"
        if _restarts() == limit or not config.checkpoint.on_stop:
            why = spent if config.checkpoint.on_stop else "it keeps no checkpoint"
            report_exit(folder, conclude(folder, "stopped", f"{at}; not requeued, since {why}"))
            return 1
        requeued = update_result(folder, status="submitted", reason=f"requeued after {at}")
        announce(folder, f"Requeued after {at}, to go on from step {max(folder.saved_steps(), default=0)}.")
        report_exit(folder, requeued, _REPORT_REQUEUE_SECONDS)  # first, since the requeue ends this process
        try:
            call("scontrol", "requeue", _job_id())
        except SchedulerError as error:
            if state == "RUNNING" and _own_state() == "RUNNING":  # otherwise Slurm is requeueing it itself
                report_exit(folder, conclude(folder, "stopped", f"{at}; Slurm would not requeue it: {error}"))
    elif state == "RUNNING":
        log = next(submission.glob(f"{_job_id()}_0_log.out"), submission)
        report_exit(folder, conclude_attempt(folder, attempt, srun_status, log))
    # In any other state Slurm is ending or requeueing the job itself, and `status` asks it which.
    return 1


def conclude_attempt(folder: RunFolder, attempt: str, srun_status: int, log: Path) -> Result:
    """Writes the run's final status once no rank is left, unless the ranks wrote it themselves."""
    result = read_result(folder)
    if result.is_final and result.attempt == attempt:
        return result
    if (request := folder.stop_request()) and request.at_once:
        return conclude(folder, "stopped", f"{request.cause}, without saving")
    if errors := recorded_errors(folder, attempt):
        return conclude(folder, "failed", str(errors[0]))
    said = log.read_text(errors="replace").strip().splitlines()[-3:] if log.is_file() else []
    return conclude(folder, "failed", f"srun ended with status {srun_status}: {'; '.join(said)} (see {log})")


def _wait(process: subprocess.Popen[bytes]) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.wait(0.5)
    return None


def _folder(submission: Path) -> RunFolder:
    runs = json.loads((submission / "runs.json").read_bytes())
    return FollowedFolder(Path(runs[int(os.environ["SLURM_ARRAY_TASK_ID"]) if len(runs) > 1 else 0]))


def _job_id() -> str:
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _restarts() -> int:
    """Returns how often Slurm has restarted the job. Restarts of a user's own allocation do not count."""
    return 0 if "PRIMUS_ATTEMPT" in os.environ else int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _attempt() -> str:
    return os.environ.get("PRIMUS_ATTEMPT") or attempt_name(f"{_job_id()}.{_restarts()}", int(os.environ[AGAIN]))


def _is_past_the_warning(config: Config) -> bool:
    """Returns whether Slurm's warning of the time limit is due. It comes once, and is lost if no rank is running."""
    began, ends = (int(os.environ.get(f"SLURM_JOB_{name}_TIME", 0)) for name in ("START", "END"))
    return bool(ends) and time.time() > ends - min(config.launcher.signal_seconds, (ends - began) / 2)


def _own_state() -> str:
    with contextlib.suppress(SchedulerError, KeyError):
        return job_states([_job_id()])[_job_id()].state
    return "RUNNING"
