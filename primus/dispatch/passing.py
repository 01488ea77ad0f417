"""Which of the shell's variables a container gets, and the caches that they name.

All of them would bring the host's PATH, compilers and libraries along, and every secret that the user has.
"""

import contextlib
import getpass
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from primus.config.places import absolute
from primus.config.schema import RunConfig
from primus.config.schema.launch import listed
from primus.plan.mounts import Mount

_LIBRARIES = (
    "AITER AMD CUBLAS CUDA CUDNN DIFFUSERS FI GLOO GPU HF HIP HIPBLASLT HSA MAD MIOPEN MKL MSCCLPP NCCL NVTE OMP "
    "PRIMUS PYTORCH RCCL ROCBLAS ROCR TOKENIZERS TORCH TORCHDYNAMO TORCHINDUCTOR TRANSFORMERS TRITON UCX WANDB"
)
_PASSED = re.compile(
    rf"({'|'.join(_LIBRARIES.split())})_\w+|(?i:(https?|all|no)_proxy)|TZ|PYTHONHASHSEED|NET_OPTIONAL_RECV_COMPLETION"
    r"|SLURM_(JOB_ID|JOB_NODELIST|ARRAY_(JOB|TASK)_ID|RESTART_COUNT|PROCID|LOCALID|NODEID|NTASKS|CPUS_PER_TASK)"
    r"|SLURM_MEM_PER_NODE|SLURMD_NODENAME"
)
_ON_THE_HOST = re.compile(r"\w+_(HOME|PATH|ROOT|DIR|FILE|CACHE|SITE)")
_WRITTEN = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_READ = ("HF_TOKEN_PATH", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NCCL_TOPO_FILE", "NCCL_CONF_FILE")
_MASKS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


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
    asked = listed(config.container.pass_env)
    variables = {
        name: value
        for name, value in sorted(shell.items())
        if name in asked or (_PASSED.fullmatch(name) and not (_ON_THE_HOST.fullmatch(name) and "/" in value))
    } | dict(own)
    if with_gpus and config.container.name == "docker" and not config.env.keys() & set(_MASKS):
        variables = _on_slurms_gpus(config, shell, variables)

    known = {**shell, **own}
    cache = Path(absolute(known.get("XDG_CACHE_HOME") or "~/.cache"))
    home = cache / "primus" / "home"
    named = {name: Path(absolute(known[name])) for name in (*_WRITTEN, *_READ) if known.get(name)}
    written = {"HF_HOME": cache / "huggingface"} | {name: path for name, path in named.items() if name in _WRITTEN}
    read = {name: path for name, path in named.items() if name in _READ and path.is_file()}
    variables |= {name: str(path) for name, path in (written | read).items()}
    # torch asks for the user's name, and the image has no account with this number.
    variables |= {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache"), "USER": _user_name()}
    caches = [cache / "primus", *written.values(), *([Path(config.data.cache_dir)] if config.data.cache_dir else [])]
    mounts = [Mount.at(path, writable=True) for path in caches]
    return Passed(variables, mounts + [Mount.at(path) for path in read.values()], home)


def _on_slurms_gpus(config: RunConfig, shell: Mapping[str, str], variables: dict[str, str]) -> dict[str, str]:
    """Slurm's masks count within the job's cgroup. Docker's containers are outside it, and see every GPU."""
    if not (allotted := shell.get("SLURM_STEP_GPUS")):
        return variables
    mask = "CUDA_VISIBLE_DEVICES" if config.hw.vendor == "nvidia" else "ROCR_VISIBLE_DEVICES"
    return {name: value for name, value in variables.items() if name not in _MASKS} | {mask: allotted}


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())
