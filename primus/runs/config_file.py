"""Reads a stored `config.yaml`, and tells whether it is damaged."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import yaml

from primus.config import keys
from primus.config.convert import from_flat
from primus.config.limits import FAST_YAML
from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import records
from primus.runs import migrate

_FIRST_KEY, _LAST_SECTION = "task", "container"


def read_config_file(file: Path, run_dir: Path, events_file: Path) -> Config:
    """Reads a config of the run in `run_dir`, whichever release wrote it."""
    try:
        if damage := find_config_damage(file):
            raise Refusal(f"{damage}. Restore it from a backup, or start the run in another run.dir.")
        migrate.require_known_version(version := migrate.config_version(content := file.read_bytes()), run_dir)
        flat = migrate.upgrade_config(keys.flatten(_tree(content)), version, records(events_file))
        return from_flat(flat | {"run.dir": str(run_dir)})
    except (OSError, Refusal) as error:
        raise Refusal(f"Cannot read {file}: {error}") from None


def find_config_damage(file: Path, copy: Path | None = None) -> str | None:
    """Returns what is wrong with a config file, or None. `copy` is a checkpoint's config to compare with.

    A file that is cut short is usually still valid YAML, and the keys that it lost would silently take their defaults.
    """
    try:
        content = file.read_bytes()
        tree = _tree(content)
    except OSError as error:
        return f"it is {'missing' if isinstance(error, FileNotFoundError) else 'unreadable'}"
    except (yaml.YAMLError, RecursionError):
        return "it is not YAML"
    if not isinstance(tree, dict) or not tree:
        return "it holds no settings"
    is_cut = next(iter(tree)) == _FIRST_KEY and not tree.get(_LAST_SECTION)
    with contextlib.suppress(OSError):
        is_cut |= bool(copy and not content.endswith(b"\n") and copy.read_bytes().startswith(content))
    return "it is cut short" if is_cut else None


@functools.lru_cache(maxsize=4)
def _tree(content: bytes) -> Any:
    """Parses a config as plain YAML, since OmegaConf would take a literal `${x}` for a reference."""
    return yaml.load(content, FAST_YAML)
