"""Reads a user's YAML file of settings as overrides, with text as it was typed.

YAML alone would read `time: 1:30:00` as the number 5400 and `NCCL_DEBUG: on` as true.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from primus.config import keys
from primus.config.convert import spell
from primus.config.groups import Catalog, shipped
from primus.config.limits import check_limits
from primus.config.overrides import CHOICES, Override, expand
from primus.errors import Refusal

MAX_VALUES = 20_000
"""Twice the points of the largest sweep."""
_NULLS = ("", "~", "null")


def read_yaml(path: Path) -> dict[str, Any]:
    """A mapping in which every scalar is still a string."""
    try:
        check_limits(path, MAX_VALUES)
        content = path.read_bytes()
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(content)):
            raise Refusal(f"{path} uses a YAML alias (*name), which Primus does not read. Write the value out.")
        tree = yaml.load(content, yaml.BaseLoader) or {}
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # The full message quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise Refusal(f"{path} is not a YAML file. Save it as plain UTF-8 text.") from None
    if not isinstance(tree, dict):
        raise Refusal(f"{path} must hold `key: value` lines.")
    return tree


def site_overrides(catalog: Catalog) -> list[Override]:
    """The site's settings. `hw: mi300x` chooses an option, and `hw.memory_gib: 180` sets a key."""
    named = os.environ.get("PRIMUS_SITE")
    path = Path(named).expanduser() if named else shipped("conf") / "site.yaml"
    if not named and not path.exists():
        return []
    tree = read_yaml(path)
    try:
        return list(overrides_in(tree, catalog))
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None


def overrides_in(tree: dict[str, Any], catalog: Catalog) -> Iterator[Override]:
    flat = keys.flatten(tree)
    for entry in flat.pop("defaults", []):  # Hydra's own way to choose: `- override /hw: mi300x`
        if isinstance(entry, dict):
            flat = {name.removeprefix("override ").lstrip("/"): option for name, option in entry.items()} | flat
    for key, value in flat.items():
        if value in _NULLS and keys.is_section(key) and (not value or key not in CHOICES):
            continue  # a section with all its lines commented out
        if key.removesuffix(".name") in CHOICES:
            yield Override(key.removesuffix(".name"), str(value))
        elif value in _NULLS and keys.is_optional(key):
            yield Override(key, None)
        elif keys.is_text(key):
            yield Override(key, value)
        else:
            yield from expand([f"{key}={spell(value)}"], catalog, multirun=False)[0]
