"""Renders conversations and finds their answers as reader versions 1 and 2 did. What it does must not change."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from primus.data.conversations.rendered import Rendered, TemplateError
from primus.data.conversations.values import Conversation, Message
from primus.errors import Refusal

if TYPE_CHECKING:
    from primus.data.chat.tokenizer import ChatTokenizer

_SENTINEL = "Zq7turn{}nrut7qZ"
"""The pattern of a sentinel, which shows where a field ends.

It has only letters and digits, which no filter escapes or trims.
"""
_ANY_SENTINEL = re.compile(_SENTINEL.format(r"(\d+)"))
_CALLS = 10**6
"""The first number of the sentinels that stand at the end of tool calls' names. Lower numbers are those of turns."""
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _SENTINEL.format(0)}
_RESULT = {"role": "tool", "content": "!", "tool_call_id": "a1b2c3d4e"}


class Untraceable(Exception):
    """The template changes a turn so that it cannot be found."""


class WholeTextRenderer:
    """A `Renderer` that renders each conversation as one text, and leaves it out if an answer is not found there."""

    def __init__(self, tokenizer: ChatTokenizer, train_on: str) -> None:
        self._train_on = train_on
        self.template, self.eos, added = tokenizer.template, tokenizer.eos, sorted(tokenizer.added_tokens, key=len)
        self._added = re.compile("|".join(re.escape(each) for each in (*added[::-1], self.eos) if each.strip()))
        self._takes_objects = True
        try:
            self._has_prompt = self.text([_USER]) != self.text([_USER], prompting=True)
            last, earlier = self._after_sentinel(self.text([_USER, _ANSWER]), anywhere=True), None
        except (TemplateError, Untraceable) as error:
            raise Refusal(f"The chat template cannot render a question and its answer ({error}).") from None
        with suppress(TemplateError, Untraceable):
            earlier = self._after_sentinel(self.text([_USER, _ANSWER, _USER, _USER | {"role": "assistant"}]))
        endings = dict.fromkeys([last or self.eos, self.eos, self._after_calls(), earlier])
        self._any_ending = re.compile("|".join(map(re.escape, filter(None, endings))))

    def __call__(self, sides: Sequence[Conversation]) -> list[Rendered] | str:
        try:
            return [self.render(each, self._train_on) for each in sides]
        except Untraceable:
            return "whose answers the chat template rewrites"

    def text(self, messages: list[Message], tools: list[Any] | None = None, *, prompting: bool = False) -> str:
        if not self._takes_objects:
            messages = [
                _with_calls(each, lambda _, function: function | {"arguments": json.dumps(function["arguments"])})
                for each in messages
            ]
        return self.template.render(messages, tools, prompting=prompting)

    def render(self, conversation: Conversation, train_on: str) -> Rendered:
        messages, answers, tools, _ = conversation
        text, with_sentinels = (
            self.text(messages, tools),
            [_with_sentinels(message, place) for place, message in enumerate(messages)],
        )
        without_sentinels, offsets = _without_sentinels(self.text(with_sentinels, tools))
        if without_sentinels != text:
            raise Untraceable
        ends, spans = {place: at for place, at in offsets.items() if place < _CALLS}, []
        for place in answers[-1:] if train_on == "last" else answers:
            start = self._start(text, ends, with_sentinels[:place], tools)
            if (end := self._end(text, offsets, messages, place, start)) is None:  # the model must learn to stop
                text += self.eos
            spans.append((start, end or len(text)))
        if train_on in ("all", "completion"):
            spans = [(0 if train_on == "all" else spans[0][0], len(text))]
        return Rendered(text, spans)

    def _start(self, text: str, ends: dict[int, int], before: list[Message], tools: list[object] | None) -> int:
        """Returns the offset at which an answer starts, which is where the prompt for it leaves off."""
        if self._has_prompt and before:
            prompt, in_prompt = _without_sentinels(self.text(before, tools, prompting=True))
        else:  # the template has no generation prompt, so the header is taken from an empty answer
            answer = {"role": "assistant", "content": _SENTINEL.format(len(before))}
            prompt, in_prompt = _without_sentinels(self.text([*before, answer], tools))
            end = in_prompt.pop(len(before), 0)
            prompt = prompt[: max([len(prompt[:end].rstrip(" ")), *in_prompt.values()])]
        anchor = max(in_prompt.keys() & ends.keys(), default=-1)
        at, lead = ends.get(anchor, 0), prompt[in_prompt.get(anchor, 0) :]
        shared = next((n for n, letter in enumerate(lead) if letter != text[at + n : at + n + 1]), None)
        # A prompt's `<think>` has nothing in common with an answer's `<table>`.
        return at + len(lead if shared is None else re.sub(r"<[^<>]*$", "", lead[:shared]))

    def _end(self, text: str, offsets: dict[int, int], messages: list[Message], place: int, start: int) -> int | None:
        """Returns the offset after the first stop between an answer and the next turn, or None for a last answer
        without one.
        """
        calls = [offsets.get(_call_sentinel(place, at)) for at, _ in enumerate(messages[place].get("tool_calls", ()))]
        if None in calls:
            raise TemplateError("it leaves tool calls out, which data.chat_template=chatml and plain do not")
        limit = min((at for later, at in offsets.items() if place < later < _CALLS and at > start), default=len(text))
        if not (of_answer := [at for at in (offsets.get(place), *calls) if at is not None and start <= at <= limit]):
            raise Untraceable
        if stop := self._any_ending.search(text, max(of_answer), limit):
            return stop.end()
        if place == len(messages) - 1:
            return None
        if calls:  # a call's sentinel is at the end of its name, so its own end is unknown
            raise Untraceable
        return max(of_answer)

    def _after_sentinel(self, rendered: str, *, anywhere: bool = False) -> str | None:
        """Returns the special token after the probe answer or, if the tokenizer lacks it, a text like one."""
        text, ends = _without_sentinels(rendered)
        if not ends:
            raise Untraceable("it leaves the answer out")
        tail = text[ends[0] :].lstrip()
        found = self._added.match(tail) or re.match(r"<[^\s<>]+>", tail) or (anywhere and self._added.search(tail))
        return found[0] if found else None

    def _after_calls(self) -> str | None:
        """Returns the token that ends a turn of tool calls, and finds out whether the template takes their arguments as
        text.
        """
        for self._takes_objects in (True, False):
            with suppress(TemplateError):
                text = self.text([_USER, _tool_call_turn(1)]).rstrip()
                last = next((each for each in self._added.findall(text)[-1:] if text.endswith(each)), None)
                with suppress(TemplateError):
                    between = _ANY_SENTINEL.split(self.text([_USER, _tool_call_turn(2)]))[2:-2]
                    if last and last in "".join(between):  # it closes each call, and the result's header is the stop
                        following = self.text([_USER, _tool_call_turn(1), _RESULT]).removeprefix(text).lstrip()
                        return found[0] if (found := self._added.match(following)) else None
                return last
        self._takes_objects = True
        return None


