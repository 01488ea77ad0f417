"""A run's settings as sbatch and srun options, and the batch script that submitit makes of them."""

import os
import shlex
import sys
from pathlib import Path
from typing import Any

from primus.config.launcher import time_limit_seconds
from primus.config.places import worker_command
from primus.config.schema import RunConfig
from primus.errors import Refusal

_NAMED = (
    "partition",
    "account",
    "qos",
    "time",
    "mem",
    "cpus_per_task",
    "constraint",
    "nodelist",
    "exclude",
    "reservation",
)
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}


def uses_allocation(config: RunConfig) -> bool:
    return config.launcher.name == "slurm" and config.launcher.use_allocation and "SLURM_JOB_ID" in os.environ


def shape(config: RunConfig) -> dict[str, int]:
    nodes, ranks = (config.nodes, config.gpus_per_node or 1) if config.needs_ranks else (1, 1)
    return {"nodes": nodes, "ntasks-per-node": ranks}


def sbatch_options(config: RunConfig) -> dict[str, Any]:
    launcher, own = config.launcher, _flags(config.launcher.sbatch)
    options: dict[str, Any] = {name.replace("_", "-"): getattr(launcher, name) for name in _NAMED}
    if not config.on_cpu and config.needs_ranks:
        if not own.keys() & _GPU_OPTIONS:
            options["gpus-per-node"] = config.gpus_per_node
        # A job on all of a node's GPUs should have its CPUs too, not Slurm's one for each task.
        options["exclusive"] = config.gpus_per_node == config.hw.gpus
    # --exclusive grants every CPU, and still only the memory that was asked for. 0 asks for all of it.
    if (options | own).get("exclusive") is True and not (launcher.mem or own.keys() & _MEMORY_OPTIONS):
        options["mem"] = "0"
    warning = min(launcher.signal_seconds, time_limit_seconds(launcher.time or "0") / 2)
    options |= {"signal": f"USR2@{int(warning)}", "requeue": "no-requeue" not in own}
    return {name: value for name, value in (shape(config) | options | own).items() if value not in (None, False)}


def srun_options(config: RunConfig) -> list[str]:
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    options = {"kill-on-bad-exit": "1", "cpus-per-task": config.launcher.cpus_per_task, "export": "ALL"}
    options |= _flags(config.launcher.srun)
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]


def executor(config: RunConfig, submission: Path, runs: int) -> Any:
    """submitit's executor for one job, or for an array of `runs` that need the same resources."""
    import submitit

    if any(character in str(submission) for character in "%\\\n"):
        raise Refusal(f"Slurm reads % and \\ in {submission.parent.parent} as patterns. Choose another run.dir.")
    # Its constructor refuses a machine without Slurm, where a dry run must still work.
    anywhere = type("Executor", (submitit.SlurmExecutor,), {"affinity": classmethod(lambda _: 1)})
    made = anywhere(submission)
    finish = shlex.join(step_command(config, submission, "slurm-finish"))
    made.update_parameters(
        job_name="primus-sweep" if runs > 1 else "".join(filter(str.isprintable, config.run.name or "primus")),
        time=None,
        wckey=None,
        stderr_to_stdout=True,
        array_parallelism=config.launcher.parallel,
        additional_parameters=sbatch_options(config),
        srun_args=srun_options(config),
        setup=[*config.launcher.setup_lines, "set +e", "trap : TERM  # outlive the ranks, to record how they ended"],
        teardown=[f"exec {finish} $?"],
    )
    if runs > 1:
        made.parameters["map_count"] = runs
    return made


def script(config: RunConfig, submission: Path, runs: int = 1) -> str:
    command = shlex.join(step_command(config, submission, "slurm-task"))
    return executor(config, submission, runs)._make_submission_file_text(command, "")


def step_command(config: RunConfig, submission: Path, verb: str) -> list[str]:
    """Runs the copy of the code that was made at submission."""
    python = config.launcher.python or sys.executable
    return worker_command(verb, str(submission), code_root=submission / "code", python=python)


def _flags(options: dict[str, str]) -> dict[str, Any]:
    switches = {"true": True, "": True, "false": False}
    return {name.replace("_", "-"): switches.get(value, value) for name, value in options.items()}
