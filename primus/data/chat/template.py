"""Finds a chat template, and renders it as `transformers` does, without importing that."""

import datetime
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2

from primus.config.schema.data import Data
from primus.data.chat.sandbox import Program, RunawayTemplate
from primus.data.conversations.rendered import TemplateError
from primus.data.conversations.values import Message
from primus.data.settings import CHAT_TEMPLATES
from primus.data.tokenizer import engine_and_settings, find_files, load_tokenizer, tokenizer_files
from primus.data.tokenizer.files import CHAT_TEMPLATE, MORE_TEMPLATES, Files, fields_of, tokenizer_config
from primus.data.versions import ReaderRules, rules_of
from primus.errors import Refusal

MAX_TEMPLATE_BYTES = 2**20
CHOICES = (
    "Choose one: data.chat_template=plain (headings, and the tokenizer's end-of-text token), chatml, raw (the turns "
    "end to end), a Jinja file, or the name of a chat model with this tokenizer."
)


def template_text(data: Data) -> str | None:
    """Returns the template that `data.chat_template` names now, or else the tokenizer's, if it has one."""
    name = data.chat_template
    if name is None:
        return _template_of_tokenizer(tokenizer_files(data), rules_of(data))
    if name in CHAT_TEMPLATES:
        text = _read(Path(__file__).with_name("templates") / f"{name}.jinja")
        return _opening(data) + text
    if Path(name).is_file():
        return _read(Path(name))
    if "/" not in name or (Path(name).is_absolute() and not Path(name).is_dir()):
        raise Refusal(f"data.chat_template={name} is not a file. {CHOICES}")
    try:
        found = _template_of_tokenizer(find_files(name), rules_of(data))
    except Refusal as refusal:
        raise Refusal(str(refusal).replace("data.tokenizer=", "data.chat_template=")) from None
    if found is None:
        raise Refusal(f"data.chat_template={name} has no chat template. {CHOICES}")
    return found


def _opening(data: Data) -> str:
    """Returns the Jinja that writes what the tokenizer puts before any text."""
    if (tokenizer := load_tokenizer(data)).opening in ([], [tokenizer.bos_id]):
        return "{{- bos_token }}\n" if tokenizer.opening else ""
    text = "".join(map(engine_and_settings(data)[0].id_to_token, tokenizer.opening))
    return f"{{{{- {text!r} }}}}\n"


def _template_of_tokenizer(files: Files, rules: ReaderRules) -> str | None:
    """Returns the tokenizer's chat template, if it has one.

    `transformers` takes a separate `tool_use` template for conversations with tools, so that is joined with the default
    one.
    """
    files = {name: file for name, file in files.items() if name not in rules.ignored_template_files}
    given = tokenizer_config(files).get("chat_template")
    if not given:
        given = fields_of(files.get("chat_template.json")).get("chat_template")  # where a processor keeps it
    named: dict[str, Any] = (
        {each["name"]: each["template"] for each in given} if isinstance(given, list) else {"default": given}
    )
    if CHAT_TEMPLATE in files:
        named = {"default": _read(files[CHAT_TEMPLATE])}
    if for_tools := files.get(f"{MORE_TEMPLATES}/tool_use.jinja"):
        named["tool_use"] = _read(for_tools)
    if not (named.get("default") and named.get("tool_use")):
        return named.get("default") or None
    first, second = named["tool_use"], named["default"]
    if rules.keeps_template_whitespace:
        first, second = _as_a_branch(first), _as_a_branch(second)
    return f"{{% if tools %}}{first}{{% else %}}{second}{{% endif %}}"


def _as_a_branch(text: str) -> str:
    """Returns a template in a form that renders the same inside an `if` as it does alone.

    Jinja drops a line break at a template's end and after a tag, and spaces before a tag.
    """
    text = text.removesuffix("\n")
    return ("\n" if text.startswith("\n") else "") + text + ("{{ '' }}" if text.endswith((" ", "\t")) else "")


def _read(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it is over {MAX_TEMPLATE_BYTES // 2**20} MiB")
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise Refusal(f"Cannot read {file} as a chat template in UTF-8: {error}.") from None


class Template:
    """A compiled chat template, with the variables and functions that `transformers` gives to one."""

    def __init__(self, text: str, settings: dict[str, Any], date: str) -> None:
        """Compiles a template. `settings` are the tokenizer's, whose special tokens the template may name."""
        try:
            today = datetime.date.fromisoformat(date)
        except ValueError:
            raise Refusal(f"data.template_date={date} is not a date like {Data.template_date}.") from None
        try:
            self.text, self._program = text, Program(text)
        except jinja2.TemplateSyntaxError as error:
            raise Refusal(f"The chat template is not valid Jinja: {error.message}, on line {error.lineno}.") from None
        except (RecursionError, SyntaxError, MemoryError):
            raise RunawayTemplate("is nested too deeply to be compiled") from None
        self.reads = self._program.reads
        """The names of the variables that the template reads."""
        tokens = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
        self._names = tokens | {"strftime_now": today.strftime, "raise_exception": _raise, "documents": None}

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] = {},
        *,
        prompting: bool = False,
    ) -> str:
        """Returns the conversation's text. `prompting` adds the header of the assistant's next turn."""
        conversation = {"messages": messages, "tools": tools, "add_generation_prompt": prompting}
        try:
            return self._program.run({**self._names, **variables, **conversation})
        except RunawayTemplate:
            raise
        except RecursionError:
            raise RunawayTemplate("calls itself without end") from None
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(str(error)[:300] or type(error).__name__) from None


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
