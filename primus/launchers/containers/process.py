"""Runs one worker in a container: the engine's command line, and the process that stands for the container.

Each rank has a container of its own that shares the host's network, memory and processes. So the ranks find
each other as they do on bare metal, and one supervisor serves both.
"""

import contextlib
import csv
import getpass
import io
import os
import re
import resource
import shlex
import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from primus.config.places import CODE_ROOT, absolute, worker_command
from primus.config.schema import RunConfig
from primus.config.schema.launch import Container, listed
from primus.hardware.detect import MASKS
from primus.hardware.host import ask
from primus.hardware.match import AMD_DRIVER
from primus.launchers.containers.engines import is_rootless
from primus.launchers.containers.mounts import Mount, fewest
from primus.launchers.lifeline import Child

DEVICES = Path("/dev")
_MOST_OPEN_FILES = 1048576
"""Linux's default ceiling, which a limit of "unlimited" does not lift."""
_EXIT_SECONDS = 5

Option = tuple[str, ...]
_LIBRARIES = (
    "AITER AMD AMDGCN BNXT CK CUBLAS CUDA CUDNN DIFFUSERS FI GLOO GPU HF HIP HIPBLASLT HSA IBV IONIC MAD MIOPEN MKL "
    "MLX5 MSCCL MSCCLPP NCCL NVTE OMP PRIMUS PYTORCH RCCL RDMAV ROCBLAS ROCR TE TENSILE TOKENIZERS TORCH TORCHDYNAMO "
    "TORCHINDUCTOR TRANSFORMERS TRITON UCX WANDB"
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
"""Their folders are mounted: the libraries put a rank's or a device's number into the name."""
_READ = re.compile(
    r"\w+_FILE|HF_TOKEN_PATH|REQUESTS_CA_BUNDLE|\w+_OVERRIDE_PATH|MIOPEN_SYSTEM_DB_PATH|AITER_CONFIG_\w+"
    r"|TE_HIPBLASLT_ALGO_LOAD|MSCCL_ALGO_DIR"
)
_NAMES_A_PLACE = re.compile(r"\w+_(HOME|(LIB)?PATH|ROOT|DIR|CACHE|SITE)")
_NEVER_MISSED = re.compile(r"(CUDA|CUDNN|HIP|HSA|NCCL|RCCL|MKL|UCX)_\w*(HOME|PATH|ROOT|DIR)|PRIMUS_SITE")
"""Where the host's own copy of a library is installed, and what only the launcher reads."""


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


@dataclass(frozen=True)
class Invocation:
    name: str
    lines: list[Option]
    """The command, with the words that belong together kept together."""
    environment: dict[str, str]
    """What the engine's client needs on top of the shell's variables. It can hold secrets."""
    passed: Passed

    @property
    def command(self) -> list[str]:
        return [word for line in self.lines for word in line]

    @property
    def shown(self) -> str:
        """For a shell, with the name of each of its variables in place of the value."""
        assignments = [
            f'{key}="${name}"' if os.environ.get(name) == value else f"{key}={shlex.quote(value)}"
            for key, value in self.environment.items()
            for name in [key.removeprefix("APPTAINERENV_")]
        ]
        return " \\\n  ".join([*assignments, *map(shlex.join, self.lines)])


def invocation(
    config: RunConfig,
    arguments: Sequence[str],
    variables: Mapping[str, str],
    mounts: Sequence[Mount],
    *,
    label: str,
    with_gpus: bool,
    code_root: Path = CODE_ROOT,
) -> Invocation:
    """`arguments` are the worker's. Nothing is created."""
    container, name = config.container, f"primus-{uuid.uuid4().hex[:12]}-{label}"
    passed = passed_in(config, os.environ, variables, with_gpus=with_gpus)
    # The package and not the folder around it, which may be the host's site-packages.
    needed = fewest([Mount.at(code_root / "primus"), *passed.mounts, *mounts])
    vendor = _vendor(config) if with_gpus else None
    environment: dict[str, str] = {}
    if container.name == "apptainer":
        lines = _apptainer_options(passed, vendor)
        environment = {f"APPTAINERENV_{key}": value for key, value in passed.variables.items() if key != "HOME"}
        start: Option = (container.image or "", container.python)
    else:
        lines = [*_docker_options(container.name, name, passed), *_gpu_options(container.name, vendor)]
        # Whatever came from the shell goes by name, so that a secret is in no command line.
        lines += [("--env", k if os.environ.get(k) == v else f"{k}={v}") for k, v in passed.variables.items()]
        start = ("--entrypoint", container.python, container.image or "")
    lines += [("--mount", _mount_option(mount)) for mount in needed]
    lines += [(option,) for option in listed(container.options)]
    lifeline = ("-P", str(code_root / "primus" / "launchers" / "lifeline.py"), f"{_umask():03o}")
    lines += [start, lifeline, tuple(worker_command(*arguments, code_root=code_root, python=container.python))]
    return Invocation(name, lines, environment, passed)


class ContainerProcess(Child):
    """The engine's client, which passes on signals and the exit status."""

    def __init__(self, container: Container, call: Invocation, log: IO[bytes]) -> None:
        self.engine, self._name = container.name, call.name
        call.passed.create_folders()
        super().__init__(call.command, log, is_rank=True, env=os.environ | call.environment, stdin=subprocess.PIPE)

    @property
    def status(self) -> int:
        return 128 - self.returncode if 128 < self.returncode <= 128 + signal.SIGRTMAX else self.returncode

    def end(self) -> None:
        """Ends this container, which its random name tells from every other."""
        assert self.stdin
        self.stdin.close()  # the lifeline
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(_EXIT_SECONDS)
        super().end()
        if self.engine != "apptainer" and self.returncode:
            ask([self.engine, "rm", "--force", self._name])


def _docker_options(engine: str, name: str, passed: Passed) -> list[Option]:
    """Podman takes the same, but for whose account the rank has."""
    rootless = is_rootless(engine)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    open_files = open_files if 0 < open_files < _MOST_OPEN_FILES else _MOST_OPEN_FILES
    # RDMA pins memory, and only a daemon that is root can raise the limit.
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] if rootless else -1
    lines: list[Option] = [
        (engine, "run", "--rm", "--interactive", "--name", name),
        # RCCL's ranks open each other's GPU memory by process number.
        ("--network", "host", "--ipc", "host", "--pid", "host"),
        ("--ulimit", f"memlock={locked}", "--ulimit", f"nofile={open_files}"),
        ("--workdir", str(passed.home)),
        ("--user", "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"),
    ]
    if engine == "podman":
        # Its defaults stop at 2048 threads, and under SELinux hide mounts that are not relabelled.
        lines.append(("--pids-limit", "-1", "--security-opt", "label=disable"))
    if rootless:
        return [*lines, ("--group-add", "keep-groups")] if engine == "podman" else lines
    return lines + [("--group-add", str(group)) for group in sorted(set(os.getgroups()) - {os.getgid()})]