def _tool_call_turn(count: int) -> Message:
    call = {"id": _RESULT["tool_call_id"], "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    return _with_sentinels({"role": "assistant", "content": "", "tool_calls": [call] * count}, 0)


def _with_calls(message: Message, change: Callable[[int, Message], Message]) -> Message:
    """Returns a message in which `change(number, function)` has replaced the function of each tool call."""
    calls = [call | {"function": change(at, call["function"])} for at, call in enumerate(message.get("tool_calls", ()))]
    return message | {"tool_calls": calls} if calls else message


def _call_sentinel(place: int, call: int) -> int:
    return (place + 1) * _CALLS + call


def _with_sentinels(message: Message, place: int) -> Message:
    message = _with_calls(
        message,
        lambda at, function: function | {"name": f"{function['name']}{_SENTINEL.format(_call_sentinel(place, at))}"},
    )
    content = message["content"]
    words = content.rstrip()
    return message | {"content": words + _SENTINEL.format(place) + content[len(words) :]} if words else message


def _without_sentinels(rendered: str) -> tuple[str, dict[int, int]]:
    """Returns a text without its sentinels, and the offset at which each one first stood."""
    text, *rest = _ANY_SENTINEL.split(rendered)
    ends: dict[int, int] = {}
    for place, following in zip(rest[::2], rest[1::2], strict=True):
        ends.setdefault(int(place), len(text))
        text += following
    return text, ends
