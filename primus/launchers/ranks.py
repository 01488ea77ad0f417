"""Starts one rank as a child process, and explains why it exited."""

import os
import signal
from collections.abc import Mapping
from pathlib import Path

from primus.config.convert import resolved
from primus.config.places import CODE_ROOT, worker_command
from primus.config.schema import RunConfig
from primus.hardware.environment import rank_variables
from primus.launchers.containers.engines import provide_image
from primus.launchers.containers.mounts import Mount, run_mounts
from primus.launchers.containers.process import ContainerProcess, Invocation, invocation
from primus.launchers.lifeline import Child
from primus.plugins import use_copies
from primus.runs.events import RankError, record_error, recorded_errors
from primus.runs.folder import RunFolder

_ENGINE_FAILURES = (125, 126, 127, 255)
"""Docker and Podman exit with 125 to 127, and Apptainer with 255, when the command never ran."""


def start_rank(config: RunConfig, folder: RunFolder, rank: int, attempt: str) -> Child:
    with folder.log_file(rank).open("ab") as log:
        if config.container.name != "none":
            return ContainerProcess(config.container, rank_invocation(config, folder.path, rank, attempt), log)
        variables = os.environ | own_variables(config, os.environ, rank, attempt)
        return Child(worker_command("run", str(folder.path)), log, is_rank=True, env=variables)


def run_rank(path: str | os.PathLike[str], rank: int, attempt: str) -> int:
    """Runs one rank to its end, and returns its exit status. A plug-in's scheduler calls this for each rank.

    `attempt` names this start of the run, and must be the same on all ranks.
    """
    use_copies((folder := RunFolder(Path(path))).plugins)
    provide_image((config := resolved(folder.read_config())).container)
    process = start_rank(config, folder, rank, attempt)
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    return process.wait()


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
    if any(error.rank == rank for error in recorded_errors(folder, attempt)):
        return
    with folder.log_file(rank).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
        lines = log.read().decode(errors="replace").splitlines()[-12:]
    why = _explain_exit(process.status)
    if isinstance(process, ContainerProcess) and process.returncode in _ENGINE_FAILURES:
        said = [line for line in lines if line.strip() and "--help" not in line] or ["it gave no reason"]
        why = f"{process.engine} could not start the container: {said[-1]}"
    record_error(folder, attempt, RankError(rank, why, "\n".join(lines), is_cause=True))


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
