"""Tells the fields that only describe a record from those that may be the task's input, or a verdict on an answer."""

import functools
import re
import shlex
from collections.abc import Iterable
from typing import Any

from primus.config.convert import format_value
from primus.config.schema.data import Data
from primus.config.schema.launch import listed
from primus.data.conversations.values import Fields, column, has_content, is_filled, leaves, structured
from primus.errors import Refusal


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRAIN_FLAGS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "kto_tag", "label"),
)
"""The names of the fields in which a record, a turn or a part says whether it is to be trained on."""
EFFORTS = ("minimal", "low", "medium", "high")
"""The levels of reasoning effort, which a field named like reasoning may hold in place of any reasoning."""

# A name is judged by its last word, as `prompt_id` is by `id`.
_BOOKKEEPING = _words(
    """
    id ids identifier uid uuid guid idx index hash ip key seed version dataset subset split file filename path url link
    annotator model generator license licence created updated at timestamp score scores rating ratings reward rank
    quality difficulty length len count tokens usage logprobs perplexity ppl views votes upvotes status meta metadata
    moderation redacted signature
    """
)
_LABELS = _words(
    """
    name author language lang locale country category categories subcategory topic topics subtopic subsubtopic domain
    subject task type kind tag tags date time level
    """
)
_SOURCES = _words("source sources src origin")
"""Names that say where a record is from, or else hold the text to translate."""
_REMARKS = _words("title info note notes remark remarks comment comments annotations header state")
_FIRST_WORDS = _words("meta metadata num score rating")
_WHOLE_NAMES = _words(
    """
    finish_reason stop_reason cache_control parallel_tool_calls tool_choice skip_prompt_formatting custom_instruction
    avatarurl used_in_training
    """
)
_ROW_NUMBER = re.compile(r"[\W_]*|unnamed.*|__index.*")
_TASK_WORDS = _words("target tgt source src to from output")
"""First words that make a label a part of the task, as in `target_language`."""
_LABEL_CHARS, _SOURCE_WORDS = 80, 2

_MEDIA_NAME = re.compile(r"(^|_)(image|img|photo|picture|video|audio)s?(_?(url|uri|link|path|file|filename|name)s?)?$")
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|mp[34]|mov|mkv|webm|avi|wav|flac|ogg|m4a)$", re.IGNORECASE)

_GOOD = (
    r"correct|good|valid|accept|success|solved|verif|approv|thumbs?_?up|learn|keep|chosen|prefer|helpful|liked|safe"
    r"|complete|(?<![a-z])(ok|pass|passed|passes|won|win)(?![a-z])"
)
_MEANS_GOOD = re.compile(_GOOD)
_MEANS_BAD = re.compile(
    rf"(?<![a-z])(is)?(in|un|dis|not?_?)(re)?({_GOOD})|bad|wrong|reject|skip|ignore|fail|exclu|drop|discard|toxic"
    r"|flagged|error|thumbs?_?down|hallucinat"
)
_ABOUT_THE_LOSS = re.compile(r"weight|loss|mask|label|train|^is_")
_NEGATIONS = _words("no not non without free")
_GRADES = _words("status quality rating")
_LOWEST = {"reward": ("0", "-1", "false"), "rating": ("-1", "false")}
"""For these names, the values that mean failure. Their other values are only a score."""
_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e[+-]?\d+)?", re.IGNORECASE)
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_FLAGS = frozenset((*_TRUTHS, "on", "off", "enabled", "disabled", "none", "null", "n/a"))
_VARIABLES = ("reasoning_effort", "enable_thinking", "thinking_mode", "thinking_budget", "reasoning", "thinking")


def is_metadata(name: str, value: Any) -> bool:
    """Returns whether a field of a turn, or a column beside a list of turns, only describes the record.

    It accepts more than `is_never_input`, since the task's input is hardly ever found in those places.
    """
    if is_never_input(name, value):
        return True
    if is_verdict(name, value) or _is_media(name, value):
        return False
    words = _words_of(name)
    return (
        any(words[-1] in each for each in (_LABELS, _SOURCES, _REMARKS))
        or name.startswith(("_", "#"))
        or _is_number(value)
    )


def is_never_input(name: str, value: Any) -> bool:
    """Returns whether a column beside a question and its answer is certain not to be a part of the task's input.

    A title, a note or a number is not certain, since it may be what the question is about.
    """
    if name in _WHOLE_NAMES or not has_content(value):
        return True
    if is_verdict(name, value) or _is_media(name, value):
        return False
    words = _words_of(name)
    if words[-1] in _BOOKKEEPING or words[0] in _FIRST_WORDS or _approves(name, value):
        return True
    texts = (str(leaf) for _, leaf in leaves(structured(value)))
    if words[-1] in _SOURCES:
        return all(each.isascii() and len(each.split()) <= _SOURCE_WORDS for each in texts)
    if words[-1] in _LABELS:
        return words[0] not in _TASK_WORDS and all(len(each) <= _LABEL_CHARS for each in texts)
    return bool(_ROW_NUMBER.fullmatch(name)) and _is_number(value)


