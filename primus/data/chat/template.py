"""Finds a chat template, and renders it as `transformers` does, without importing that."""

import datetime
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from primus.config.schema.training import Data
from primus.data import CHAT_TEMPLATES
from primus.data.conversations import Message
from primus.data.tokenizer import BYTES, CHAT_TEMPLATE, SETTINGS, engine_and_settings, find_files, load_tokenizer
from primus.errors import Refusal

MAX_TEMPLATE_BYTES = 2**20
CHOICES = (
    "Choose one: data.chat_template=plain (headings, and the tokenizer's end-of-text token), chatml, raw (the turns "
    "end to end), a Jinja file, or the name of a chat model with this tokenizer."
)


class TemplateError(Exception):
    """The template does not take a conversation."""


def template_text(data: Data) -> str | None:
    """That of `data.chat_template`, or else the tokenizer's own if it has one."""
    name = data.chat_template
    if name is None:
        return _of_tokenizer(data.tokenizer)
    if name in CHAT_TEMPLATES:
        text = _read(Path(__file__).with_name("templates") / f"{name}.jinja")
        return "{{- bos_token }}\n" + text if load_tokenizer(data.tokenizer).opening else text
    if Path(name).is_file():
        return _read(Path(name))
    if "/" not in name or (Path(name).is_absolute() and not Path(name).is_dir()):
        raise Refusal(f"data.chat_template={name} is not a file. {CHOICES}")
    try:
        found = _of_tokenizer(name)
    except Refusal as refusal:
        raise Refusal(str(refusal).replace("data.tokenizer=", "data.chat_template=")) from None
    if found is None:
        raise Refusal(f"data.chat_template={name} has no chat template. {CHOICES}")
    return found


def required_text(data: Data) -> str:
    if (text := template_text(data)) is None:
        raise Refusal(f"data.tokenizer={data.tokenizer} has no chat template, as is usual for a base model. {CHOICES}")
    return text


def _of_tokenizer(name: str) -> str | None:
    files = {} if name == BYTES else find_files(name)
    if CHAT_TEMPLATE in files:
        return _read(files[CHAT_TEMPLATE])
    stated = engine_and_settings(name)[1].get("chat_template") if SETTINGS in files else None
    if not isinstance(stated, list):
        return stated or None
    named = {each["name"]: each["template"] for each in stated}
    if {"default", "tool_use"} <= named.keys():
        return f"{{% if tools %}}{named['tool_use']}{{% else %}}{named['default']}{{% endif %}}"
    return named.get("default")


def _read(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it is over {MAX_TEMPLATE_BYTES // 2**20} MiB")
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {file} as a chat template in UTF-8: {error}.") from None


class Template:
    def __init__(self, text: str, settings: dict[str, Any], date: str) -> None:
        """`settings` are the tokenizer's, whose special tokens a template may name."""
        try:
            self._compiled, today = _environment().from_string(text), datetime.date.fromisoformat(date)
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"The chat template is not valid Jinja: {error.message}, on line {error.lineno}.") from None
        except ValueError:
            raise Refusal(f"data.template_date={date} is not a date like {Data.template_date}.") from None
        tokens = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
        self._names = tokens | {"strftime_now": today.strftime, "raise_exception": _raise, "documents": None}

    def render(self, messages: Sequence[Message], tools: list[Any] | None = None, *, prompting: bool = False) -> str:
        """`prompting`, it ends in the header of the assistant's next turn."""
        try:
            return self._compiled.render(self._names, messages=messages, tools=tools, add_generation_prompt=prompting)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(str(error)[:300]) from None


class _GenerationMarkers(Extension):
    """`{% generation %}` leaves its text as it is. Primus finds the assistant's turns in any template."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _environment() -> jinja2.Environment:
    extensions: list[Any] = [_GenerationMarkers, "jinja2.ext.loopcontrols"]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    return environment


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
