"""Converts between plain values, as YAML holds them, and a checked, frozen config."""

import functools
import json
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from primus.config import keys
from primus.config.absent import absent_feature
from primus.config.applicability import applicable
from primus.config.schema import Config, RunConfig
from primus.config.secrets import without_secrets
from primus.errors import Refusal, did_you_mean, one_of

T = TypeVar("T")
_SET_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_annotations: Callable[[Any], dict[str, Any]] = functools.cache(partial(typing.get_type_hints, include_extras=True))


def from_flat(flat: Mapping[str, Any]) -> Config:
    """Builds a config from dotted keys, and checks every key, type and range. Missing keys take their defaults."""
    for key in flat:
        keys.type_of(key)
    try:
        config: Config = _adapter(Config).validate_python(keys.nest(flat))
    except ValidationError as error:
        raise Refusal(_explain(error, flat)) from None
    check_variables(config.hw.env | config.env)
    return config


def to_tree(config: Config) -> keys.Tree:
    """Returns the config as it is shown and saved: nested, and without the keys that do not apply to the run."""
    return keys.nest(applicable(config, to_flat(config)))


def to_flat(config: Config) -> keys.Tree:
    """Returns every key of the config, dotted, with plain values."""
    return keys.flatten(json.loads(json.dumps(config, default=vars)))


def updated(config: T, changes: Mapping[str, Any]) -> T:
    """Returns a copy of a config, or of a section, with some dotted keys changed. Only the new values are checked."""
    for key, value in changes.items():
        try:
            config = _with(config, key, value)
        except ValidationError as error:
            raise Refusal(_explain(error, {key: value}, f"{key}.")) from None
    return config


def _with(section: Any, key: str, value: Any) -> Any:
    if isinstance(section, dict):
        return section | {key: value}
    name, _, rest = key.partition(".")
    if rest:
        value = _with(getattr(section, name), rest, value)
    elif not is_dataclass(value):
        value = _adapter(_annotations(type(section))[name]).validate_python(value)
    copy = object.__new__(
        type(section)
    )  # the planner makes thousands of copies, and `replace` takes five times as long
    vars(copy).update(vars(section), **{name: value})
    return copy


def resolved(config: Config, derived: Mapping[str, Any] = {}) -> RunConfig:
    """Returns the config as a `RunConfig`, with each key that is None set to its value in `derived`.

    A stored run's config needs no `derived`, since it was resolved before it was saved.
    """
    config = updated(config, {key: value for key, value in derived.items() if attrgetter(key)(config) is None})
    return _narrowed(config, RunConfig)


def _narrowed(section: Any, kind: type[T]) -> T:
    """Rebuilds a section as the subclass `kind`. A key that is None takes the subclass's default."""
    if isinstance(section, kind):
        return section
    annotations = _annotations(kind)
    given = {name: value for name, value in vars(section).items() if value is not None}
    sections = {name: _narrowed(each, annotations[name]) for name, each in given.items() if is_dataclass(each)}
    return kind(**given | sections)


def plugin_settings(config: Config, name: str, settings: type[T]) -> T:
    """Returns the keys `plugins.NAME.*` as an instance of the plug-in's dataclass, which gives types and defaults."""
    prefix, known = f"plugins.{name}.", _annotations(settings)
    given = {key: value for key, value in keys.flatten(config.plugins, "plugins.").items() if key.startswith(prefix)}
    values = {key.removeprefix(prefix): value for key, value in given.items()}
    if unknown := min(values.keys() - known.keys(), default=None):
        raise Refusal(f"{prefix}{unknown} is not a key.{did_you_mean(unknown, known)} {name} has {', '.join(known)}.")
    try:
        return _adapter(settings).validate_python(values)
    except ValidationError as error:
        if missing := [each["loc"][0] for each in error.errors() if each["type"] == "missing"]:
            raise Refusal(f"{name} needs {prefix}{missing[0]}. Give it a value.") from None
        raise Refusal(_explain(error, given, prefix)) from None


def shareable(config: Config) -> Config:
    """Returns the config without any setting that holds a secret, for a copy that leaves the run's folder."""
    return from_flat(without_secrets(to_flat(config)))


def format_value(value: Any) -> str:
    """Returns a value as it would be typed in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(format_value, value))}]"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _explain(error: ValidationError, flat: Mapping[str, Any], prefix: str = "") -> str:
    """Returns a line for each invalid key. Pydantic reports each member of a union, and those reports are joined."""
    wanted: dict[str, list[str]] = {}
    for problem in error.errors():
        place = prefix + ".".join(map(str, problem["loc"])) + "."
        key = next((key for key in flat if place.startswith(key + ".")), next(iter(flat)))
        phrase = (
            problem["msg"]
            .removeprefix("Input should be ")
            .replace("a valid tuple", "a list")
            .partition(", unable to")[0]
        )
        wanted.setdefault(key, []).append("some text" if problem["type"] == "string_too_short" else phrase)
    return "\n".join(
        f"{key}={format_value(flat[key])} is not valid: it must be {one_of(dict.fromkeys(phrases))}."
        + _advice(key, format_value(flat[key]))
        for key, phrases in wanted.items()
    )


def _advice(key: str, value: str) -> str:
    """Returns a sentence on what an invalid value may have been meant to be, or nothing."""
    literals = [each for each in keys.alternatives(keys.key_types().get(key)) if typing.get_origin(each) is Literal]
    words = [word for each in literals for word in typing.get_args(each) if isinstance(word, str)]
    words += ["auto"] if key == "train.local_batch_size" else []
    return absent_feature(f"{key}={value}") or did_you_mean(value, words)


def is_variable_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def check_variables(variables: Mapping[str, str]) -> None:
    for name in variables:
        if not is_variable_name(name):
            raise Refusal(f"env.{name} is not a variable's name. Use letters, digits and underscores.")
        if name in _SET_PER_RANK:
            raise Refusal(f"env.{name} is set for each rank by Primus. Use nodes and gpus_per_node instead.")
