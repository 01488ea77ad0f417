"""Finds the assistant's turns in a rendered conversation, whatever the template, and tokenises it.

The conversation is rendered a second time with a mark at the end of each turn's content. An answer begins where the
prompt for it leaves off, counted from the mark before; and it ends with the first stop token after its own mark.
Nothing is assumed of how a template renders earlier turns once later ones are added.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from primus.config.schema.training import Data
from primus.data.chat.template import CHOICES, Template, TemplateError
from primus.data.conversations import Conversation, Message
from primus.data.loaders import Tokens
from primus.data.tokenizer import engine_and_settings
from primus.errors import Refusal

TRAINED = np.uint32(1 << 31)
"""The bit that marks a token which counts in the loss."""
ID = ~TRAINED
_MARK = "Zq7turn{}nrut7qZ"
"""Plain letters, which no filter escapes or trims."""
_ANY_MARK = re.compile(_MARK.format(r"(\d+)"))
_CALLS = 10**6
"""The marks from this number on are at the end of tool calls' names."""
_OPENING_CHARS = 20
"""Room for a `<think>` with which an answer begins, and the prompt for it already ends."""
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK.format(0)}
_RESULT = {"role": "tool", "content": "!", "tool_call_id": "a1b2c3d4e"}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters that are trained on."""
    dropped: list[str]
    """What the template left out, in words."""


class Untraceable(Exception):
    """The template changes a turn so that it cannot be found."""


class ChatTokenizer:
    def __init__(self, data: Data, template: str) -> None:
        self.engine, settings = engine_and_settings(data.tokenizer)
        self.engine.post_processor = None  # it would trim the offsets of white space
        self.template, self.eos = Template(template, settings, data.template_date), str(settings["eos_token"])
        added = sorted((each.content for each in self.engine.get_added_tokens_decoder().values()), key=len)
        self._added = re.compile("|".join(re.escape(each) for each in (*added[::-1], self.eos) if each.strip()))
        self._takes_objects = True
        try:
            self._has_prompt = self.text([_USER]) != self.text([_USER], prompting=True)
            last = self._after_mark(self.text([_USER, _ANSWER]), anywhere=True)
        except (TemplateError, Untraceable) as error:
            raise Refusal(f"The chat template cannot render a question and its answer ({error}). {CHOICES}") from None
        earlier = None
        with suppress(TemplateError, Untraceable):
            earlier = self._after_mark(self.text([_USER, _ANSWER, _USER, _USER | {"role": "assistant"}]))
        self.stop = last or self.eos
        # Where the last answer has a stop of its own, that of earlier ones may also close a part of an answer.
        self.stops = tuple(
            dict.fromkeys(filter(None, [self.stop, self.eos, self._after_calls(), None if last else earlier]))
        )
        """What ends an answer as it is generated. The first is the usual one."""
        self._any_ending = re.compile("|".join(map(re.escape, filter(None, [*self.stops, earlier]))))

    def text(self, messages: list[Message], tools: list[Any] | None = None, *, prompting: bool = False) -> str:
        if not self._takes_objects:
            messages = [
                _with_calls(each, lambda _, own: own | {"arguments": json.dumps(own["arguments"])}) for each in messages
            ]
        return self.template.render(messages, tools, prompting=prompting)

    def render(self, conversation: Conversation, train_on: str) -> Rendered:
        """`train_on` may also be `completion`: all that follows the prompt, which is what TRL's DPO scores."""
        messages, answers, tools = conversation
        text, marked = self.text(messages, tools), [_marked(message, place) for place, message in enumerate(messages)]
        unmarked, marks = _without_marks(self.text(marked, tools))
        if unmarked != text:
            raise Untraceable
        ends, spans = {place: at for place, at in marks.items() if place < _CALLS}, []
        others = [each for place, each in enumerate(messages) if place not in ends and place not in answers]
        dropped = [f"{each['role']} turns" for each in others if each["content"]]
        for place in answers[-1:] if train_on == "last" else answers:
            start = self._start(text, ends, marked[:place], tools)
            if (end := self._end(text, marks, messages, place, start)) is None:  # or it would never learn to stop
                text += self.eos
            spans.append((start, end or len(text)))
            if _squeezed(messages[place]["content"]) not in _squeezed(text[max(0, start - _OPENING_CHARS) : end]):
                dropped.append("parts of answers, such as their reasoning")
        if train_on in ("all", "completion"):
            spans = [(0 if train_on == "all" else spans[0][0], len(text))]
        return Rendered(text, spans, dropped)

    def encode(self, rendered: Sequence[Rendered]) -> list[Tokens]:
        """Each up to its last trained token. One that is partly in a span is trained, and the first never is."""
        encodings = self.engine.encode_batch([each.text for each in rendered], add_special_tokens=False)
        encoded = []
        for each, encoding in zip(rendered, encodings, strict=True):
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            trained = np.any([(ends > start) & (starts < end) for start, end in each.spans], 0)
            trained[:1] = False
            tokens = np.array(encoding.ids, np.uint32) | trained * TRAINED
            encoded.append(tokens[: np.flatnonzero(trained).max(initial=-1) + 1])
        return encoded

    def runs_of_text(self, tokens: Tokens) -> tuple[tuple[str, bool], ...]:
        runs = np.split(tokens, np.flatnonzero(np.diff(tokens >= TRAINED)) + 1)
        return tuple((self.engine.decode((run & ID).tolist(), False), bool(run[0] >= TRAINED)) for run in runs)

    def _start(self, text: str, ends: dict[int, int], before: list[Message], tools: list[object] | None) -> int:
        if self._has_prompt and before:
            prompt, theirs = _without_marks(self.text(before, tools, prompting=True))
        else:  # the template has no header of its own to prompt with, so an empty answer shows it
            answer = {"role": "assistant", "content": _MARK.format(len(before))}
            prompt, theirs = _without_marks(self.text([*before, answer], tools))
            end = theirs.pop(len(before), 0)
            prompt = prompt[: max([len(prompt[:end].rstrip(" ")), *theirs.values()])]
        anchor = max(theirs.keys() & ends.keys(), default=-1)
        at, lead = ends.get(anchor, 0), prompt[theirs.get(anchor, 0) :]
        shared = next((n for n, letter in enumerate(lead) if letter != text[at + n : at + n + 1]), None)
        # A prompt's `<think>` has nothing in common with an answer's `<table>`.
        return at + len(lead if shared is None else re.sub(r"<[^<>]*$", "", lead[:shared]))

    def _end(self, text: str, marks: dict[int, int], messages: list[Message], place: int, start: int) -> int | None:
        """After the first stop between the answer and the next turn. None for a last answer that has no stop."""
        calls = [marks.get(_call_mark(place, at)) for at, _ in enumerate(messages[place].get("tool_calls", ()))]
        if None in calls:
            raise TemplateError("it leaves tool calls out, which data.chat_template=chatml and plain do not")
        limit = min((at for later, at in marks.items() if place < later < _CALLS and at > start), default=len(text))
        if not (own := [at for at in (marks.get(place), *calls) if at is not None and start <= at <= limit]):
            raise Untraceable
        if stop := self._any_ending.search(text, max(own), limit):
            return stop.end()
        if place == len(messages) - 1:
            return None
        if calls:  # a mark is only at the end of its name
            raise Untraceable
        return max(own)

    def _after_mark(self, marked: str, *, anywhere: bool = False) -> str | None:
        """The special token after the marked answer or, if the tokenizer lacks it, what is spelt like one."""
        text, ends = _without_marks(marked)
        if not ends:
            raise Untraceable("it leaves the answer out")
        tail = text[ends[0] :].lstrip()
        found = self._added.match(tail) or re.match(r"<[^\s<>]+>", tail) or (anywhere and self._added.search(tail))
        return found[0] if found else None

    def _after_calls(self) -> str | None:
        """What ends a turn of tool calls. This also finds out whether the template takes their arguments as text."""
        for self._takes_objects in (True, False):
            with suppress(TemplateError):
                text = self.text([_USER, _calling(1)]).rstrip()
                last = next((each for each in self._added.findall(text)[-1:] if text.endswith(each)), None)
                with suppress(TemplateError):
                    between = _ANY_MARK.split(self.text([_USER, _calling(2)]))[2:-2]
                    if last and last in "".join(between):  # it closes each call, and the result's header is the stop
                        following = self.text([_USER, _calling(1), _RESULT]).removeprefix(text).lstrip()
                        return found[0] if (found := self._added.match(following)) else None
                return last
        self._takes_objects = True
        return None


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _calling(count: int) -> Message:
    call = {"id": _RESULT["tool_call_id"], "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    return _marked({"role": "assistant", "content": "", "tool_calls": [call] * count}, 0)


def _with_calls(message: Message, change: Callable[[int, Message], Message]) -> Message:
    """`change` takes each call's number and its function."""
    calls = [call | {"function": change(at, call["function"])} for at, call in enumerate(message.get("tool_calls", ()))]
    return message | {"tool_calls": calls} if calls else message


def _call_mark(place: int, call: int) -> int:
    return (place + 1) * _CALLS + call


def _marked(message: Message, place: int) -> Message:
    message = _with_calls(
        message, lambda at, own: own | {"name": f"{own['name']}{_MARK.format(_call_mark(place, at))}"}
    )
    content = message["content"]
    words = content.rstrip()
    return message | {"content": words + _MARK.format(place) + content[len(words) :]} if words else message


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and where each mark first was in it."""
    text, *rest = _ANY_MARK.split(marked)
    ends: dict[int, int] = {}
    for place, following in zip(rest[::2], rest[1::2], strict=True):
        ends.setdefault(int(place), len(text))
        text += following
    return text, ends
