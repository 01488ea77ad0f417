"""The command and the variables that start one rank, wherever it runs."""

import sys
from collections.abc import Mapping
from pathlib import Path

import primus
from primus.config.schema import RunConfig
from primus.hardware.environment import rank_variables

CODE_ROOT = Path(primus.__file__).resolve().parent.parent
"""The folder that holds the running `primus` package."""


def worker_command(*arguments: str, code_root: Path = CODE_ROOT, python: str = sys.executable) -> list[str]:
    """Runs this very package by path: AMD's image has another one named `primus`."""
    return [python, "-P", "-u", str(code_root / "primus" / "worker" / "__main__.py"), *arguments]


def own_variables(config: RunConfig, shell: Mapping[str, str], rank: int, attempt: str) -> dict[str, str]:
    """What a rank gets on top of the shell's."""
    identity = {
        "RANK": str(rank),
        "LOCAL_RANK": shell.get("SLURM_LOCALID", str(rank)) if config.launcher.name == "slurm" else str(rank),
        "WORLD_SIZE": str(config.world_size),
        "PRIMUS_ATTEMPT": attempt,
    }
    return rank_variables(config, shell) | identity
