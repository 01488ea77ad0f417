"""Runs one worker in a container: the engine's command line, and the process that stands for the container.

Each rank has a container of its own that shares the host's network, memory and processes. So the ranks find
each other as they do on bare metal, and one supervisor serves both.
"""

import contextlib
import csv
import io
import os
import resource
import shlex
import signal
import subprocess
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from primus.config.places import CODE_ROOT, worker_command
from primus.config.schema import RunConfig
from primus.config.schema.launch import Container, listed
from primus.hardware.host import ask
from primus.hardware.match import AMD_DRIVER
from primus.launchers.containers.engines import is_rootless
from primus.launchers.containers.environment import Passed, passed_in
from primus.launchers.containers.mounts import Mount, fewest
from primus.launchers.lifeline import Child

DEVICES = Path("/dev")
_MOST_OPEN_FILES = 1048576
"""Linux's default ceiling, which a limit of "unlimited" does not lift."""
_EXIT_SECONDS = 5

Option = tuple[str, ...]


@dataclass(frozen=True)
class Invocation:
    """The engine's command for one container."""

    name: str
    lines: list[Option]
    """The command, in groups of words that are shown on one line."""
    environment: dict[str, str]
    """The variables that the engine's client needs on top of the shell's. They can hold secrets."""
    passed: Passed

    @property
    def command(self) -> list[str]:
        return [word for line in self.lines for word in line]

    @property
    def shown(self) -> str:
        """Formats the command for a shell. A value that comes from the shell is shown as its variable's name."""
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
    """Builds the command that runs the worker with `arguments` in a container. It creates nothing."""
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
    """Returns Docker's options, which Podman takes too. They differ in which user the rank runs as."""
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
    """Returns Apptainer's options. It already runs as the user, with the host's network, processes and devices."""
    return [
        ("apptainer", "exec", "--cleanenv", "--no-eval", "--no-mount", "cwd,hostfs"),
        ("--home", str(passed.home), "--cwd", str(passed.home)),
        *([("--nv" if vendor == "nvidia" else "--rocm",)] if vendor else []),
    ]


def _vendor(config: RunConfig) -> str:
    """Returns the GPUs' vendor. With `hw=generic` on a cluster, only the compute node's driver can tell."""
    return config.hw.vendor or ("amd" if AMD_DRIVER.exists() else "nvidia")


def _mount_option(mount: Mount) -> str:
    """Formats a `--mount` value. All three engines read it as a line of CSV, so a path may hold commas and colons."""
    fields = ["type=bind", f"source={mount.source}", f"destination={mount.target}"]
    csv.writer(line := io.StringIO()).writerow(fields if mount.writable else [*fields, "readonly"])
    return line.getvalue().removesuffix("\r\n")


def _umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask
