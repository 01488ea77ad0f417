"""Chooses the shell's variables that a container gets, and the caches and folders that they need."""

import contextlib
import getpass
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from primus.callbacks import variable_prefixes
from primus.config.places import absolute
from primus.config.schema import RunConfig
from primus.config.schema.launch import listed
from primus.hardware.detect import MASKS
from primus.launchers.containers.mounts import Mount

_LIBRARIES = (
    "AITER AMD AMDGCN BNXT CK CUBLAS CUDA CUDNN DIFFUSERS FI GLOO GPU HF HIP HIPBLASLT HSA IBV IONIC MAD MIOPEN MKL "
    "MLX5 MSCCL MSCCLPP NCCL NVTE OMP PRIMUS PYTORCH RCCL RDMAV ROCBLAS ROCR TE TENSILE TOKENIZERS TORCH TORCHDYNAMO "
    "TORCHINDUCTOR TRANSFORMERS TRITON UCX"
)
_PASSED = re.compile(
    rf"({'|'.join(_LIBRARIES.split())})_\w+|(?i:(https?|all|no)_proxy)|TZ|PYTHONHASHSEED|NET_OPTIONAL_RECV_COMPLETION"
    r"|SLURM_(JOB_ID|JOB_NODELIST|ARRAY_(JOB|TASK)_ID|RESTART_COUNT|PROCID|LOCALID|NODEID|NTASKS|CPUS_PER_TASK)"
    r"|SLURM_MEM_PER_NODE|SLURMD_NODENAME|SSL_CERT_FILE|REQUESTS_CA_BUNDLE"
)
_WRITTEN_FOLDER = re.compile(
    r"HF_(HOME|HUB_CACHE|DATASETS_CACHE)|(TRITON|TORCHINDUCTOR|MIOPEN_CUSTOM)_CACHE_DIR|MIOPEN_USER_DB_PATH"
    r"|AITER_JIT_DIR|TRITON_DUMP_DIR|TORCH_TRACE"
)
_WRITTEN_FILE = re.compile(
    r"PYTORCH_TUNABLEOP_(UNTUNED_)?FILENAME|HIPBLASLT_(TUNING|LOG)_FILE|NCCL_(DEBUG|\w+_DUMP)_FILE|AMD_LOG_LEVEL_FILE"
    r"|TORCH_\w+_TEMP_FILE|ROCBLAS_LOG_\w+_PATH|TE_HIPBLASLT_ALGO_SAVE"
)
"""Variables that name a file to write. Its folder is mounted, since libraries add a rank's number to the name."""
_READ = re.compile(
    r"\w+_FILE|HF_TOKEN_PATH|REQUESTS_CA_BUNDLE|\w+_OVERRIDE_PATH|MIOPEN_SYSTEM_DB_PATH|AITER_CONFIG_\w+"
    r"|TE_HIPBLASLT_ALGO_LOAD|MSCCL_ALGO_DIR"
)
_NAMES_A_PLACE = re.compile(r"\w+_(HOME|(LIB)?PATH|ROOT|DIR|CACHE|SITE)")
_NEVER_MISSED = re.compile(r"(CUDA|CUDNN|HIP|HSA|NCCL|RCCL|MKL|UCX)_\w*(HOME|PATH|ROOT|DIR)|PRIMUS_SITE")
"""Variables that are left out silently: the paths of the host's own libraries, and what only the launcher reads."""


@dataclass(frozen=True)
class Passed:
    """What a container gets from the host."""

    variables: dict[str, str]
    mounts: list[Mount]
    home: Path
    """The container's home folder. It lies in Primus's cache, so that compiled kernels are kept between runs."""

    def create_folders(self) -> None:
        """Creates the folders to be mounted. An engine would refuse a missing folder, or create it as root."""
        for folder in (self.home / ".cache", *(mount.source for mount in self.mounts if mount.writable)):
            folder.mkdir(parents=True, exist_ok=True)
        # So that a run inside finds the tokens and latents that one outside wrote.
        with contextlib.suppress(FileExistsError):
            (self.home / ".cache" / "primus").symlink_to(Path("..", ".."))


@dataclass(frozen=True)
class LibraryVariables:
    values: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The variables that are not passed in because they name a host's path that is missing or not mounted."""


def library_variables(config: RunConfig, shell: Mapping[str, str], own: Mapping[str, str]) -> LibraryVariables:
    """Chooses the shell's variables that configure a library, with the mounts for the paths that they name.

    The variables in `own`, which Primus sets, and those of `container.pass_env` are always passed in.
    """
    asked = {*listed(config.container.pass_env), *own}
    inside = [mount.target for mount in map(Mount.parse, listed(config.container.mounts))]
    found, of_callbacks = LibraryVariables(), variable_prefixes(config)
    for name, value in (dict(sorted(shell.items())) | dict(own)).items():
        if name not in asked and not _PASSED.fullmatch(name) and not name.startswith(of_callbacks):
            continue
        is_given = any(Path(value).is_relative_to(folder) for folder in (*inside, Path("/dev"), Path("/proc")))
        if value and not is_given and (mount := _mount_for(name, value)):
            found.values[name] = absolute(value)
            found.mounts.append(mount)
        elif name in asked or is_given or not _is_on_the_host(name, value):
            found.values[name] = value
        elif not _NEVER_MISSED.fullmatch(name):
            found.left_out.append(name)
    return found


def _mount_for(name: str, value: str) -> Mount | None:
    if _WRITTEN_FOLDER.fullmatch(name):
        return Mount.at(Path(absolute(value)), writable=True)
    if _WRITTEN_FILE.fullmatch(name):
        return Mount.at(Path(absolute(value)).parent, writable=True)
    if _READ.fullmatch(name) and os.path.exists(absolute(value)):  # noqa: PTH110 (it never raises)
        return Mount.at(Path(absolute(value)))
    return None


def _is_on_the_host(name: str, value: str) -> bool:
    return "/" in value and bool(_NAMES_A_PLACE.fullmatch(name) or _READ.fullmatch(name))


def passed_in(config: RunConfig, shell: Mapping[str, str], own: Mapping[str, str], *, with_gpus: bool) -> Passed:
    """Returns the variables, caches and home folder that a container gets. `own` are the variables that Primus sets.

    Passing all of the shell's variables would bring along the host's PATH, compilers and libraries, and every secret.
    """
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
    """Limits a Docker container to the GPUs that Slurm allotted.

    Slurm's masks count within the job's cgroup. Docker's containers are outside it, and see every GPU.
    """
    if not (allotted := shell.get("SLURM_STEP_GPUS")):
        return variables
    mask = "CUDA_VISIBLE_DEVICES" if config.hw.vendor == "nvidia" else "ROCR_VISIBLE_DEVICES"
    return {name: value for name, value in variables.items() if name not in MASKS} | {mask: allotted}


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())
