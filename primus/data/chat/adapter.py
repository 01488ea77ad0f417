"""Finds out in which form a chat template takes text, tool calls and reasoning, and converts conversations to that
form.

Templates do not say what they take, so small probe conversations are rendered to see what comes out.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from primus.data.chat.sentinels import (
    CONTENT_FIELD,
    FIRST_CALL,
    REASONING_FIELD,
    Trace,
    shared_length,
    trace_of,
    with_calls,
    with_sentinels,
)
from primus.data.chat.template import CHOICES, Template
from primus.data.conversations.rendered import TemplateError
from primus.data.conversations.values import REASONING, Message, inline_reasoning
from primus.errors import Refusal

QUESTION, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
RESULT = {"role": "tool", "content": "R", "tool_call_id": "a1b2c3d4e"}
_FUNCTION = {"name": "f", "description": "D", "parameters": {"type": "object", "properties": {"a": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": _FUNCTION}]

_FIELDS = (REASONING, "thinking", "reasoning", "thought")
"""The fields of a message from which templates read its reasoning."""
_PART, _INLINE = "a part", "inline"
"""The other places for reasoning: a part of the content, or the content's own text between tags."""
SWITCHES = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}
"""The variables with which templates switch reasoning on, and the value that does so."""
INLINE_TAGS = "Tags"
"""The key, in a message, of the tags that the data has around inline reasoning.

It cannot clash with a field of a turn, since those are in lower case.
"""
_THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_SPLICE_HERE = "Zq7spliceZ"


