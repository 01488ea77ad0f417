"""Turns a run's settings into options for sbatch and srun."""

import math
import re
from typing import Any

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.launchers.slurm.shell import MEMORY_OPTIONS, shell_options
from primus.plugins import task_of

_NAMED = (
    *("partition", "account", "qos", "time", "mem", "cpus_per_task", "constraint", "nodelist", "exclude"),
    "reservation",
)
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-task"}


def time_limit_seconds(text: str, key: str = "launcher.time") -> float:
    """Converts a time limit in any of Slurm's formats to seconds: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return math.inf
    match = re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,7}){0,2})", text)
    if not match:
        raise Refusal(f"{key}={text} is not one of Slurm's times. Use minutes, H:MM:SS or D-HH:MM:SS.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60 or math.inf  # Slurm rounds up to minutes, and reads 0 as no limit


def job_size(config: RunConfig) -> dict[str, int]:
    """Returns the options for the job's number of nodes and of tasks on each."""
    nodes, ranks = task_of(config).processes(config)
    return {"nodes": nodes, "ntasks-per-node": ranks}


def sbatch_options(config: RunConfig) -> dict[str, Any]:
    """Returns the job's sbatch options, by their long names.

    Later sources override earlier ones: Primus's defaults, the shell's `SBATCH_*` variables, the named keys such as
    `launcher.partition`, and `launcher.sbatch`.
    """
    launcher, own = config.launcher, parse_options(config.launcher.sbatch)
    named = {name.replace("_", "-"): value for name in _NAMED if (value := getattr(launcher, name)) is not None}
    with_gpus = not config.on_cpu and config.needs_ranks
    options: dict[str, Any] = {}
    if with_gpus:
        _, gpus = task_of(config).processes(config)
        if not own.keys() & _GPU_OPTIONS:
            options["gpus-per-node"] = gpus
        # A job on all of a node's GPUs should have its CPUs too, not Slurm's one for each task.
        options["exclusive"] = gpus == config.hw.gpus
    elif task_of(config).takes_all_cores(config):
        options["exclusive"] = not launcher.cpus_per_task
    whole_node = {"exclusive"} if options.get("exclusive") else set()
    options = named | options | shell_options({*named, *own, *whole_node}, with_gpus=with_gpus)
    # --exclusive grants every CPU, and still only the memory that was asked for. 0 asks for all of it.
    if (options | own).get("exclusive") is True and not (options | own).keys() & MEMORY_OPTIONS:
        options["mem"] = "0"
    warning = min(launcher.signal_seconds, time_limit_seconds(options.get("time", "0")) / 2)
    options |= {"signal": f"USR2@{int(warning)}", "requeue": "no-requeue" not in own}
    return {name: value for name, value in (job_size(config) | options | own).items() if value not in (None, False)}


def srun_options(config: RunConfig) -> list[str]:
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    options = {"kill-on-bad-exit": "1", "cpus-per-task": config.launcher.cpus_per_task, "export": "ALL"}
    return as_arguments(options | parse_options(config.launcher.srun))


def as_arguments(options: dict[str, Any]) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items() if value]


def parse_options(options: dict[str, str]) -> dict[str, Any]:
    switches = {"true": True, "": True, "false": False}
    return {name.replace("_", "-"): switches.get(value, value) for name, value in options.items()}
