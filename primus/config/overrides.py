"""Reads overrides from `key=value` arguments."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from primus.config import hydra_keys, keys
from primus.config.convert import format_value
from primus.config.grammar import MAX_POINTS, Interval, hydra_values, quoted_if_needed, text_values
from primus.config.groups import EXPERIMENT, GROUPS, Catalog
from primus.errors import Refusal

CHOICES = (*GROUPS, "recipe")
"""The keys whose value chooses a file of a config group."""
NAME_A_FILE = (EXPERIMENT, hydra_keys.LAUNCHER)
"""The groups whose files are read as overrides, and so beat the recipe and the site file."""

_ARGUMENT = re.compile(r"(?P<sign>\+\+|\+|~|)(?P<key>[\w./-]+)(=(?P<value>.*))?", re.DOTALL)


@dataclass(frozen=True)
class Override:
    """One key or group, and the value that it is set to."""

    key: str
    value: Any
    remove: bool = False
    """Whether this is `~key`, which restores the schema's default, or removes a name from an open map."""
    file: Path | None = field(default=None, compare=False)
    """The site file or experiment that holds the override, or None if it was typed."""

    def __str__(self) -> str:
        if self.remove:
            return f"~{self.key}"
        plus = "+" if self.key == EXPERIMENT or keys.open_map_of(self.key) else ""
        return f"{plus}{self.key}={format_value(self.value)}"

    @property
    def as_typed(self) -> str:
        """Returns the override as an argument that reads back the same, with a list's items quoted where needed."""
        if not isinstance(self.value, list) or not keys.is_text(self.key):
            return str(self)
        return str(replace(self, value=list(map(quoted_if_needed, self.value))))


Point = tuple[Override, ...]
"""The overrides of one run of a sweep."""


def expand(arguments: Sequence[str], catalog: Catalog, *, multirun: bool) -> list[Point]:
    """Returns the overrides of each run that the arguments describe: one run, or every combination under `-m`."""
    found = axes(arguments, catalog, multirun=multirun)
    if key := next((axis[0].key for axis in found if isinstance(axis[0].value, Interval)), None):
        raise Refusal(f"{key} is given an interval, which only a search draws from. Add -m search=optuna.")
    if math.prod(map(len, found)) > MAX_POINTS:
        raise Refusal(f"This sweep has more than {MAX_POINTS:,} points. Split it into smaller ones.")
    return list(itertools.product(*found))


def axes(arguments: Sequence[str], catalog: Catalog, *, multirun: bool) -> list[list[Override]]:
    """Returns a list for each argument, with an override for each of its values. Hydra's keys become Primus's."""
    matches = [_match(argument) for argument in arguments]
    typed = hydra_keys.in_force([match["key"] for match in matches], multirun=catalog.multirun)
    found = (_axis(match, catalog, multirun) for match in matches if match["key"] in typed)
    return [axis for axis in found if axis]


def _match(argument: str) -> re.Match[str]:
    match = _ARGUMENT.fullmatch(argument)
    if not match or (match["value"] is None and match["sign"] != "~"):
        name = argument.partition("=")[0]
        raise Refusal(f"Cannot read {name!r}. An override is key=value, such as train.steps=100; see --help.")
    return match


def _axis(match: re.Match[str], catalog: Catalog, multirun: bool) -> list[Override]:
    key, text = hydra_keys.our_key(match["key"], match["value"]), match["value"]
    if key is None:
        return []
    refuse_custom_group(key, catalog)
    if key.removesuffix(".name") in CHOICES and key not in CHOICES:
        raise Refusal(f"{key} is set by choosing an option. Use {key.removesuffix('.name')}=...")
    if match["sign"] == "~":
        if key in CHOICES:
            raise Refusal(f"Every run has a {key}, so ~{key} cannot work. Choose an option with {key}=...")
        keys.type_of(key)
        return [Override(key, None, remove=True)]
    is_group = key in (*CHOICES, hydra_keys.LAUNCHER) or (key == EXPERIMENT and text.startswith("glob("))
    if is_group or not keys.is_text(key):
        values = hydra_values(text, lambda: list(catalog.options(key)))
    else:
        values = text_values(key, text, multirun=multirun)
    if len(values) != 1 and not multirun:
        raise Refusal(f"{key}={text} is a sweep. Add -m to run each value.")
    if not values:
        raise Refusal(f"{key}={text} has no values. Give at least one.")
    return [
        Override(*hydra_keys.our_value(match["key"], key, format_value(each) if is_group else each)) for each in values
    ]


def refuse_custom_group(key: str, catalog: Catalog) -> None:
    """Refuses a key that names a folder in the user's config folders, which Hydra would take for a new group."""
    is_ours = key in (*CHOICES, *NAME_A_FILE) or key in keys.key_types()
    if not is_ours and "." not in key and any((folder / key).is_dir() for folder in catalog.user_dirs):
        raise Refusal(
            f"{key} is not one of Primus's config groups, and new groups cannot be added. "
            f"Move its files to experiment/{key}/, and combine them: +experiment=[NAME,{key}/OPTION]."
        )
