"""Between plain values, which YAML holds, and a checked, frozen `RunConfig`."""

import dataclasses
import functools
import json
import re
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from primus.config import keys
from primus.config.applicability import applicable
from primus.config.launcher import check_launcher
from primus.config.schema import RunConfig
from primus.config.secrets import without_secrets
from primus.errors import Refusal, did_you_mean, one_of

_SET_PER_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE")


@functools.cache
def _adapter() -> TypeAdapter[RunConfig]:
    return TypeAdapter(RunConfig)


def from_flat(flat: Mapping[str, Any]) -> RunConfig:
    """Checks every key, type and range. Keys that are left out take their defaults."""
    for key in flat:
        keys.type_of(key)
    try:
        config = _adapter().validate_python(keys.nest(flat))
    except ValidationError as error:
        raise Refusal(_explain(error, flat)) from None
    check_variables(config.hw.env | config.env)
    check_launcher(config.launcher)
    return config


def to_tree(config: RunConfig) -> keys.Tree:
    """What is shown and saved."""
    return keys.nest(applicable(config, to_flat(config)))


def to_flat(config: RunConfig) -> keys.Tree:
    return keys.flatten(json.loads(json.dumps(dataclasses.asdict(config))))


def updated(config: RunConfig, changes: Mapping[str, Any]) -> RunConfig:
    """A copy with some dotted keys changed."""
    return from_flat(to_flat(config) | dict(changes))


def shareable(config: RunConfig) -> RunConfig:
    """Without any secret that an earlier release let into a stored run."""
    return from_flat(without_secrets(to_flat(config)))


def differences(before: RunConfig, now: RunConfig, names: Iterable[str]) -> list[str]:
    old, new = to_flat(before), to_flat(now)
    return [
        f"{key} was {spell(old.get(key))}, now {spell(new.get(key))}" for key in names if old.get(key) != new.get(key)
    ]


def model_differences(before: RunConfig, now: RunConfig) -> list[str]:
    """Of shape. A model's name is only a label, and how fast its bias moves is a training setting."""
    free = ["model.name", "model.video.encoders"]
    if before.uses_yarn == now.uses_yarn:
        free.append("model.mla.yarn")
    if before.model.moe.bias_rate and now.model.moe.bias_rate:
        free.append("model.moe.bias_rate")
    if before.model.is_video != now.model.is_video:
        return differences(before, now, ["model.family"])
    return differences(before, now, [key for key in keys.key_types() if key.startswith("model.") and key not in free])


def spell(value: Any) -> str:
    """A value as one would type it in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _explain(error: ValidationError, flat: Mapping[str, Any]) -> str:
    """One line per bad key. A union reports each of its members, and those are joined."""
    wanted: dict[str, list[str]] = {}
    for problem in error.errors():
        place = ".".join(map(str, problem["loc"])) + "."
        key = next(key for key in flat if place.startswith(key + "."))
        phrase = problem["msg"].removeprefix("Input should be ").replace("a valid tuple", "a list")
        wanted.setdefault(key, []).append("some text" if problem["type"] == "string_too_short" else phrase)
    return "\n".join(
        f"{key}={spell(flat[key])} is not valid: it must be {one_of(dict.fromkeys(phrases))}."
        + did_you_mean(spell(flat[key]), _words(key))
        for key, phrases in wanted.items()
    )


def _words(key: str) -> list[str]:
    literals = [each for each in keys.alternatives(keys.type_of(key)) if typing.get_origin(each) is Literal]
    words = [word for each in literals for word in typing.get_args(each) if isinstance(word, str)]
    return words + ["auto"] * (key == "train.local_batch_size")


def is_variable_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


def check_variables(variables: Mapping[str, str]) -> None:
    for name in variables:
        if not is_variable_name(name):
            raise Refusal(f"env.{name} is not a variable's name. Use letters, digits and underscores.")
        if name in _SET_PER_RANK:
            raise Refusal(f"env.{name} is set for each rank by Primus. Use nodes and gpus_per_node instead.")
