"""Refuses tools, arguments, variables and other fields that a chat template would leave out.

A field is rendered if the text changes when the field does. What is found for a field of a tool or an argument holds
for all of the same shape, so a large set costs few renderings.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from primus.config.schema.training import Data
from primus.data.chat.adapter import ANSWER, OWN_TAGS, QUESTION, SWITCHES, TOOLS, Dialect, calling
from primus.data.conversations.metadata import advice, is_metadata, stated_metadata, way_out
from primus.data.conversations.rendered import Lost, TemplateError
from primus.data.conversations.values import REASONING, Conversation, Message, leaves, says_something
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

_TRACED = frozenset(("role", "content", "tool_calls", REASONING, OWN_TAGS))
_SET_BY_PRIMUS = frozenset(("messages", "tools", "add_generation_prompt"))
_CONSTRAINTS = frozenset(
    """
    strict additionalProperties $schema title examples format pattern default nullable minimum maximum multipleOf
    exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems uniqueItems return
    """.split()  # noqa: SIM905 (a list would take a line for each word)
)
"""What a server checks a call against. Many templates do not show it to the model, in training or after it."""
_NUMBERS = (("integer",), ("number",))
_OTHER = "Name a template that does with data.chat_template"
Path = tuple[Any, ...]


class Checker:
    def __init__(self, dialect: Dialect, data: Data) -> None:
        self._dialect, self._data, self._passed_over = dialect, data, stated_metadata(data)
        self._shown: set[Path] = set()
        for name in self._unread(data.template_kwargs):
            raise Refusal(
                f"The chat template does not read a variable {name}, so data.template_kwargs.{name} would have no "
                "effect. Correct its spelling, or leave it out."
            )

    def check(self, conversation: Conversation, stated: Mapping[str, Any]) -> None:
        """The conversation ends with its last answer, or is a prompt. `stated` are the record's own variables."""
        messages, _, tools, variables = conversation
        # A template without a switch for reasoning needs none to leave it off.
        idle = [name for name in SWITCHES if stated.get(name) is False]
        unread = self._unread(name for name, value in stated.items() if says_something(value) and name not in idle)
        if unread := [name for name in unread if name.lower() not in self._passed_over]:
            raise self._lost(f"the record's {', '.join(unread)}", *unread)
        own = {(each["role"], name): each[name] for each in messages for name in self._own_fields(each)}
        if own or tools:
            prompting = messages[-1]["role"] != "assistant"
            text = self._dialect.text(messages, tools, variables, prompting=prompting)

            def is_same(messages: list[Message], tools: list[Any] | None) -> bool:
                return _is_same(lambda: self._dialect.text(messages, tools, variables, prompting=prompting), text)

            if tools and (is_same(messages, None) or not all(name in text for name in _names_of(tools))):
                raise self._lost("the definitions of the tools", "tools")
            lost = {
                name: own[role, name]
                for role, name in sorted(own)
                if all(is_same([change(each, role, name) for each in messages], tools) for change in (_without, _other))
            }
            if lost:
                raise Lost(
                    f"it does not render a turn's {quoted_names(list(lost))}. {advice(self._data, lost, _OTHER)}"
                )
        for tool in tools or ():
            self._check_tool(tool)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            self._check_arguments(call["function"]["arguments"])

    def _unread(self, variables: Iterable[str]) -> list[str]:
        names = dict.fromkeys(name.partition(".")[0] for name in variables)
        return [name for name in names if name not in self._dialect.template.reads or name in _SET_BY_PRIMUS]

    def _own_fields(self, message: Message) -> Iterator[str]:
        """A result's name only repeats its call's, and any other is a speaker's."""
        for name in message.keys() - _TRACED:
            if not is_metadata(name, message[name]) or (name == "name" and message["role"] != "tool"):
                yield name

    def _check_tool(self, tool: Any) -> None:
        def render(own: Any) -> str:
            return self._dialect.text([QUESTION, ANSWER], [own])

        for path, shape in self._new_shapes(tool):
            keywords = [each for each in shape if isinstance(each, str)]
            is_known = any(each in _CONSTRAINTS or each.lower() in self._passed_over for each in keywords)
            is_known |= keywords[-1:] == ["type"] and "properties" not in keywords
            is_known |= keywords[-2:] == ["parameters", "description"]  # the tool has a description of its own
            is_known |= keywords[-1:] == ["enum"] and any(each in _NUMBERS for each in shape)
            if not is_known and not _shows(render, tool, path):
                raise self._lost(f"a tool's {'.'.join(map(str, path))}", keywords[-1])
            self._shown.add(shape)

    def _check_arguments(self, arguments: Any) -> None:
        def render(own: Any) -> str:
            return self._dialect.text([QUESTION, calling(1, own)], TOOLS)

        for path, leaf in leaves(arguments):
            if (shape := (type(leaf), *map(type, path))) not in self._shown:
                if not _shows(render, arguments, path):
                    raise Lost(f"it leaves out a call's arguments, {arguments!r:.60}. Write them as a JSON object.")
                self._shown.add(shape)

    def _new_shapes(self, tool: Any) -> Iterator[tuple[Path, Path]]:
        """Yields the way to each value, and that way with each parameter's type in place of its name."""
        for path, _ in leaves(tool):
            shape, node = list[Any](["tools"]), tool
            for key in path:
                node = node[key]
                if isinstance(key, int):
                    shape.append(0)
                elif shape[-1] == "properties":
                    shape.append((str(node.get("type")) if isinstance(node, dict) else None,))
                else:
                    shape.append(key)
            if tuple(shape) not in self._shown:
                yield path, tuple(shape)

    def _lost(self, what: str, *names: str) -> Lost:
        return Lost(f"it does not render {what}. {_OTHER}; {way_out(self._data, names)}")


def _names_of(tools: list[Any]) -> Iterator[str]:
    functions = (each.get("function", each) for each in tools)
    names = (str(each.get("name") or "") for each in functions if isinstance(each, dict))
    return (name.rpartition(".")[2] for name in names if name.isascii())


def _shows(render: Callable[[Any], str], whole: Any, path: Path) -> bool:
    changed = holder = copy.deepcopy([whole])
    *way, last = 0, *path
    for key in way:
        holder = holder[key]
    holder[last] = _another(holder[last])
    try:
        return not _is_same(lambda: render(changed[0]), render(whole))
    except TemplateError:  # it takes them only within the conversation, which it has rendered
        return True


def _is_same(render: Callable[[], str], text: str) -> bool:
    try:
        return render() == text
    except TemplateError:
        return False


def _another(value: Any) -> Any:
    if isinstance(value, bool):
        return not value
    if value in ("string", "integer", "number", "boolean", "array", "object"):
        return "boolean" if value == "string" else "string"
    return value + 1 if isinstance(value, int | float) else f"{value}x" if isinstance(value, str) else value


def _without(message: Message, role: str, name: str) -> Message:
    return {key: value for key, value in message.items() if key != name or message["role"] != role}


def _other(message: Message, role: str, name: str) -> Message:
    return message | {name: _another(message[name])} if message["role"] == role and name in message else message
