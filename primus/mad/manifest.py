"""`build_manifest.json`: which recipes were asked for, and the image that they got."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus.errors import Refusal
from primus.mad.context import Context
from primus.mad.image import DOCKERFILE, Image
from primus.mad.requests import Entry
from primus.plan.engines import image_id
from primus.runs.files import write_json


@dataclass(frozen=True)
class Built:
    """Under madengine's names for them, which are `perf.csv`'s too. What is not known is empty."""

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


def describe(image: Image, seconds: float | None) -> Built:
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
