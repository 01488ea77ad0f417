"""A container's environment: the libraries' variables, a home of its own, and its caches."""

import contextlib
import getpass
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from primus.config.places import absolute
from primus.config.schema import RunConfig
from primus.hardware.detect import MASKS
from primus.plan.container_env import library_variables
from primus.plan.mounts import Mount


@dataclass(frozen=True)
class Passed:
    variables: dict[str, str]
    mounts: list[Mount]
    home: Path
    """Inside Primus's cache: the user's own is not mounted, and kernels compiled here are worth keeping."""

    def create_folders(self) -> None:
        """An engine would refuse a missing one, or create it as root."""
        for folder in (self.home / ".cache", *(mount.source for mount in self.mounts if mount.writable)):
            folder.mkdir(parents=True, exist_ok=True)
        # So that a run inside finds the tokens and latents that one outside wrote.
        with contextlib.suppress(FileExistsError):
            (self.home / ".cache" / "primus").symlink_to(Path("..", ".."))


def passed_in(config: RunConfig, shell: Mapping[str, str], own: Mapping[str, str], *, with_gpus: bool) -> Passed:
    """`own` are the variables that Primus sets, which always go in."""
    cache = Path(absolute({**shell, **own}.get("XDG_CACHE_HOME") or "~/.cache"))
    libraries = library_variables(config, {**shell, "HF_HOME": shell.get("HF_HOME") or f"{cache}/huggingface"}, own)
    variables = libraries.values
    if with_gpus and config.container.name == "docker" and not config.env.keys() & set(MASKS):
        variables = _on_slurms_gpus(config, shell, variables)

    home = cache / "primus" / "home"
    # torch asks for the user's name, and the image has no account with this number.
    variables |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache"), "USER": _user_name()}
    caches = [cache / "primus", *([Path(config.data.cache_dir)] if config.data.cache_dir else [])]
    return Passed(variables, [Mount.at(path, writable=True) for path in caches] + libraries.mounts, home)


def _on_slurms_gpus(config: RunConfig, shell: Mapping[str, str], variables: dict[str, str]) -> dict[str, str]:
    """Slurm's masks count within the job's cgroup. Docker's containers are outside it, and see every GPU."""
    if not (allotted := shell.get("SLURM_STEP_GPUS")):
        return variables
    mask = "CUDA_VISIBLE_DEVICES" if config.hw.vendor == "nvidia" else "ROCR_VISIBLE_DEVICES"
    return {name: value for name, value in variables.items() if name not in MASKS} | {mask: allotted}


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())
