"""Refuses tools, arguments, variables and other fields that a chat template would leave out.

A field counts as rendered if the text changes when the field does. What is found for one field of a tool or of a call's
arguments holds for all fields of the same shape, so a large dataset costs few renderings.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from primus.config.schema.data import Data
from primus.data.chat.adapter import ANSWER, INLINE_TAGS, QUESTION, SWITCHES, TOOLS, TemplateAdapter, tool_call_turn
from primus.data.conversations.metadata import advice, is_metadata, metadata_names, way_out
from primus.data.conversations.rendered import ContentLost, TemplateError
from primus.data.conversations.values import REASONING, Conversation, Message, has_content, leaves
from primus.data.readers.columns import quoted_names
from primus.errors import Refusal

_TRACED = frozenset(("role", "content", "tool_calls", REASONING, INLINE_TAGS))
_SET_BY_PRIMUS = frozenset(("messages", "tools", "add_generation_prompt"))
_CONSTRAINTS = frozenset(
    """
    strict additionalProperties $schema title examples format pattern default nullable minimum maximum multipleOf
    exclusiveMinimum exclusiveMaximum minLength maxLength minItems maxItems uniqueItems return
    """.split()  # noqa: SIM905 (a list would take a line for each word)
)
"""The keywords that a server checks a call against.

