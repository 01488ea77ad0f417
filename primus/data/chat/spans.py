"""Renders a conversation so that every answer is there in full, and finds the answers in the text.

The conversation is rendered a second time, with a sentinel at the end of each field. An answer begins where the prompt
for it leaves off, counted from the sentinel before, and it ends with its stop token.

A conversation without reasoning is rendered as one text, if the template then keeps all of it. Otherwise each answer
comes after exactly the prompt that the model would be given for it, and answers share a text only if that text has each
one's prompt.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from primus.data.chat.adapter import ANSWER, TemplateAdapter, has_reasoning
from primus.data.chat.sentinels import (
    CONTENT_FIELD,
    FIRST_CALL,
    REASONING_FIELD,
    Field,
    Trace,
    shared_length,
    trace_of,
    with_sentinels,
)
from primus.data.chat.stops import Stops
from primus.data.conversations.rendered import ContentLost, Rendered, TemplateError
from primus.data.conversations.values import REASONING, Conversation, Message, leaves, without_whitespace

_OPENS_REASONING = re.compile(r"\s*($|<[^<>]*(think|channel))")
_CLOSES_REASONING = re.compile(r"</\w*think\w*>|<channel\|>")
_OPENING_CHARS = 20
"""How far before an answer's start its text is looked for, since the prompt may end with the answer's `<think>`."""


class _Answer(NamedTuple):
    """Where an answer is in a text."""

    place: int
    """The index of the answer's turn."""
    anchor: int
    """The end of the last field before the answer."""
    start: int
    stop: int
    """The offset at which the answer's stop token begins."""
    end: int


class _Text:
    """A trace in which the next turn can be found quickly."""

    def __init__(self, trace: Trace) -> None:
        self.text, self.offsets = trace
        self._in_order = sorted((at, place) for (place, _), at in self.offsets.items())

    def next_turn(self, place: int, start: int) -> int:
        """Returns the first offset after `start` at which a field of a later turn ends, or else the text's length."""
        later = range(bisect.bisect(self._in_order, (start + 1,)), len(self._in_order))
        return next((self._in_order[at][0] for at in later if self._in_order[at][1] > place), len(self.text))


