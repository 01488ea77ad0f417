"""The schema as dotted keys, such as `train.steps`: their types, their tags, and flat and nested forms of a config."""

import dataclasses
import functools
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from primus.config.schema import Config
from primus.config.schema.effects import FINDINGS, LOSS, NOTHING, SPEED, Effect
from primus.config.unknown_keys import explain_unknown
from primus.errors import Refusal
from primus.plugins import installed, task_of

Tree = dict[str, Any]
LENGTHS = ("train.steps", "train.epochs", "train.tokens")
"""The keys that give a run's length. Setting one of them unsets the others."""
PINS = {
    "checkpoint.init_step": "checkpoint.init_from",
    "checkpoint.revision": "checkpoint.init_from",
    "data.revision": "data.path",
    "data.template_sha256": "data.chat_template",
    "data.tokenizer_revision": "data.tokenizer",
    "model.video.revision": "model.video.encoders",
}
"""Keys that record a version, such as a commit or a step, each with the key that names what it is a version of."""


def _leaves(cls: type, prefix: str) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(cls):
        if isinstance(field.type, type) and dataclasses.is_dataclass(field.type):
            yield from _leaves(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


@functools.cache
def key_types() -> dict[str, Any]:
    """Returns the type annotation of each dotted key."""
    return dict(_leaves(Config, ""))


def is_key(name: str) -> bool:
    """Returns whether the name is a key of the schema or a group, and so has a tag."""
    return name in key_types() or f"{name}.name" in key_types() or bool(open_map_of(name))


def effect_of(key: str) -> Effect:
    """Returns what the key affects. A name in an open map has the map's tag, and a group has that of `GROUP.name`.

    A callback only watches a run, so its settings affect nothing, unless another kind of plug-in shares its name.
    """
    if key.startswith("plugins."):
        name = key.split(".")[1]
        if {kind for kind, each in installed() if each == name} == {"callbacks"}:
            return NOTHING
    return _tag_of(key)


@functools.lru_cache(maxsize=4096)
def _tag_of(key: str) -> Effect:
    field = key_types().get(open_map_of(key) or key) or key_types()[f"{key}.name"]
    (tag,) = (each for each in getattr(field, "__metadata__", ()) if isinstance(each, Effect))
    return tag


def affects(key: str, *effects: Effect) -> bool:
    """Returns whether the key is tagged with any of those effects."""
    return any(each in effect_of(key) for each in effects)


@functools.cache
def tagged(*effects: Effect) -> tuple[str, ...]:
    """Returns the schema's keys that have any of those effects."""
    return tuple(key for key in key_types() if affects(key, *effects))


def decides_figures(key: str, config: Config) -> bool:
    """Returns whether a job that differs from the config in this key would report other figures."""
    return affects(key, LOSS, SPEED) or (affects(key, FINDINGS) and not task_of(config).trains)


def alternatives(annotation: Any) -> list[Any]:
    """Returns the members of a union type, without their constraints."""
    origin = typing.get_origin(annotation)
    if origin is Annotated:
        return alternatives(typing.get_args(annotation)[0])
    if origin in (None, Literal, tuple, dict):
        return [annotation]
    return [each for member in typing.get_args(annotation) for each in alternatives(member)]


@functools.lru_cache(maxsize=4096)
def open_map_of(key: str) -> str | None:
    """Returns the open map that holds `key`, such as `env` for `env.NCCL_DEBUG`, or None.

    An open map is a key under which the user may add any name.
    """
    for name, annotation in key_types().items():
        if key.startswith(name + ".") and typing.get_origin(alternatives(annotation)[0]) is dict:
            return name
    return None


def type_of(key: str) -> Any:
    """Returns a key's annotation. An unknown key is refused."""
    if name := open_map_of(key):
        return typing.get_args(alternatives(key_types()[name])[0])[1]
    if key in key_types():
        return key_types()[key]
    if inside := [known for known in key_types() if known.startswith(key + ".")]:
        raise Refusal(f"{key} is a section, not a key. Its keys are {', '.join(inside)}.")
    raise Refusal(explain_unknown(key, key_types(), list(filter(is_section, key_types()))))


@functools.lru_cache(maxsize=4096)
def is_text(key: str) -> bool:
    """Returns whether the key takes text, such as a name or a path, which must arrive exactly as it was typed."""
    return str in alternatives(type_of(key))


def is_optional(key: str) -> bool:
    return type(None) in alternatives(type_of(key))


def takes_list(key: str) -> bool:
    return any(typing.get_origin(each) is tuple for each in alternatives(type_of(key)))


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> Tree:
    """Turns `{"a": {"b": 1}}` into `{"a.b": 1}`."""
    flat: Tree = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    """Reverses `flatten`, except that names inside an open map keep their dots."""
    tree: Tree = {}
    for key, value in flat.items():
        *path, last = path_of(key)
        functools.reduce(lambda node, name: node.setdefault(name, {}), path, tree)[last] = value
    return tree


def path_of(key: str) -> list[str]:
    """Splits a key into the names that lead to it in a nested config."""
    holder = open_map_of(key)
    return [*holder.split("."), key[len(holder) + 1 :]] if holder else key.split(".")


@functools.lru_cache(maxsize=4096)
def is_section(key: str) -> bool:
    """Returns whether other keys go below this name, as they do below `train` and `env`."""
    return open_map_of(f"{key}.any") == key or any(known.startswith(f"{key}.") for known in key_types())
