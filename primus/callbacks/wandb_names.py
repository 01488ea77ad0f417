"""Turns a run's settings into names that Weights & Biases takes, and refuses a team or project that it rejects."""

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
    """Returns the team and the project to log to. `wandb.project=team/name` gives both, as in W&B's own paths.

    Characters that W&B rejects are replaced. That happens only to a stored run, since a new run with them is refused.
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
    """Shortens a group to what W&B's server takes. A sweep's group is its folder's name, which may be longer."""
    return _shortened(group, _LONGEST_NAME) if group else None


def fitted_tags(listed: str) -> list[str]:
    """Returns the tags of `WANDB_TAGS`, without empty ones and shortened, since W&B would otherwise not start."""
    return [_shortened(tag, _LONGEST_TAG) for tag in listed.split(",") if tag]


def _as_given(options: Wandb) -> Destination:
    path = re.fullmatch(r"([^/]+)/([^/]+)", options.project)
    if path and options.entity in (None, path[1]):
        return Destination(path[1], path[2])
    return Destination(options.entity, options.project)


def _acceptable(name: str) -> str:
    return _shortened(_FORBIDDEN.sub("-", name), _LONGEST_NAME)


def _shortened(name: str, longest: int) -> str:
    """Cuts a long name and ends it in a hash, so that two names which differ only at their ends stay apart."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    return name if len(name) <= longest else f"{name[: longest - len(digest) - 1]}-{digest}"
