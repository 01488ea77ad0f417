"""Reads a stored `config.yaml`, and tells one that was damaged from one that was edited."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import yaml

from primus.config import keys
from primus.config.convert import from_flat
from primus.config.schema import RunConfig
from primus.errors import Refusal

CONFIG = "config.yaml"
_FIRST_KEY, _LAST_SECTION = "task", "container"
_BEFORE_THE_KEY_EXISTED = {"data.reader_version": 1}


def read_config_file(file: Path, run_dir: Path) -> RunConfig:
    try:
        if damage := find_config_damage(file):
            raise Refusal(f"{damage}. Restore it from a backup, or start the run in another run.dir.")
        return from_flat(_BEFORE_THE_KEY_EXISTED | keys.flatten(_tree(file.read_bytes())) | {"run.dir": str(run_dir)})
    except (OSError, Refusal) as error:
        raise Refusal(f"Cannot read {file}: {error}") from None


def find_config_damage(file: Path, copy: Path | None = None) -> str | None:
    """A file that is cut short is mostly valid YAML, and the keys that it lost would take their defaults."""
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
    """As plain YAML: OmegaConf would take a literal `${x}` for a reference."""
    return yaml.load(content, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
