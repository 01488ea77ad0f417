"""Runs ranks in Docker, Podman or Apptainer. This module refuses a container that cannot start."""

import os
import re
from pathlib import Path

from primus.config.convert import is_variable_name, updated
from primus.config.places import absolute, is_writable, user_cache
from primus.config.schema import RunConfig
from primus.config.schema.launch import Container, listed
from primus.errors import Refusal, one_of
from primus.launchers.containers import engines
from primus.launchers.containers.environment import library_variables
from primus.launchers.containers.mounts import Mount, fewest, run_mounts

_PART = r"[a-z0-9]+(?:(?:\.|_{1,2}|-+)[a-z0-9]+)*"
_REFERENCE = re.compile(
    rf"(?:[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]+)?/)?{_PART}(?:/{_PART})*(?::\w[\w.-]{{0,127}})?(?:@sha256:[0-9a-f]{{64}})?",
    re.ASCII,
)


def resolve_container(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """Returns the config with its container checked and its paths absolute, and notes for the user.

    Every other part of the config must already be resolved.
    """
    container = config.container
    if container.name == "none":
        return config, []
    if container.name not in engines.ENGINES:
        raise Refusal(f"container={container.name} is not an engine that Primus drives. Use {one_of(engines.ENGINES)}.")
    _check_words(container)
    if config.runs_here and not is_writable(user_cache()):
        raise Refusal(
            f"A container keeps its home in {user_cache()}, which is read-only. Export another XDG_CACHE_HOME."
        )
    changes = {
        "container.image": _image(container),
        "container.archive": container.archive and absolute(container.archive),
        "container.mounts": [str(_existing(text, config)) for text in listed(container.mounts)],
    }
    config = updated(config, changes)
    libraries = library_variables(config, os.environ, config.env)
    own_folder = [Mount.at(Path(absolute(config.run.dir)))] if config.run.dir else []
    fewest([*run_mounts(config), *libraries.mounts, *own_folder])
    notes = [*_check_engine(config), *_notes(config)]
    if libraries.left_out:
        notes.append(
            f"The container does not get {', '.join(libraries.left_out)}: each names a path on the host that is "
            "missing or not mounted. To pass one in, add its path to container.mounts."
        )
    return config, notes


def check_reference(key: str, image: str) -> None:
    if not _REFERENCE.fullmatch(image):
        raise Refusal(
            f"{key}={image} is not an image's name. It is lower case with no stray slash, "
            "such as registry.example.com/team/primus:v1."
        )


def _image(container: Container) -> str:
    if container.name != "apptainer":
        if (container.image or "").endswith(".sif"):
            raise Refusal(f"container.image={container.image} is Apptainer's kind of image. Use container=apptainer.")
        check_reference("container.image", container.image or engines.DEFAULT_IMAGE)
        return container.image or engines.DEFAULT_IMAGE
    if container.archive:
        raise Refusal("container.archive is for Docker and Podman. Give Apptainer a file as container.image.")
    if not container.image:
        raise Refusal("container=apptainer needs container.image=FILE.sif. `mad build container=apptainer` makes one.")
    if not engines.is_file_image(container) and "://" not in container.image:
        raise Refusal(f"Apptainer needs a file or a URI, such as container.image=docker://{container.image}.")
    return absolute(container.image) if engines.is_file_image(container) else container.image


def _check_words(container: Container) -> None:
    if not all(map(is_variable_name, listed(container.pass_env))):
        raise Refusal("container.pass_env takes variables' names, as in [A,B]. For a value, use +env.NAME=value.")
    for option in listed(container.options):
        if not option.startswith("-") or " " in option.partition("=")[0]:
            raise Refusal(
                f"container.options has {option!r}. Give each option as one word, as in [--memory=1t,--init]."
            )
        if re.match(r"(--name|--detach|-d|--tty|-t|-it|--entrypoint)(=|$)", option):
            raise Refusal(f"container.options has {option}, with which Primus could not follow the rank. Leave it out.")


def _existing(text: str, config: RunConfig) -> Mount:
    mount = Mount.parse(text)
    # A node's own disk need not be on the login node.
    if config.runs_here and not config.dry_run and not os.path.exists(mount.source):  # noqa: PTH110
        raise Refusal(f"container.mounts names {mount.source}, which does not exist. Create it, or leave it out.")
    return mount


def _check_engine(config: RunConfig) -> list[str]:
    """Refuses an engine that does not work here, and notes a slow pull.

    A cluster's run is not checked, because the login node says nothing about the engines on the compute nodes.
    """
    engine, image = config.container.name, config.container.image or ""
    if not config.runs_here:
        return []
    try:
        engines.require_engine(engine)
    except engines.EngineUnavailable as unavailable:
        if not config.dry_run:
            raise
        return [str(unavailable)]
    is_local = engine == "apptainer" or image.startswith("localhost/") or config.container.archive
    if is_local or engines.image_id(engine, image):
        return []
    return [f"{engine} must first pull {image}, which can take long. Rank 0's log shows how far it is."]


def _notes(config: RunConfig) -> list[str]:
    container, image, notes = config.container, config.container.image or "", []
    if not config.runs_here and image.startswith("localhost/") and not container.archive:
        notes.append(f"Every node must already have {image}. If not, set container.archive, or use a registry.")
    if container.name == "apptainer" and not Path(image).is_absolute():
        notes.append(f"Each rank converts {image} unless it is cached. Run `apptainer pull` once, and give its file.")
    return notes
