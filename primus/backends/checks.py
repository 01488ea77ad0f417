"""Checks of a model and of native options, which several backends make."""

from collections.abc import Sequence
from typing import Any

from primus.config.convert import format_value
from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Optimizer
from primus.errors import Refusal, one_of


def optimizer_choices(config: Config) -> dict[str, str]:
    """Returns the keys that ask for more than plain AdamW, with their values as a user would type them."""
    own, plain = config.optimizer, Optimizer()
    names = (name for name in ("algorithm", "no_decay", "state_dtype") if getattr(own, name) != getattr(plain, name))
    return {f"optimizer.{name}": format_value(getattr(own, name)) for name in names}


def check_architecture(config: RunConfig, built: Sequence[str]) -> None:
    """Refuses a model whose architecture is not among those that the backend builds."""
    if (model := config.model).architecture not in built:
        lacks = f"backend={config.backend.name} has no {model.family} models, which {model.name} is"
        raise Refusal(f"{lacks}. It has {one_of(built)}.")


def check_kind(key: str, value: Any, kinds: Sequence[str]) -> None:
    """Refuses a value that is of none of the kinds. A kind is a Python type's name, or `=word` for that word alone."""
    own = {f"={value}", type(value).__name__.removesuffix("Type"), *(["float"] if type(value) is int else [])}
    if own.isdisjoint(kinds):
        quote = f" For text, quote it: \"'{value}'\"." if "str" in kinds else ""
        wanted = one_of(kind.lstrip("=") for kind in kinds)
        raise Refusal(f"{key}={format_value(value)} is not valid: it must be {wanted}.{quote}")


def check_words(key: str, value: Any, words: Sequence[str], *, any_case: bool = False) -> None:
    """Refuses a text option, or a list of texts, that has a value other than the words that the backend knows."""
    for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        if each not in words and not (any_case and str(each).lower() in map(str.lower, words)):
            raise Refusal(f"{key}={format_value(value)} is not valid: it takes {one_of(words)}.")
