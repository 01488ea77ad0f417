"""Applies `RETIRED_KEYS` to each form in which keys are stored."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from primus.config.retired import current_key

_OVERRIDE = re.compile(r"([+~]*)([\w.]+)(=.*)?", re.DOTALL)
_REFERENCE = re.compile(r"(?<=\$\{)[\w.]+(?=\})")


def upgrade_keys(keys: Iterable[str]) -> list[str]:
    return list(filter(None, map(current_key, keys)))


def upgrade_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of dotted keys under the keys' current names."""
    return {key: value for stored, value in settings.items() if (key := current_key(stored))}


def upgrade_changes(changes: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the lines of `changes.jsonl` with current keys. A change of a dropped key is left out."""
    return [change | {"key": key} for change in changes if (key := current_key(change["key"]))]


def upgrade_overrides(overrides: Iterable[str]) -> list[str]:
    """Returns overrides such as `key=value`, `+key=a,b` and `~key` with current keys. Other words stay as they are."""
    upgraded = []
    for override in overrides:
        if not (match := _OVERRIDE.fullmatch(override)) or not (match[3] or match[1] == "~"):
            upgraded.append(override)
        elif key := current_key(match[2]):
            upgraded.append(match[1] + key + upgrade_references(match[3] or ""))
    return upgraded


def upgrade_command_line(line: str) -> str:
    """Returns a shell line of overrides with current keys."""
    try:
        words = shlex.split(line)
    except ValueError:
        return line  # whoever runs it reports the open quote
    return line if (upgraded := upgrade_overrides(words)) == words else shlex.join(upgraded)


def upgrade_references(text: str) -> str:
    """Returns the text with the current key in each `${key}`."""
    return _REFERENCE.sub(lambda match: current_key(match[0]) or match[0], text)