class AnswerFinder:
    """A renderer of one conversation, which has its reasoning apart from its content, and all its variables."""

    def __init__(self, adapter: TemplateAdapter, stops: Stops, conversation: Conversation) -> None:
        self._adapter, self._stops, self._conversation = adapter, stops, conversation
        self._messages = conversation.messages
        self._with_sentinels = [with_sentinels(message, place) for place, message in enumerate(self._messages)]
        self._prompts: dict[int, Trace] = {}
        self._latest: tuple[list[Message], bool, Trace] | None = None
        asked = (place if each["role"] == "user" else 0 for place, each in enumerate(self._messages))
        self._last_question = list(itertools.accumulate(asked, max))

    def render(self, answers: list[int], *, with_context: bool = False) -> list[Rendered]:
        """Returns the texts in which the given answers are trained on, each with the spans of its answers.

        With `with_context`, a text's span also covers all the turns that no earlier text has.
        """
        reasons = any(has_reasoning(self._messages[place]) for place in answers)
        whole = None if reasons else self._whole(answers)
        texts = [whole] if whole else self._turn_by_turn(answers)
        self._require_every_turn([text for text, _ in texts], answers[-1])
        if not with_context:
            return [
                Rendered(text_of_answers.text, [(each.start, each.end) for each in found])
                for text_of_answers, found in texts
            ]
        pairs = itertools.pairwise(texts)
        starts = [
            0,
            *(
                self._after_turn(text_of_answers, before[-1].place, found[0])
                for (_, before), (text_of_answers, found) in pairs
            ),
        ]
        return [
            Rendered(text_of_answers.text, [(start, len(text_of_answers.text))])
            for (text_of_answers, _), start in zip(texts, starts, strict=True)
        ]

    def require_whole_prompt(self) -> None:
        """Raises `ContentLost` if the template leaves a turn out of the conversation as a prompt."""
        count = len(self._messages)
        self._require_every_turn([_Text(self._trace(range(count), prompting=True))], count)

    def _require_every_turn(self, texts: list[_Text], last: int) -> None:
        if missing := self._missing_turn(texts, last):
            raise ContentLost(
                f"it leaves out {missing}. Remove that turn, or name another template with data.chat_template."
            )

    def _whole(self, answers: list[int]) -> tuple[_Text, list[_Answer]] | None:
        """Returns the conversation as one text with its answers, or None if that text loses any turn."""
        text = self._with_stop(self._checked_trace(len(self._messages)), len(self._messages) - 1)
        found = [self._find(text, place, is_last=place == len(self._messages) - 1) for place in answers]
        if self._missing_turn([text], answers[-1]) or None in found:
            return None
        return text, list(filter(None, found))

    def _turn_by_turn(self, answers: list[int]) -> list[tuple[_Text, list[_Answer]]]:
        """Returns a text for each answer, going back from the last.

        Earlier answers that a text has as generated need no other.
        """
        texts, answers = [], list(answers)
        while answers:
            last = answers.pop()
            text = self._with_stop(self._after_its_prompt(last), last)
            if not (last_answer := self._find(text, last, is_last=True)):
                raise ContentLost(self._why_not_found(text, last))
            earlier = itertools.takewhile(bool, (self._as_generated(text, place) for place in reversed(answers)))
            found = list(filter(None, earlier))[::-1]
            # Only the first and the last are compared with their full prompts, or the time would be quadratic.
            if not all(self._follows_its_prompt(text, each.place) for each in {*found[:1], *found[-1:]}):
                found = []
            texts.append((text, [*found, last_answer]))
            del answers[len(answers) - len(found) :]
        return texts[::-1]

    def _after_its_prompt(self, place: int) -> Trace:
        """Returns an answer behind the exact prompt for it.

        A template may render the earlier turns differently once the answer is there, so the two renderings are spliced.
        """
        whole, prompt = self._checked_trace(place + 1), self._trace(range(place), prompting=True) if place else None
        if not prompt or not (anchor := _last_shared(prompt, whole.offsets)):
            return whole
        in_prompt, in_whole = prompt.offsets[anchor], whole.offsets[anchor]
        if prompt.text[:in_prompt] == whole.text[:in_whole]:
            return whole
        offsets = {field: at - in_whole + in_prompt for field, at in whole.offsets.items() if at > in_whole}
        offsets |= {field: at for field, at in prompt.offsets.items() if at <= in_prompt}
        return Trace(self._checked_trace(place, prompting=True).text[:in_prompt] + whole.text[in_whole:], offsets)

    def _with_stop(self, trace: Trace, last: int) -> _Text:
        """Adds a stop token where the template leaves the last answer open.

        Otherwise the model would never learn to stop.
        """
        message = self._messages[last]
        ends = [trace.offsets[field] for field in self._fields(last) if field in trace.offsets]
        if message["role"] != "assistant" or not ends or self._stops.pattern.search(trace.text, max(ends)):
            return _Text(trace)
        stop = self._stops.after_calls if "tool_calls" in message else self._stops.usual
        return _Text(trace._replace(text=trace.text + stop))

    def _find(self, text: _Text, place: int, *, is_last: bool) -> _Answer | None:
        """Returns where an answer is, or None unless all of it is there, after its header and before its stop token."""
        fields, message = self._fields(place), self._messages[place]
        if not all(field in text.offsets for field in fields):
            return None
        prompt = self._prompt(place)
        shared = _last_shared(prompt, text.offsets)
        anchor, lead = (text.offsets[shared], prompt.text[prompt.offsets[shared] :]) if shared else (0, prompt.text)
        start = anchor + (length := shared_length(lead, text.text, anchor))
        if has_reasoning(message) and self._adapter.prompts_for_reasoning and _CLOSES_REASONING.search(lead, length):
            return None
        if not (is_last or _OPENS_REASONING.match(lead, length)):
            return None
        limit, ends = text.next_turn(place, start), [text.offsets[field] for field in fields]
        if min(ends, default=start) < start or max(ends, default=start) > limit:
            return None
        quoted = sum(len(self._stops.pattern.findall(leaf)) for _, leaf in leaves(message) if isinstance(leaf, str))
        if stop := next(itertools.islice(self._stops.pattern.finditer(text.text, start, limit), quoted, None), None):
            found = _Answer(place, anchor, start, *stop.span())
        elif not (self._stops.is_in_template or is_last or "tool_calls" in message):
            found = _Answer(place, anchor, start, max(ends), max(ends))
        else:
            return None
        written = without_whitespace(text.text[max(0, start - _OPENING_CHARS) : found.stop])
        is_whole = all(without_whitespace(message.get(name, "")) in written for name in ("content", REASONING))
        return found if is_whole and found.stop >= max(ends, default=start) else None

    def _as_generated(self, text: _Text, place: int) -> _Answer | None:
        """Returns where an earlier answer is, if the text has it exactly as it would be written as the last answer."""
        if not (found := self._find(text, place, is_last=False)):
            return None
        alone = self._with_stop(self._trace_nearby(place, [self._with_sentinels[place]]), place)
        last = self._find(alone, place, is_last=True)
        return found if last and alone.text[last.anchor : last.stop] == text.text[found.anchor : found.stop] else None

    def _follows_its_prompt(self, text: _Text, place: int) -> bool:
        """Returns whether the text starts with the full prompt for an answer, up to the end of that prompt's last
        field.
        """
        prompt = self._trace(range(place), prompting=True) if place else Trace("", {})
        return text.text.startswith(prompt.text[: max(prompt.offsets.values(), default=0)])

    def _after_turn(self, text: _Text, place: int, following: _Answer) -> int:
        """Returns the offset at which a turn ends, with its stop token, in the text that has the `following` answer."""
        end = max((text.offsets.get(field, 0) for field in self._fields(place)), default=0)
        stop = self._stops.pattern.search(text.text, end, text.next_turn(place, end))
        return min(stop.end() if stop else end, following.start) if end else following.anchor

    def _fields(self, place: int) -> list[Field]:
        """Returns the fields of a turn that get a sentinel."""
        message = self._messages[place]
        texts = [
            which
            for name, which in (("content", CONTENT_FIELD), (REASONING, REASONING_FIELD))
            if message.get(name, "").strip()
        ]
        return [
            (place, which) for which in (*texts, *range(FIRST_CALL, FIRST_CALL + len(message.get("tool_calls", ()))))
        ]

    def _missing_turn(self, texts: list[_Text], last: int) -> str | None:
        """Describes the first turn before `last`, other than an answer, that the texts leave out.

        What an earlier answer loses in a later prompt does not count, since the model would not see it in use either.
        """
        rendered = {field for text in texts for field in text.offsets}
        for place, message in enumerate(self._messages[:last]):
            if message["role"] != "assistant" and not rendered.issuperset(self._fields(place)):
                return f"turn {place + 1}, whose role is {message['role']}"
        return None

    def _why_not_found(self, text: _Text, place: int) -> str:
        """Returns the message of `ContentLost` for an answer that was not found."""
        missing, other = {which for _, which in set(self._fields(place)) - text.offsets.keys()}, "data.chat_template"
        if missing - {CONTENT_FIELD, REASONING_FIELD} and FIRST_CALL not in missing:
            return (
                f"it keeps only the first tool call of turn {place + 1}. Give each call a turn of its own, followed by "
                f"its result, or name another template with {other}."
            )
        if missing - {CONTENT_FIELD, REASONING_FIELD}:
            return f"it leaves tool calls out. Name a template that keeps them, as {other}=chatml and plain do."
        if has_reasoning(self._messages[place]) and not self._adapter.reasoning_place:
            return (
                "it has no place for reasoning. Give data.reasoning=drop to train without it, write it into the answer "
                f"between <think> and </think>, or name a reasoning model's template with {other}."
            )
        if has_reasoning(self._messages[place]) and CONTENT_FIELD not in missing:
            return (
                f"it does not let the model reason in turn {place + 1}. Give data.reasoning=drop to train without the "
                "reasoning, or check the record's chat_template_kwargs and data.template_kwargs."
            )
        return f"it leaves out or rewrites a part of turn {place + 1}. Change that answer, or name another {other}."

    def _prompt(self, place: int) -> Trace:
        """Returns the end of the prompt for an answer. Rendering all of every prompt would take quadratic time."""
        if place not in self._prompts:
            if self._adapter.has_prompt and place:
                self._prompts[place] = self._trace_nearby(place, [])
            else:  # the template has no generation prompt, so the header is taken from a probe answer
                text, offsets = self._trace_nearby(place, [with_sentinels(ANSWER, place)])
                end = offsets.get((place, CONTENT_FIELD), len(ANSWER["content"])) - len(ANSWER["content"])
                offsets = {field: at for field, at in offsets.items() if field[0] < place}
                self._prompts[place] = Trace(text[: max([len(text[:end].rstrip(" ")), *offsets.values()])], offsets)
        return self._prompts[place]

    def _trace_nearby(self, place: int, answer: list[Message]) -> Trace:
        """Traces an answer, or the prompt for it, after only the system turn and the exchange before."""
        before = next((at for at in range(place - 1, -1, -1) if self._messages[at]["role"] == "assistant"), 0)
        system = [0] if self._messages[0]["role"] == "system" else []
        window = sorted({*system, self._last_question[before], *range(before, place)} - {place})
        with suppress(TemplateError):
            trace = self._trace(window, answer, prompting=not answer)
            if len(window) == place or any(before <= at < place for at, _ in trace.offsets):
                return trace
        return self._trace(range(place), answer, prompting=not answer)

    def _checked_trace(self, count: int, *, prompting: bool = False) -> Trace:
        """Returns the trace of the first `count` turns, after checking that the sentinels have changed nothing else."""
        _, _, tools, variables = self._conversation
        trace = self._trace(range(count), prompting=prompting)
        if trace.text != self._adapter.text(self._messages[:count], tools, variables, prompting=prompting):
            raise TemplateError("it rewrites the turns, so that the answers cannot be found")
        return trace

    def _trace(self, places: Sequence[int], more: Sequence[Message] = (), *, prompting: bool = False) -> Trace:
        _, _, tools, variables = self._conversation
        messages = [*(self._with_sentinels[place] for place in places), *more]
        if self._latest and self._latest[:2] == (messages, prompting):
            return self._latest[2]
        trace = trace_of(self._adapter.text(messages, tools, variables, prompting=prompting))
        self._latest = messages, prompting, trace
        return trace


def _last_shared(prompt: Trace, offsets: dict[Field, int]) -> Field | None:
    """Returns the last field of a prompt that another trace has too."""
    return max((field for field in prompt.offsets if field in offsets), key=prompt.offsets.__getitem__, default=None)
