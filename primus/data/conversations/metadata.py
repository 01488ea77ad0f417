"""Tells the fields that only describe a record from those that say what to train on."""

import functools
import re
import shlex
from collections.abc import Iterable
from typing import Any

from primus.config.convert import spell
from primus.config.schema.launch import listed
from primus.config.schema.training import Data
from primus.data.conversations.values import Fields, column, is_filled, says_something
from primus.errors import Refusal

MARKS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "kto_tag", "label"),
)
"""The names under which a record, a turn or a part says whether it is to be trained on."""
_LAST_WORDS = frozenset(
    """
    id ids uid uuid guid idx index hash key seed version source sources src origin dataset subset split file filename
    path url link title name author annotator model generator license licence language lang locale country category
    categories subcategory topic topics domain subject task type kind tag tags created updated at date time timestamp
    score scores rating ratings reward rank quality difficulty level length count tokens usage logprobs status meta
    metadata info note notes remark remarks comment comments annotations moderation signature
    """.split()  # noqa: SIM905 (a list would take a line for each word)
)
_FIRST_WORDS = frozenset(("", "unnamed", "meta", "metadata", "num", "score", "rating"))
_WHOLE_NAMES = frozenset(("finish_reason", "stop_reason", "cache_control", "parallel_tool_calls", "tool_choice"))
_VERDICTS = re.compile(
    r"weight|loss|mask|label|train|correct|good|bad|wrong|valid|accept|reject|chosen|skip|ignore|^is_"
)
_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE)
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def is_metadata(name: str, value: Any) -> bool:
    """Returns true for an empty field, for a usual name such as `prompt_id`, and for a number that is no verdict."""
    is_number = isinstance(value, int | float | str) and _NUMBER.fullmatch(str(value).strip())
    return _is_usual(name) or not says_something(value) or bool(is_number and not _VERDICTS.search(name))


@functools.lru_cache(maxsize=4096)
def _is_usual(name: str) -> bool:
    words = re.split(r"[\W_]", name)
    return name in _WHOLE_NAMES or words[-1] in _LAST_WORDS or words[0] in _FIRST_WORDS


def stated_metadata(data: Data) -> frozenset[str]:
    return frozenset(map(column, listed(data.metadata)))


def passing_over(data: Data, names: Iterable[str]) -> str:
    """Returns the override with which some more fields are taken for metadata."""
    every = list(dict.fromkeys([*listed(data.metadata), *names]))
    return shlex.quote(f"data.metadata={spell(every[0] if len(every) == 1 else every)}")


def way_out(data: Data, names: Iterable[str]) -> str:
    """Returns the end of a refusal, which says how to train without some fields."""
    return f"or, if the model is not meant to see that, give {passing_over(data, names)}."


def mark_of(fields: Fields, data: Data, where: str) -> bool | None:
    """Returns whether a record, a turn or a part is marked as one to train on. It is None without a mark."""
    verdicts = []
    for name in (name for name in MARKS if is_filled(fields.get(name))):
        spelling = str(fields[name]).strip().lower()
        # A label of 0 is as likely to be a class as a verdict.
        if spelling not in _TRUTHS or (name == "label" and spelling not in ("true", "false", "1", "1.0")):
            raise Refusal(
                f"{where}: {name} is {fields[name]!r:.40}, and an answer is either trained on or not. Write true or "
                f"false there; or, if {name} does not say what to train on, give {passing_over(data, [name])}."
            )
        verdicts.append(_TRUTHS[spelling])
    return all(verdicts) if verdicts else None