def _gpu_options(engine: str, vendor: str | None) -> list[Option]:
    if vendor is None:
        return []
    lines: list[Option] = [("--security-opt", "seccomp=unconfined", "--cap-add", "SYS_PTRACE")]
    if (DEVICES / "infiniband").exists():
        lines.append(("--device", "/dev/infiniband"))
    if vendor == "nvidia":
        return [*lines, ("--gpus", "all") if engine == "docker" else ("--device", "nvidia.com/gpu=all")]
    lines.append(("--device", "/dev/kfd", "--device", "/dev/dri"))
    if is_rootless(engine):
        return lines
    # By number too: the image's `video` and `render` need not be the host's.
    owners = {path.stat().st_gid for path in (*DEVICES.glob("kfd"), *DEVICES.glob("dri/render*"))}
    return lines + [("--group-add", group) for group in ("video", *map(str, sorted(owners - {0, *os.getgroups()})))]


def _apptainer_options(passed: Passed, vendor: str | None) -> list[Option]:
    """It already runs as the user, with the host's network, memory, processes and devices."""
    return [
        ("apptainer", "exec", "--cleanenv", "--no-eval", "--no-mount", "cwd,hostfs"),
        ("--home", str(passed.home), "--cwd", str(passed.home)),
        *([("--nv" if vendor == "nvidia" else "--rocm",)] if vendor else []),
    ]


def _vendor(config: RunConfig) -> str:
    """`hw=generic` on a cluster has none until it is on a node."""
    return config.hw.vendor or ("amd" if AMD_DRIVER.exists() else "nvidia")


def _mount_option(mount: Mount) -> str:
    """All three engines read it as a line of CSV, so a path may hold commas and colons."""
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    csv.writer(line := io.StringIO()).writerow(fields if mount.writable else [*fields, "readonly"])
    return line.getvalue().removesuffix("\r\n")


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


@dataclass(frozen=True)
class LibraryVariables:
    values: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Those that name something on the host which the user may have meant the ranks to have."""


def library_variables(config: RunConfig, shell: Mapping[str, str], own: Mapping[str, str]) -> LibraryVariables:
    """`own` are the variables that Primus sets. They always go in, as those of `container.pass_env` do."""
    asked = {*listed(config.container.pass_env), *own}
    inside = [mount.target for mount in map(Mount.parse, listed(config.container.mounts))]
    found = LibraryVariables()
    for name, value in (dict(sorted(shell.items())) | dict(own)).items():
        if name not in asked and not _PASSED.fullmatch(name):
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
    """`own` are the variables that Primus sets, which always go in.

    All of the shell's variables would bring along the host's PATH, compilers and libraries, and every secret.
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
