"""Asks Docker, Podman or Apptainer whether it works, and sees to it that it has a run's image."""

import fcntl
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from primus.config.schema.launch import Container
from primus.errors import Refusal, one_of
from primus.hardware.host import ask

ENGINES = ("docker", "podman", "apptainer")
REPOSITORY = "localhost/primus"
"""The name of Primus's image. It includes a host, so that no engine looks for a stranger's `primus` on Docker Hub."""
DEFAULT_IMAGE = f"{REPOSITORY}:latest"


class EngineUnavailable(Refusal):
    """The engine is missing, or cannot be used."""


def usual_engine() -> str:
    """Returns `docker`, or `podman` if only Podman is installed."""
    return next(filter(shutil.which, ENGINES[:2]), ENGINES[0])


def require_engine(engine: str) -> None:
    program = shutil.which(engine)
    if not program:
        others = [f"container={name}" for name in ENGINES if shutil.which(name)]
        raise EngineUnavailable(
            f"container={engine} needs {engine}, and it is not on the PATH. "
            f"Install it, or use {one_of([*others, 'container=none'])}."
        )
    if engine == "apptainer" or (answer := _info(program)).returncode == 0:
        return
    said = last_words(answer.stderr)
    if engine == "docker" and "permission denied" in answer.stderr.lower():
        raise EngineUnavailable(
            "You may not use Docker's daemon. Ask to join the docker group, or use container=podman."
        )
    if engine == "docker":
        raise EngineUnavailable(
            f"Docker's daemon does not answer ({said}). Start it with `sudo systemctl start docker`, "
            "or use container=podman."
        )
    raise EngineUnavailable(f"Podman does not work here ({said}). `podman info` says more.")


def is_rootless(engine: str) -> bool:
    """Returns whether root in a container is this user outside it."""
    if engine == "podman":
        return os.geteuid() != 0
    program = shutil.which(engine)
    # The second form is Podman's, which some systems install as `docker`.
    return bool(program and re.search(r'name=rootless|"rootless": ?true', _info(program).stdout))


def image_id(engine: str, image: str) -> str | None:
    """Returns the image's id, or None if this machine lacks the image."""
    answer = ask([engine, "image", "inspect", "--format", "{{.Id}}", image])
    return answer.stdout.strip() if answer.returncode == 0 else None


def is_file_image(container: Container) -> bool:
    return container.name == "apptainer" and not re.match(r"[a-z-]+:", container.image or "")


def require_image_files(container: Container) -> None:
    """Refuses an image file or an archive that does not exist. A login node can check this much of an image."""
    if is_file_image(container) and not Path(container.image or "").exists():
        raise Refusal(f"container.image={container.image} does not exist. `mad build container=apptainer` makes one.")
    if container.name != "none" and container.archive and not Path(container.archive).is_file():
        raise Refusal(f"container.archive={container.archive} is not a file. Write it with `{container.name} save`.")


def provide_image(container: Container) -> None:
    """Loads the archive if this machine needs it. An image in a registry is left for the engine to pull."""
    if container.name == "none":
        return
    engine, image = container.name, container.image or ""
    require_engine(engine)
    if engine == "apptainer":
        require_image_files(container)
    elif image_id(engine, image):
        return
    elif container.archive:
        require_image_files(container)
        _load(engine, image, container.archive)
    elif image.startswith("localhost/"):
        raise Refusal(
            f"{engine} has no image {image} on this machine. Build it with `mad build container={engine}`, "
            "or set container.image or container.archive."
        )


def last_words(text: str) -> str:
    return (text.strip().splitlines() or ["it gave no reason"])[-1].strip()


@functools.cache
def _info(program: str) -> "subprocess.CompletedProcess[str]":
    answer = ask([program, "info", "--format", "{{json .}}"])
    # With a format, older Docker clients exit 0 and put the daemon's absence in the document.
    if errors := re.search(r'"ServerErrors": ?\["(.*?)"[],]', answer.stdout):
        answer.returncode, answer.stderr = 1, errors[1]
    return answer


def _load(engine: str, image: str, archive: str) -> None:
    """Loads the archive. All of a node's ranks call this at once, so the first takes a lock and the rest wait."""
    with Path(tempfile.gettempdir(), f"primus-image-{os.getuid()}.lock").open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if image_id(engine, image):
            return
        answer = ask([engine, "load", "--input", archive], seconds=None)
        if answer.returncode:
            raise Refusal(f"{engine} cannot load container.archive={archive}: {last_words(answer.stderr)}")
    if not image_id(engine, image):
        raise Refusal(f"container.archive={archive} does not hold {image}. Save that image, or set container.image.")
