"""Starts one rank as a child process, and explains why it exited."""

import os
import re
import signal
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from primus.config.places import CODE_ROOT, worker_command
from primus.config.schema import RunConfig
from primus.hardware.environment import rank_variables
from primus.hardware.out_of_memory import exhausted_in, oom_kills
from primus.launchers.containers.mounts import Mount, run_mounts
from primus.launchers.containers.process import ContainerProcess, Invocation, invocation
from primus.launchers.lifeline import Child
from primus.runs.events import RankError, out_of_memory, record_error, recorded_errors
from primus.runs.folder import RunFolder
from primus.runs.tuning import TIMED_STATUS

_ENGINE_FAILURES = (125, 126, 127, 255)
"""Docker and Podman exit with 125 to 127, and Apptainer with 255, when the command never ran."""
_LOG_BYTES = 2**16
"""How much of a log is searched for the cause of an abort. The stacks of all threads come after the cause."""
_STEP_LINE = re.compile(r"^step=\d+ loss=.*", re.MULTILINE)
_SURVIVED = re.compile(r"^kernels\.\w+ is .*|^.*(start-up check|it raised|could not be found \().*", re.MULTILINE)
"""Matches the lines in which kernel selection or a start-up check quotes an error that the rank went on after."""


def start_rank(config: RunConfig, folder: RunFolder, rank: int, attempt: str) -> Child:
    with folder.log_file(rank).open("ab") as log:
        before = log.tell(), oom_kills()
        if config.container.name != "none":
            process: Child = ContainerProcess(
                config.container, rank_invocation(config, folder.path, rank, attempt), log
            )
        else:
            variables = os.environ | own_variables(config, os.environ, rank, attempt)
            process = Child(worker_command("run", str(folder.path)), log, is_rank=True, env=variables)
    process.log_start, process.oom_kills_before = before
    return process


def rank_invocation(config: RunConfig, path: Path, rank: int, attempt: str, code_root: Path = CODE_ROOT) -> Invocation:
    return invocation(
        config,
        ["run", str(path)],
        own_variables(config, os.environ, rank, attempt),
        [Mount.at(path, writable=True), *run_mounts(config)],
        label=f"rank{rank}",
        with_gpus=config.needs_ranks and not config.on_cpu,
        code_root=code_root,
    )


def container_command(config: RunConfig, path: Path, code_root: Path) -> str | None:
    """Returns rank 0's container command as a dry run shows it, or None if the run uses no container."""
    return None if config.container.name == "none" else rank_invocation(config, path, 0, "ATTEMPT", code_root).shown


def record_silent_exit(folder: RunFolder, attempt: str, rank: int, process: Child) -> None:
    """Records an error for a rank that exited without recording one.

    It is marked as the cause, so that it is shown before the errors of the ranks that lost their connection to it.
    """
    if process.status == TIMED_STATUS or any(error.rank == rank for error in recorded_errors(folder, attempt)):
        return
    with folder.log_file(rank).open("rb") as log:
        log.seek(max(process.log_start, log.seek(0, os.SEEK_END) - _LOG_BYTES))
        text = log.read().decode(errors="replace")
    since_last_step = _SURVIVED.sub("", _STEP_LINE.split(text)[-1])
    if process.status in (1, -signal.SIGABRT) and (memory := exhausted_in(since_last_step)):
        record_error(folder, attempt, out_of_memory(rank, *memory))
        return
    lines = text[-4000:].splitlines()[-12:]
    why = _explain_exit(process.status)
    if isinstance(process, ContainerProcess) and process.returncode in _ENGINE_FAILURES:
        said = [line for line in lines if line.strip() and "--help" not in line] or ["it gave no reason"]
        why = f"{process.engine} could not start the container: {said[-1]}"
    error = RankError(rank, why, "\n".join(lines), is_cause=True)
    was_killed_for_memory = process.status == -signal.SIGKILL and oom_kills() > process.oom_kills_before
    record_error(folder, attempt, replace(error, exhausted="host") if was_killed_for_memory else error)


def _explain_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which is how Linux ends a process when the machine runs out of memory"
    if -code in set(signal.Signals):
        return f"killed by {signal.Signals(-code).name}"
    return f"exited with status {code} before the last step"


def own_variables(config: RunConfig, shell: Mapping[str, str], rank: int, attempt: str) -> dict[str, str]:
    """Returns the variables that Primus sets for a rank, on top of the shell's."""
    identity = {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank) if config.runs_here else shell.get("SLURM_LOCALID", str(rank % config.gpus_per_node)),
        "WORLD_SIZE": str(config.world_size),
        "PRIMUS_ATTEMPT": attempt,
    }
    return rank_variables(config, shell) | identity