Many templates never show them to the model, so they may be left out.
"""
_NUMBERS = (("integer",), ("number",))
_USE_ANOTHER = "Name a template that does with data.chat_template"
KeyPath = tuple[Any, ...]
"""The keys and indexes that lead to a value within nested lists and objects."""


class FieldChecker:
    """A check that a template renders the fields that `AnswerFinder` does not trace."""

    def __init__(self, adapter: TemplateAdapter, data: Data) -> None:
        self._adapter, self._data, self._ignored = adapter, data, metadata_names(data)
        self._rendered_shapes: set[KeyPath] = set()
        if unread := self._unread(data.template_kwargs):
            name = unread[0]
            raise Refusal(
                f"The chat template does not read a variable {name}, so data.template_kwargs.{name} would have no "
                "effect. Correct its spelling, or leave it out."
            )

    def check(self, conversation: Conversation, given: Mapping[str, Any]) -> None:
        """Raises `ContentLost` if the template leaves out a field, a tool or a variable of a conversation.

        The conversation ends with its last answer, or is a prompt. `given` are the variables that its record gives.
        """
        messages, _, tools, variables = conversation
        # A template without a switch for reasoning needs none to leave it off.
        switched_off = [name for name in SWITCHES if given.get(name) is False]
        unread = self._unread(name for name, value in given.items() if has_content(value) and name not in switched_off)
        if unread := [name for name in unread if name.lower() not in self._ignored]:
            raise self._lost(f"the record's {', '.join(unread)}", *unread)
        custom = {(each["role"], name): each[name] for each in messages for name in self._custom_fields(each)}
        if custom or tools:
            prompting = messages[-1]["role"] != "assistant"
            text = self._adapter.text(messages, tools, variables, prompting=prompting)

            def is_same(messages: list[Message], tools: list[Any] | None) -> bool:
                return _is_same(lambda: self._adapter.text(messages, tools, variables, prompting=prompting), text)

            if tools and (is_same(messages, None) or not all(name in text for name in _names_of(tools))):
                raise self._lost("the definitions of the tools", "tools")
            lost = {
                name: custom[role, name]
                for role, name in sorted(custom)
                if all(
                    is_same([change(each, role, name) for each in messages], tools)
                    for change in (_without, _with_altered)
                )
            }
            if lost:
                raise ContentLost(
                    f"it does not render a turn's {quoted_names(list(lost))}. {advice(self._data, lost, _USE_ANOTHER)}"
                )
        for tool in tools or ():
            self._check_tool(tool)
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            self._check_arguments(call["function"]["arguments"])

    def _unread(self, variables: Iterable[str]) -> list[str]:
        """Returns the names of those variables that the template does not read, or that Primus sets itself."""
        names = dict.fromkeys(name.partition(".")[0] for name in variables)
        return [name for name in names if name not in self._adapter.template.reads or name in _SET_BY_PRIMUS]

    def _custom_fields(self, message: Message) -> Iterator[str]:
        """Yields the names of a message's other fields that the model should see.

        `name` is one of them, as the name of a speaker, except in a tool's result, where it only repeats the call's.
        """
        for name in message.keys() - _TRACED:
            if not is_metadata(name, message[name]) or (name == "name" and message["role"] != "tool"):
                yield name

    def _check_tool(self, tool: Any) -> None:
        def render(variant: Any) -> str:
            return self._adapter.text([QUESTION, ANSWER], [variant])

        for path, shape in self._new_shapes(tool):
            keywords = [each for each in shape if isinstance(each, str)]
            is_known = any(each in _CONSTRAINTS or each.lower() in self._ignored for each in keywords)
            is_known |= keywords[-1:] == ["type"] and "properties" not in keywords
            is_known |= keywords[-2:] == ["parameters", "description"]  # the tool itself has a description
            is_known |= keywords[-1:] == ["enum"] and any(each in _NUMBERS for each in shape)
            if not is_known and not _is_rendered(render, tool, path):
                raise self._lost(f"a tool's {'.'.join(map(str, path))}", keywords[-1])
            self._rendered_shapes.add(shape)

    def _check_arguments(self, arguments: Any) -> None:
        def render(variant: Any) -> str:
            return self._adapter.text([QUESTION, tool_call_turn(1, variant)], TOOLS)

        for path, leaf in leaves(arguments):
            if (shape := (type(leaf), *map(type, path))) not in self._rendered_shapes:
                if not _is_rendered(render, arguments, path):
                    raise ContentLost(
                        f"it leaves out a call's arguments, {arguments!r:.60}. Write them as a JSON object."
                    )
                self._rendered_shapes.add(shape)

    def _new_shapes(self, tool: Any) -> Iterator[tuple[KeyPath, KeyPath]]:
        """Yields the path and the shape of each value in a tool whose shape has not been checked yet.

        A shape is the path with each parameter's type in place of its name.
        """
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
            if tuple(shape) not in self._rendered_shapes:
                yield path, tuple(shape)

    def _lost(self, what: str, *names: str) -> ContentLost:
        return ContentLost(f"it does not render {what}. {_USE_ANOTHER}; {way_out(self._data, names)}")


def _names_of(tools: list[Any]) -> Iterator[str]:
    functions = (each.get("function", each) for each in tools)
    names = (str(each.get("name") or "") for each in functions if isinstance(each, dict))
    return (name.rpartition(".")[2] for name in names if name.isascii())


def _is_rendered(render: Callable[[Any], str], whole: Any, path: KeyPath) -> bool:
    """Returns whether the rendered text changes when the value at `path` does."""
    changed = holder = copy.deepcopy([whole])
    *parents, last = 0, *path
    for key in parents:
        holder = holder[key]
    holder[last] = _altered(holder[last])
    try:
        return not _is_same(lambda: render(changed[0]), render(whole))
    except TemplateError:  # the template accepts the value only within its conversation, which did render
        return True


def _is_same(render: Callable[[], str], text: str) -> bool:
    try:
        return render() == text
    except TemplateError:
        return False


def _altered(value: Any) -> Any:
    """Returns another value of the same kind."""
    if isinstance(value, bool):
        return not value
    if value in ("string", "integer", "number", "boolean", "array", "object"):
        return "boolean" if value == "string" else "string"
    return value + 1 if isinstance(value, int | float) else f"{value}x" if isinstance(value, str) else value


def _without(message: Message, role: str, name: str) -> Message:
    return {key: value for key, value in message.items() if key != name or message["role"] != role}


def _with_altered(message: Message, role: str, name: str) -> Message:
    return message | {name: _altered(message[name])} if message["role"] == role and name in message else message
