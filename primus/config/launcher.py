"""Checks the Slurm settings, which are written into a batch script."""

import math
import re

from primus.config.schema.launch import LauncherSettings
from primus.errors import Refusal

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
