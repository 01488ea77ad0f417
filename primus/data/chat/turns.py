"""Finds the assistant's turns in a rendered conversation, whatever the template, and tokenises it.

The conversation is rendered a second time with a mark at the end of each turn's content. An answer begins where the
prompt for it leaves off, counted from the mark before; and it ends with the first stop token after its own mark.
Nothing is assumed of how a template renders earlier turns once later ones are added.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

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
_USER, _ANSWER = {"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK.format(0)}
_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _MARK.format(0), "arguments": {"a": 1}}}


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The characters that are trained on."""
    dropped: list[str]
    """The roles of the turns that the template left out."""


class Untraceable(Exception):
    """The template changes a turn so that it cannot be found."""


class ChatTokenizer:
    def __init__(self, data: Data, template: str) -> None:
        self.engine, settings = engine_and_settings(data.tokenizer)
        self.engine.post_processor = None  # it would trim the offsets of white space
        self.template, self.eos = Template(template, settings, data.template_date), str(settings["eos_token"])
        added = sorted((each.content for each in self.engine.get_added_tokens_decoder().values()), key=len)
        self._added = re.compile("|".join(re.escape(each) for each in (*added[::-1], self.eos) if each.strip()))
        try:
            self._has_prompt = self.template.render([_USER]) != self.template.render([_USER], prompting=True)
            self.stop = self._ending([_USER, _ANSWER])
        except (TemplateError, Untraceable) as error:
            raise Refusal(f"The chat template cannot render a question and its answer ({error}). {CHOICES}") from None
        stops, self.renders_calls = [self.stop, self.eos], False
        with suppress(TemplateError, Untraceable):
            stops.append(self._ending([_USER, _ANSWER, _USER, _USER | {"role": "assistant"}], is_last=False))
        with suppress(TemplateError):
            text = self.template.render([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
            self.renders_calls = bool(_ANY_MARK.search(text))
            stops += [each for each in self._added.findall(text)[-1:] if text.rstrip().endswith(each)]
        self.stops = tuple(dict.fromkeys(stops))
        """What ends an answer. The first is the usual one."""
        self._any_stop = re.compile("|".join(map(re.escape, self.stops)))

    def render(self, conversation: Conversation, train_on: str) -> Rendered:
        """`train_on` may also be `completion`: all that follows the prompt, which is what TRL's DPO scores."""
        messages, answers, tools = conversation
        text = self.template.render(messages, tools)
        if not self.renders_calls and any("tool_calls" in message for message in messages):
            raise TemplateError("it leaves tool calls out, which data.chat_template=chatml and plain do not")
        marked = [_marked(message, place) for place, message in enumerate(messages)]
        unmarked, ends = _without_marks(self.template.render(marked, tools))
        if unmarked != text:
            raise Untraceable
        spans = []
        for place in answers[-1:] if train_on == "last" else answers:
            if place not in ends and "tool_calls" not in messages[place]:
                raise Untraceable
            start = self._start(text, ends, marked[:place], tools)
            limit = min((end for at, end in ends.items() if at > place and end > start), default=len(text))
            if stop := self._any_stop.search(text, max(start, ends.get(place, 0)), limit):
                spans.append((start, stop.end()))
            elif place == len(messages) - 1:  # or the model would never learn to stop
                text += self.eos
                spans.append((start, len(text)))
            else:
                spans.append((start, ends.get(place, start)))
        if train_on in ("all", "completion"):
            spans = [(0 if train_on == "all" else spans[0][0], len(text))]
        dropped = [each["role"] for at, each in enumerate(messages) if each["content"] and at not in ends]
        return Rendered(text, spans, [role for role in dropped if role != "assistant"])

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
            prompt, theirs = _without_marks(self.template.render(before, tools, prompting=True))
        else:  # the template has no header of its own to prompt with, so an empty answer shows it
            answer = {"role": "assistant", "content": _MARK.format(len(before))}
            prompt, theirs = _without_marks(self.template.render([*before, answer], tools))
            end = theirs.pop(len(before), 0)
            prompt = prompt[: max([len(prompt[:end].rstrip(" ")), *theirs.values()])]
        anchor = max(theirs.keys() & ends.keys(), default=-1)
        at, lead = ends.get(anchor, 0), prompt[theirs.get(anchor, 0) :]
        return at + next((n for n, letter in enumerate(lead) if letter != text[at + n : at + n + 1]), len(lead))

    def _ending(self, messages: list[Message], *, is_last: bool = True) -> str:
        """The special token after the marked answer or, if the tokenizer lacks it, what is spelt like one."""
        text, ends = _without_marks(self.template.render(messages))
        if not ends:
            raise Untraceable("it leaves the answer out")
        tail = text[ends[0] :].lstrip()
        found = self._added.match(tail) or re.match(r"<[^\s<>]+>", tail) or (is_last and self._added.search(tail))
        return found[0] if found else self.eos


def _marked(message: Message, place: int) -> Message:
    content = message["content"]
    words = content.rstrip()
    return message | {"content": words + _MARK.format(place) + content[len(words) :]} if words else message


def _without_marks(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and where each turn's mark was in it."""
    text, *rest = _ANY_MARK.split(marked)
    ends = {}
    for place, following in zip(rest[::2], rest[1::2], strict=True):
        ends[int(place)], text = len(text), text + following
    return text, ends
