"""Translates another trainer's config into an experiment, and says what could not be carried over."""

import re
import tomllib
from pathlib import Path

import yaml

from primus.config import keys
from primus.config.grammar import parse_value
from primus.config.limits import MAX_BYTES
from primus.errors import Refusal
from primus.importing import amd, torchtitan
from primus.importing.to_transformers import move_to_transformers
from primus.importing.translation import Translation
from primus.weights.architectures import HUGGING_FACE


def translate(path: Path) -> Translation:
    if path.suffix.lower() in (".yaml", ".yml"):
        translation = amd.translate(path)
    elif path.suffix.lower() == ".toml":
        translation = torchtitan.translate(_read_toml(path))
    else:
        raise Refusal(f"{path} is neither a .toml of TorchTitan's nor a .yaml of AMD's Primus. Give one of those.")
    if translation.model_keys.get("model.family") == HUGGING_FACE:
        move_to_transformers(translation)
    translation.finish()
    return translation


def _read_toml(path: Path) -> keys.Tree:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise Refusal(f"{path} is over 1 MiB, which is too large for a config file.")
        stated = keys.flatten(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Refusal(f"{path} is not valid TOML: {error}.") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not a TOML file. Save it as plain UTF-8 text.") from None
    if stated.keys().isdisjoint(torchtitan.defaults()):
        raise Refusal(f"{path} has none of TorchTitan's options, such as [model] name or [training] steps.")
    return stated


def experiment_text(translation: Translation, source: str) -> str:
    """Returns the experiment's YAML. It has no recipe and is not tuned, so the file's settings hold on any GPU."""
    choices = [{f"override /{group}": option} for group, option in (translation.choices | {"recipe": "none"}).items()]
    values = {key: _as_text(value) if keys.open_map_of(key) else value for key, value in translation.values.items()}
    left = [f"  {', '.join(names)}: {reason}" for reason, names in translation.left_by_reason().items()]
    comments = ["@package _global_", f"Imported from {source}.", *(["Not carried over:", *left] if left else [])]
    body = yaml.safe_dump({"defaults": choices, "tune": False} | keys.nest(values), sort_keys=False, allow_unicode=True)
    return "".join(f"# {re.sub(r'[^ -~]', '?', line)}\n" for line in comments) + body


def _as_text(value: object) -> object:
    """Puts text such as `2` in Hydra's quotes, since it would otherwise be read back as a number."""
    return f"'{value}'" if isinstance(value, str) and parse_value(value) != value else value
