"""A run's Slurm settings: their checks, their sbatch and srun options, and the batch script."""

import math
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from primus.config.schema import RunConfig
from primus.config.schema.launch import LauncherSettings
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


def time_limit_seconds(text: str) -> float:
    """Slurm's spellings: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    match = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,7}){0,2})", text)
    if not match:
        raise Refusal(f"launcher.time={text} is not one of Slurm's times. Use minutes, H:MM:SS or D-HH:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60 or math.inf  # Slurm rounds up to minutes, and reads 0 as no limit


def check_launcher(launcher: LauncherSettings) -> None:
    if launcher.time:
        time_limit_seconds(launcher.time)
    texts = {name: value for name, value in vars(launcher).items() if isinstance(value, str) and name != "setup"}
    for command in ("sbatch", "srun"):
        for name, value in getattr(launcher, command).items():
            if not re.fullmatch(r"[a-z][a-z0-9_-]+", name):
                raise Refusal(f"launcher.{command}.{name} is not an option's long name, such as mail-type.")
            if instead := _RESERVED.get(name.replace("_", "-")):
                raise Refusal(f"launcher.{command}.{name} is set by Primus. Use {instead}.")
            texts[f"{command}.{name}"] = value
    for name, value in texts.items():
        if not value.isprintable():
            raise Refusal(f"launcher.{name} has a line break or a control character. Keep it to one line.")


def uses_allocation(config: RunConfig) -> bool:
    return config.launcher.use_allocation and "SLURM_JOB_ID" in os.environ


def shape(config: RunConfig) -> dict[str, int]:
    nodes, ranks = (config.nodes, config.gpus_per_node) if config.needs_ranks else (1, 1)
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
        job_name="primus-sweep" if runs > 1 else "".join(filter(str.isprintable, config.run.name)),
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
    program = submission / "code" / "primus" / "launchers" / "slurm" / "__main__.py"
    return [config.launcher.python or sys.executable, "-P", "-u", str(program), verb, str(submission)]


def _flags(options: dict[str, str]) -> dict[str, Any]:
    switches = {"true": True, "": True, "false": False}
    return {name.replace("_", "-"): switches.get(value, value) for name, value in options.items()}
