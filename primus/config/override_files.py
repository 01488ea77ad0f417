"""Reads overrides from a YAML file: the site file, an experiment or a saved config."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from primus.config import hydra_keys, keys
from primus.config.convert import format_value
from primus.config.files import ConfigFiles
from primus.config.groups import EXPERIMENT, Catalog, shipped
from primus.config.overrides import CHOICES, NAME_A_FILE, Override, expand, refuse_custom_group
from primus.errors import Refusal

MAX_VALUES = 20_000
"""The most keys and values in one file: two for each point of the largest sweep."""
_NULLS = ("", "~", "null")


def read_yaml(path: Path, files: ConfigFiles = Catalog.files) -> dict[str, Any]:
    """Reads a YAML mapping, and keeps every scalar as a string.

    A plain YAML reader would take `time: 1:30:00` for the number 5400, and `NCCL_DEBUG: on` for true.
    """
    try:
        content = files.read(path, MAX_VALUES)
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
    """Reads the site file, if there is one. `hw: mi300x` chooses an option, and `hw.memory_gib: 180` sets a key."""
    if not (path := catalog.files.site_file(shipped("conf") / "site.yaml")):
        return []
    found = overrides_of_file(path, read_yaml(path, catalog.files), catalog)
    if included := next((each for each in found if each.key in NAME_A_FILE), None):
        raise Refusal(f"In {path}: the site file cannot include another file. Give {included} on the command line.")
    return found


def overrides_of_file(path: Path, tree: dict[str, Any], catalog: Catalog) -> list[Override]:
    """Returns the overrides in `tree`, which was read from `path`."""
    with refusals_naming(path):
        return [replace(each, file=path) for each in overrides_in(tree, catalog)]


@contextlib.contextmanager
def refusals_naming(path: Path) -> Iterator[None]:
    """Puts the file's path in front of any refusal that is raised inside."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"In {path}: {refusal}") from None


def overrides_in(tree: dict[str, Any], catalog: Catalog) -> Iterator[Override]:
    flat = keys.flatten(tree)
    flat = choices_in(flat.pop("defaults", [])) | flat
    if flat.get("model.hf.source") not in (None, *_NULLS):  # `--cfg job` prints model=ORG/NAME this way
        flat["model.name"] = flat["model.hf.source"]
    for name, value in flat.items():
        if value in _NULLS and (name.startswith("hydra") or name in ("objective", "recipe") or keys.is_section(name)):
            continue  # a section with all its lines commented out, or a choice that is left to its default
        if name == "recipe" and "/" in value:
            continue  # a saved config names the recipe that applied, and holds its values
        if name.startswith(hydra_keys.PARAMS):
            yield Override(name, value)
            continue
        if name in hydra_keys.not_in_force(multirun=catalog.multirun):
            continue
        if (key := hydra_keys.our_key(name, format_value(value))) is None:
            continue
        refuse_custom_group(key, catalog)
        if key.removesuffix(".name") in (*CHOICES, hydra_keys.LAUNCHER):
            yield Override(*hydra_keys.our_value(name, key.removesuffix(".name"), str(value)))
        elif value in _NULLS and keys.is_optional(key):
            yield Override(key, None)
        elif keys.is_text(key) or value == "???":
            yield Override(*hydra_keys.our_value(name, key, value))
        else:
            yield from expand([f"{key}={format_value(value)}"], catalog, multirun=False)[0]


def choices_in(defaults: Any) -> dict[str, Any]:
    """Returns the options that a Hydra defaults list chooses, with lines such as `- override /hw: mi300x`."""
    if not isinstance(defaults, list) and defaults not in _NULLS:
        raise Refusal("defaults must be a list, with lines such as `- override /model: llama3_8b`.")
    pairs = (pair for entry in defaults if isinstance(entry, dict) for pair in entry.items())
    chosen = {name.split()[-1].lstrip("/"): (name, option) for name, option in pairs if name.strip()}
    return {
        group: option.removesuffix(".yaml") if isinstance(option, str) else option
        for group, (name, option) in chosen.items()
        if option not in _NULLS and (group in (*CHOICES, EXPERIMENT) or not name.startswith("optional "))
    }
