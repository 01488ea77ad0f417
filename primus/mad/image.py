"""Builds and ships the image that the recipes share, and reads and writes `build_manifest.json`."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen
from typing import Any

from primus.config.places import CODE_ROOT
from primus.config.schema import Config
from primus.config.schema.launch import listed
from primus.errors import Refusal
from primus.io.files import write_json
from primus.launchers.containers import check_reference
from primus.launchers.containers.engines import DEFAULT_IMAGE, REPOSITORY, image_id, require_engine, usual_engine
from primus.mad.context import Context
from primus.mad.recipes import Entry
from primus.runs.folder import OUTPUTS

DOCKERFILE = Path("docker", "Dockerfile")
_DECIDE_THE_PACKAGES = (DOCKERFILE, Path("docker", "install.py"), Path("requirements.txt"))
_LINES_SHOWN = 15


class BuildFailure(Exception):
    """A command of the build failed. The message has the end of its output."""


@dataclass(frozen=True)
class Image:
    engine: str
    """The container engine that runs the image."""
    builder: str
    """The engine that builds it. Apptainer cannot read a Dockerfile, so Docker or Podman builds for it."""
    tag: str
    base: str
    build_options: tuple[str, ...]
    registry: str | None
    for_cluster: bool

    @property
    def local_name(self) -> str:
        return f"{REPOSITORY}:{self.tag}"

    @property
    def name(self) -> str:
        return f"{self.registry}/primus:{self.tag}" if self.registry else self.local_name

    @property
    def file(self) -> Path | None:
        """Returns Apptainer's image file, or the archive that a cluster's nodes load when there is no registry."""
        if self.engine == "apptainer":
            return self._path("sif")
        return self._path("tar") if self.for_cluster and not self.registry else None

    @property
    def log(self) -> Path:
        return self._path("log")

    @property
    def settings(self) -> dict[str, str | None]:
        """Returns the keys that make a run use this image."""
        if self.engine == "apptainer":
            return {"container.image": str(self.file)}
        return {"container.image": self.name, "container.archive": str(self.file) if self.file else None}

    def commands(self, *, rebuild: bool, use_cache: bool = True) -> list[list[str]]:
        """Returns the commands that build and ship the image. Without `rebuild`, they make only what is missing.

        They write a file under a temporary name, which `make` renames once the file is whole.
        """
        has_file = self.file is not None and self.file.exists()
        if has_file and not rebuild:
            return []
        commands, archive = [], str(self._path("tar.part"))
        if rebuild or not image_id(self.builder, self.name):
            tags = [word for name in dict.fromkeys([self.name, DEFAULT_IMAGE]) for word in ("--tag", name)]
            options = [*self.build_options, *([] if use_cache else ["--no-cache"]), str(CODE_ROOT)]
            commands.append([self.builder, "build", "--file", str(CODE_ROOT / DOCKERFILE), *tags, *options])
        if self.registry:
            commands.append([self.builder, "push", self.name])
        if self.file:
            commands.append([self.builder, "save", "--output", archive, self.name])
        if self.engine == "apptainer":
            commands.append(["apptainer", "build", str(self._path("sif.part")), f"docker-archive:{archive}"])
        return commands

    def make(
        self, on_command: Callable[[list[str]], None], on_line: Callable[[str], None], *, rebuild: bool, use_cache: bool
    ) -> float | None:
        """Builds and ships the image. Returns the seconds that it took, or None if nothing had to be done."""
        if not rebuild and self.file and self.file.exists():
            return None  # a login node that only submits needs no engine
        for engine in dict.fromkeys([self.builder, self.engine]):
            require_engine(engine)
        if not (commands := self.commands(rebuild=rebuild, use_cache=use_cache)):
            return None
        started, drafts = time.monotonic(), [self._path("tar.part"), self._path("sif.part")]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        try:
            for draft in drafts:
                draft.unlink(missing_ok=True)
            for command in commands:
                on_command(command)
                self._call(command, on_line)
            if self.file:
                drafts[self.engine == "apptainer"].replace(self.file)
        finally:
            for draft in drafts:
                draft.unlink(missing_ok=True)
        return time.monotonic() - started

    def _call(self, command: list[str], on_line: Callable[[str], None]) -> None:
        process = Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, errors="replace")
        with process, self.log.open("a", encoding="utf-8", buffering=1) as log:
            for line in process.stdout or ():
                log.write(line)
                on_line(line.rstrip("\n"))
        if process.returncode:
            said = "\n".join(self.log.read_text(encoding="utf-8").splitlines()[-_LINES_SHOWN:])
            raise BuildFailure(f"{said}\n`{command[0]} {command[1]}` failed. All that it said is in {self.log}.")

    def _path(self, suffix: str) -> Path:
        return OUTPUTS.absolute() / "images" / f"primus-{self.tag}.{suffix}"


def image_for(config: Config, build_arguments: Mapping[str, str], registry: str | None) -> Image | None:
    """Returns the image to build for a run, or None if the run has no container or names an image of its own."""
    container = config.container
    if container.name == "none" or container.image:
        return None
    if not (CODE_ROOT / DOCKERFILE).is_file():
        raise Refusal(
            "Building the image needs Primus's source, and this copy was installed without it. "
            "Run this from a checkout, or name an image with MAD_CONTAINER_IMAGE."
        )
    # The code is left out: a run mounts it, so a change to it needs no new image.
    texts = [(CODE_ROOT / path).read_text(encoding="utf-8") for path in _DECIDE_THE_PACKAGES]
    options = [word for item in sorted(build_arguments.items()) for word in ("--build-arg", "=".join(item))]
    options += listed(container.build_options)
    tag = hashlib.sha256(json.dumps([texts, options]).encode()).hexdigest()[:12]
    base = build_arguments.get("BASE_DOCKER") or re.findall(r"^ARG BASE_DOCKER=(.+)$", texts[0], re.MULTILINE)[0]
    check_reference("BASE_DOCKER", base)
    builder = container.name if container.name != "apptainer" else usual_engine()
    registry = registry and registry.rstrip("/")
    image = Image(container.name, builder, tag, base, tuple(options), registry, not config.runs_here)
    check_reference("--registry", image.name)
    return image


@dataclass(frozen=True)
class Built:
    """Facts about a built image, under the names that madengine and `perf.csv` use. An unknown fact is empty."""

    docker_image: str = ""
    docker_file: str = ""
    base_docker: str = ""
    docker_sha: str = ""
    build_duration: float | None = None


@dataclass(frozen=True)
class Manifest:
    names: list[str]
    built: Built
    settings: dict[str, str | None]
    """The `container` keys that use the image."""
    context: dict[str, Any]


def describe_image(image: Image, seconds: float | None) -> Built:
    name = str(image.file) if image.engine == "apptainer" else image.name
    sha = image_id(image.builder, image.name) or ""
    return Built(name, str(DOCKERFILE), image.base, sha, None if seconds is None else round(seconds, 2))


def write_manifest(
    path: Path, entries: Sequence[Entry], built: Built, image: Image | None, context: Context
) -> dict[str, Any]:
    container = entries[0].config.container
    own = {"container.image": container.image, "container.archive": container.archive}
    models = {
        entry.name: {
            "name": entry.name,
            "tags": entry.recipe.tags,
            "overrides": list(map(str, entry.recipe.overrides)),
            "docker_image": built.docker_image,
        }
        for entry in entries
    }
    document = {
        "format_version": 1,
        "built_images": {built.docker_image: vars(built)},
        "built_models": models,
        "context": context.document,
        "settings": {"container": container.name, **(image.settings if image else own)},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, document)
    return document


def read_manifest(path: Path) -> Manifest:
    try:
        document = json.loads(path.read_bytes())
        (built,) = document["built_images"].values()
        settings = {key: value and str(value) for key, value in document["settings"].items()}
        return Manifest(list(document["built_models"]), Built(**built), settings, dict(document["context"]))
    except OSError as error:
        raise Refusal(f"Cannot read --manifest-file {path}: {error.strerror}. `mad build` writes it.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Refusal(f"{path} is not a manifest from Primus's `mad build`. Run that again.") from None
