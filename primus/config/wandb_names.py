"""Turns a run's settings into names that Weights & Biases takes, and refuses a destination that it would not."""

import hashlib
import re
from typing import NamedTuple

from primus.config.schema.launch import Wandb
from primus.errors import Refusal

_LONGEST_NAME, _LONGEST_TAG = 128, 64
_FORBIDDEN = re.compile(r"[/\\#?%:]")


class Destination(NamedTuple):
    entity: str | None
    project: str


def destination(options: Wandb) -> Destination:
    """Reads `wandb.project=team/name` as W&B's own paths are read, and replaces whatever W&B would still reject.

    A new run with such a value is refused, so only a stored run has anything replaced.
    """
    entity, project = _as_given(options)
    return Destination(entity and _acceptable(entity), _acceptable(project))


def check_destination(options: Wandb) -> None:
    entity, project = _as_given(options)
    if re.fullmatch(r"[^/]+/[^/]+", project):
        raise Refusal(
            f"wandb.project={project} names another team than wandb.entity={entity}. "
            f"Use wandb.project={project.partition('/')[2]}, or wandb.entity=null."
        )
    for key, name in (
        ("wandb.entity" if options.entity else "wandb.project", entity or ""),
        ("wandb.project", project),
    ):
        if found := _FORBIDDEN.search(name):
            raise Refusal(f"{key} has a {found[0]} in {name}, and W&B takes none of / \\ # ? % : in a name. Remove it.")
        if len(name) > _LONGEST_NAME:
            raise Refusal(f"{key} has {len(name)} characters, and W&B takes at most {_LONGEST_NAME}. Shorten it.")


def fitted_group(group: str | None) -> str | None:
    """A sweep's group is its folder's name, which may be longer than W&B's server takes."""
    return _shortened(group, _LONGEST_NAME) if group else None


def fitted_tags(listed: str) -> list[str]:
    """Returns the tags of `WANDB_TAGS`. One that is empty or too long would keep W&B from starting."""
    return [_shortened(tag, _LONGEST_TAG) for tag in listed.split(",") if tag]


def _as_given(options: Wandb) -> Destination:
    path = re.fullmatch(r"([^/]+)/([^/]+)", options.project)
    if path and options.entity in (None, path[1]):
        return Destination(path[1], path[2])
    return Destination(options.entity, options.project)


def _acceptable(name: str) -> str:
    return _shortened(_FORBIDDEN.sub("-", name), _LONGEST_NAME)


def _shortened(name: str, longest: int) -> str:
    """A name that is cut ends in a hash, so that two which differ only at their ends stay apart."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return name if len(name) <= longest else f"{name[: longest - len(digest) - 1]}-{digest}"