def tool_call_turn(count: int = 1, arguments: Any = None) -> Message:
    """Returns a probe answer that makes `count` tool calls."""
    function = {"name": "f", "arguments": {"a": "b"} if arguments is None else arguments}
    call = {"id": RESULT["tool_call_id"], "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def has_reasoning(message: Message) -> bool:
    return REASONING in message or INLINE_TAGS in message


class TemplateAdapter:
    """A chat template, with what probing has shown about the forms that it takes."""

    def __init__(self, template: Template, variables: Mapping[str, Any]) -> None:
        """Probes a template. `variables` are the run's, since a template may not work without some of them."""
        self.template = template
        self._variables = {name: value for name, value in variables.items() if name not in SWITCHES}
        self._takes_parts = self._takes_text_arguments = self._wraps_tools = self._matches_results = False
        self.reasoning_place: str | None = None
        self.switch: dict[str, Any] = {}
        """The variable without which the template does not let the model reason, if there is one."""
        self.prompts_for_reasoning = False
        """Whether reasoning can follow the template's prompt when that switch is on."""
        self._splices = False
        """Whether the template strips reasoning even from the last answer, so that `text` must splice it in."""
        self._usual_tags = _THINK_TAGS
        self._find_content_form()
        self.has_prompt = self.probe([QUESTION]) != self.probe([QUESTION], prompting=True)
        self._find_tool_forms()
        self._find_reasoning_place()

    def text(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        variables: Mapping[str, Any] = {},
        *,
        prompting: bool = False,
    ) -> str:
        """Renders a conversation after putting its messages and tools in the forms that the template reads."""
        if tools and self._wraps_tools:
            tools = [each if "function" in each else {"type": "function", "function": each} for each in tools]
        adapted, variables = list(map(self._adapted, messages)), {**self._variables, **variables}
        last = messages[-1] if self._splices and not prompting else {}
        if not has_reasoning(last) or ("tool_calls" in last and self.reasoning_place in _FIELDS):
            return self.template.render(adapted, tools, variables, prompting=prompting)
        prompt = self.template.render(adapted[:-1], tools, variables, prompting=True)
        bare = {name: value for name, value in last.items() if name not in (REASONING, INLINE_TAGS)}
        adapted[-1] = self._adapted(bare | {"content": _SPLICE_HERE + last["content"]})
        answer = self.template.render(adapted, tools, variables).partition(_SPLICE_HERE)[2]
        (opening, closing), (usual_opening, usual_closing) = last.get(INLINE_TAGS, self._usual_tags), self._usual_tags
        if prompt.rstrip().endswith(usual_closing.strip()):  # reasoning is off, and the caller notices that it is gone
            return prompt + answer
        opening = "" if prompt.rstrip().endswith(usual_opening.strip()) else opening or usual_opening
        return prompt + opening + last.get(REASONING, "") + closing + answer

    def with_reasoning_apart(self, message: Message) -> Message:
        """Moves an answer's inline reasoning out of its content, if the template has a place for reasoning.

        For any other template, inline reasoning is only text.
        """
        is_open = self.reasoning_place and message["role"] == "assistant" and REASONING not in message
        if not (is_open and (thought := inline_reasoning(message["content"]))):
            return message
        tags = {INLINE_TAGS: (thought.opening, thought.closing)} if self.reasoning_place == _INLINE else {}
        reasoning = {REASONING: thought.reasoning} if thought.reasoning.strip() else {}
        return message | {"content": thought.answer} | reasoning | tags

    def with_results_in_order(self, messages: list[Message]) -> list[Message]:
        """Puts tools' results in the order of their calls, if the template would not show which call each answers."""
        if self._matches_results:
            return messages
        ordered: list[Message] = []
        for are_results, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
            turns, calls = list(group), ordered[-1].get("tool_calls", ()) if are_results and ordered else ()
            order = {str(call.get("id")): at for at, call in enumerate(calls) if "id" in call}
            if len(order) == len(calls) > 1 and all(str(each.get("tool_call_id")) in order for each in turns):
                turns.sort(key=lambda each: order[str(each["tool_call_id"])])
            ordered += turns
        return ordered

    def probe(self, messages: Sequence[Message], *arguments: Any, prompting: bool = False) -> Trace:
        """Returns the trace of a conversation, which is empty if the template does not accept it."""
        with suppress(TemplateError):
            numbered = [with_sentinels(message, place) for place, message in enumerate(messages)]
            return trace_of(self.text(numbered, *arguments, prompting=prompting))
        return Trace("", {})

    def _adapted(self, message: Message) -> Message:
        """Returns a message with its content, reasoning and arguments in the forms that the template takes."""
        if self._takes_text_arguments:
            message = with_calls(message, lambda _, function: function | {"arguments": _as_text(function["arguments"])})
        place, content = self.reasoning_place, message["content"]
        if has_reasoning(message):
            message = dict(message)
            reasoning, tags = message.pop(REASONING, ""), message.pop(INLINE_TAGS, None)
            if place in _FIELDS:
                message[place] = reasoning
            elif place == _PART:
                parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
                return message | {"content": parts if content else parts[:1]}
            elif place == _INLINE and (tags or not self._splices):
                opening, closing = tags or self._usual_tags
                message["content"] = (opening or self._usual_tags[0]) + reasoning + closing + content
        elif place in _FIELDS and message["role"] == "assistant" and "</think>" in content:
            message = message | {place: ""}  # otherwise the text before that tag would count as reasoning
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._takes_parts else message

    def _find_content_form(self) -> None:
        """Finds out whether the template takes content as a text or as a list of parts, and refuses one that takes
        neither.
        """
        for self._takes_parts in (False, True):
            if (1, CONTENT_FIELD) in self.probe([QUESTION, ANSWER]).offsets and self.probe(
                [QUESTION], prompting=True
            ).text:
                return
        self._takes_parts, cause = False, "it leaves the question or the answer out"
        try:
            self.text([QUESTION, ANSWER])
            self.text([QUESTION], prompting=True)
        except TemplateError as error:
            cause = str(error)
        raise Refusal(f"The chat template cannot render a question and its answer ({cause}). {CHOICES}")

    def _find_tool_forms(self) -> None:
        """Finds out how the template takes tools and arguments, and whether it shows which call a result answers."""
        text, offsets = self.probe([QUESTION, tool_call_turn()], TOOLS)
        self._takes_text_arguments = (1, FIRST_CALL) not in offsets or repr({"a": "b"}) in text
        bare, other = (self.probe([QUESTION], [_FUNCTION | {"name": name}]).text for name in "fg")
        self._wraps_tools = bare == other
        results = (RESULT, RESULT | {"tool_call_id": "e4d3c2b1a"})
        self._matches_results = (
            len({self.probe([QUESTION, tool_call_turn(), each], TOOLS).text for each in results}) > 1
        )

    def _find_reasoning_place(self) -> None:
        """Chooses the first place from which the template renders reasoning right after the prompt, or else any that it
        renders.
        """
        switches = [{}, *({name: value} for name, value in SWITCHES.items() if name in self.template.reads)]
        rendering = []
        for form in self._forms_of_reasoning(switches):
            self.reasoning_place, self._splices, self._usual_tags = form
            for self.switch in switches:
                text, offsets = self.probe([QUESTION, ANSWER | {REASONING: "T"}], None, self.switch)
                if {(1, REASONING_FIELD), (1, CONTENT_FIELD)} <= offsets.keys() and not re.search(
                    r"""['"]thinking['"]""", text
                ):
                    prompt = self.probe([QUESTION], None, self.switch, prompting=True).text
                    self.prompts_for_reasoning = not prompt[shared_length(prompt, text, 0) :].strip()
                    if self.prompts_for_reasoning:
                        return
                    rendering.append((form, self.switch))
        form, self.switch = rendering[0] if rendering else ((None, False, _THINK_TAGS), {})
        self.reasoning_place, self._splices, self._usual_tags = form

    def _forms_of_reasoning(self, switches: list[dict[str, Any]]) -> Iterator[tuple[str | None, bool, tuple[str, str]]]:
        """Yields each place to try, whether the reasoning is spliced in, and the tags around it."""
        yield from ((place, False, _THINK_TAGS) for place in (*_FIELDS, _PART))
        if "think>" in self.template.text:
            prompts = (self.probe([QUESTION], None, each, prompting=True).text for each in switches)
            tags = ("<think>", "</think>") if any(each.endswith("<think>") for each in prompts) else _THINK_TAGS
            yield from ((_INLINE, splices, tags) for splices in (False, True))
        for place in _FIELDS:  # a template that keeps reasoning only before tool calls shows its tags there
            without, text = (
                self.probe([QUESTION, tool_call_turn() | reasoning]).text for reasoning in ({}, {place: _SPLICE_HERE})
            )
            before, found, after = text.partition(_SPLICE_HERE)
            start = shared_length(before, without, 0)
            if found and after.endswith(without[start:]) and (closing := after.removesuffix(without[start:])).strip():
                yield place, True, (before[start:], closing)


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