def is_verdict(name: str, value: Any) -> bool:
    """Returns whether a field may say that an answer is a bad one, as `passed: 0` and `status: rejected` do."""
    if isinstance(value := structured(value), dict):
        return any(_approves(column(str(key)), each) is False for key, each in value.items())
    words = _words_of(name)
    if isinstance(value, list):
        return words[-1] not in _BOOKKEEPING and any(_approves(name, each) is False for each in value)
    if name in _LOWEST and _as_word(value).removesuffix(".0") in _LOWEST[name]:
        return True
    if words[-1] in _GRADES and isinstance(value, str):
        return bool(_MEANS_BAD.match(_as_word(value)))
    if not is_flag(value) or words[-1] in _BOOKKEEPING or words[0] in _FIRST_WORDS or _approves(name, value):
        return False
    return any(each.search(name) for each in (_MEANS_GOOD, _MEANS_BAD, _ABOUT_THE_LOSS))


def is_flag(value: Any) -> bool:
    """Returns whether a value is a number, or a word such as `off`."""
    return _is_number(value) or (isinstance(value, bool | str) and _as_word(value) in _FLAGS)


def _approves(name: str, value: Any) -> bool | None:
    """Returns true for `correct: true` and `toxic: false`, false for their opposites, and None for all else."""
    if not isinstance(value, int | float | str) or (truth := _TRUTHS.get(_as_word(value))) is None:
        return None
    if not _NEGATIONS.isdisjoint(_words_of(name)):
        return None
    return not truth if _MEANS_BAD.search(name) else truth if _MEANS_GOOD.search(name) else None


def _is_media(name: str, value: Any) -> bool:
    return bool(_MEDIA_NAME.search(name) or (isinstance(value, str) and _MEDIA_FILE.search(value[-6:])))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | str) and bool(_NUMBER.fullmatch(_as_word(value)))


def _as_word(value: Any) -> str:
    return str(value).strip().lower()


@functools.lru_cache(maxsize=4096)
def _words_of(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name) or [""]


def metadata_names(data: Data) -> frozenset[str]:
    """Returns the names of the fields that `data.metadata` says to ignore, in lower case."""
    return frozenset(map(column, listed(data.metadata)))


def metadata_override(data: Data, names: Iterable[str]) -> str:
    """Returns the command-line override that adds some names to `data.metadata`."""
    every = list(dict.fromkeys([*listed(data.metadata), *names]))
    return shlex.quote(f"data.metadata={format_value(every[0] if len(every) == 1 else every)}")


def way_out(data: Data, names: Iterable[str]) -> str:
    """Returns the end of a refusal, which says how to train without some fields."""
    return f"or, if the model is not meant to see that, give {metadata_override(data, names)}."


def advice(data: Data, fields: Fields, usual: str) -> str:
    """Returns what to do about fields that would be lost. `usual` is the advice for text that the model should see."""
    verdicts = [name for name, value in fields.items() if is_verdict(name, value)]
    media = [name for name, value in fields.items() if _is_media(name, value)]
    variables = [name for name, value in fields.items() if name in _VARIABLES and len(str(value).split()) == 1]
    sentences = [
        f"To leave a bad answer out, write weight: 0 in place of {', '.join(verdicts)}" * bool(verdicts),
        f"Only text is trained on, so leave out the records that need {', '.join(media)}" * bool(media),
        f"Put a template's variable ({', '.join(variables)}) in the column chat_template_kwargs" * bool(variables),
        usual * bool(fields.keys() - {*verdicts, *media, *variables}),
    ]
    otherwise = f"or, to train on such answers all the same, give {metadata_override(data, fields)}."
    return f"{'. '.join(filter(None, sentences))}; {otherwise if verdicts else way_out(data, fields)}"


def train_flag_of(fields: Fields, data: Data, where: str) -> bool | None:
    """Returns whether a record, a turn or a part is flagged as one to train on, or None if it has no flag."""
    verdicts = []
    for name in (name for name in TRAIN_FLAGS if is_filled(fields.get(name))):
        word = _as_word(fields[name])
        # A label of 0 is as likely to be a class as a verdict.
        if word not in _TRUTHS or (name == "label" and word not in ("true", "false", "1", "1.0")):
            raise Refusal(
                f"{where}: {name} is {fields[name]!r:.40}, and an answer is either trained on or not. Write true or "
                f"false there; or, if {name} does not say what to train on, give {metadata_override(data, [name])}."
            )
        verdicts.append(_TRUTHS[word])
    return all(verdicts) if verdicts else None
