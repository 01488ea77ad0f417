"""Renders a conversation so that every answer is there whole, and finds the answers in the text.

The conversation is rendered a second time with a mark at the end of each field. An answer begins where the prompt for
it leaves off, counted from the mark before; and it ends with its stop token.

A conversation without reasoning is rendered whole, if the template then keeps all of it. Otherwise each answer comes
after the very prompt that the model would be given for it, and answers share a text only where that is the same.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from primus.data.chat.adapter import ANSWER, Dialect, has_reasoning
from primus.data.chat.sentinels import CONTENT, FIRST_CALL, THOUGHT, Field, Trace, marked, shared_length, traced
from primus.data.chat.stops import Stops
from primus.data.conversations.rendered import Lost, Rendered, TemplateError
from primus.data.conversations.values import REASONING, Conversation, Message, leaves, squeezed

_OPENS_A_THOUGHT = re.compile(r"\s*($|<[^<>]*(think|channel))")
_CLOSES_A_THOUGHT = re.compile(r"</\w*think\w*>|<channel\|>")
_OPENING_CHARS = 20
"""Room for a `<think>` with which an answer begins, and the prompt for it already ends."""


class _Found(NamedTuple):
    """Where an answer is in a text."""

    place: int
    anchor: int
    """The end of the last field before the answer."""
    start: int
    stop: int
    """Where its stop token begins."""
    end: int


class _Text:
    def __init__(self, trace: Trace) -> None:
        self.text, self.marks = trace
        self._in_order = sorted((at, place) for (place, _), at in self.marks.items())

    def next_turn(self, place: int, start: int) -> int:
        """Returns where the first field of a later turn ends."""
        later = range(bisect.bisect(self._in_order, (start + 1,)), len(self._in_order))
        return next((self._in_order[at][0] for at in later if self._in_order[at][1] > place), len(self.text))


class Tracer:
    """Takes a conversation that has its reasoning apart from its content, and all of its variables."""

    def __init__(self, dialect: Dialect, stops: Stops, conversation: Conversation) -> None:
        self._dialect, self._stops, self._conversation = dialect, stops, conversation
        self._messages = conversation.messages
        self._marked = [marked(message, place) for place, message in enumerate(self._messages)]
        self._prompts: dict[int, Trace] = {}
        self._latest: tuple[list[Message], bool, Trace] | None = None
        asked = (place if each["role"] == "user" else 0 for place, each in enumerate(self._messages))
        self._last_question = list(itertools.accumulate(asked, max))

    def render(self, answers: list[int], *, with_context: bool = False) -> list[Rendered]:
        """`with_context`, a text's span also has all before its answers that no earlier text has."""
        reasons = any(has_reasoning(self._messages[place]) for place in answers)
        whole = None if reasons else self._whole(answers)
        texts = [whole] if whole else self._turn_by_turn(answers)
        self._require_every_turn([text for text, _ in texts], answers[-1])
        if not with_context:
            return [Rendered(own.text, [(each.start, each.end) for each in found]) for own, found in texts]
        pairs = itertools.pairwise(texts)
        starts = [0, *(self._after_turn(own, before[-1].place, found[0]) for (_, before), (own, found) in pairs)]
        return [Rendered(own.text, [(start, len(own.text))]) for (own, _), start in zip(texts, starts, strict=True)]

    def require_whole_prompt(self) -> None:
        count = len(self._messages)
        self._require_every_turn([_Text(self._trace(range(count), prompting=True))], count)

    def _require_every_turn(self, texts: list[_Text], last: int) -> None:
        if missing := self._missing_turn(texts, last):
            raise Lost(f"it leaves out {missing}. Remove that turn, or name another template with data.chat_template.")

    def _whole(self, answers: list[int]) -> tuple[_Text, list[_Found]] | None:
        text = self._with_stop(self._checked(len(self._messages)), len(self._messages) - 1)
        found = [self._find(text, place, is_last=place == len(self._messages) - 1) for place in answers]
        if self._missing_turn([text], answers[-1]) or None in found:
            return None
        return text, list(filter(None, found))

    def _turn_by_turn(self, answers: list[int]) -> list[tuple[_Text, list[_Found]]]:
        texts, answers = [], list(answers)
        while answers:
            last = answers.pop()
            text = self._with_stop(self._after_its_prompt(last), last)
            if not (own := self._find(text, last, is_last=True)):
                raise Lost(self._why_not_found(text, last))
            earlier = itertools.takewhile(bool, (self._as_generated(text, place) for place in reversed(answers)))
            found = list(filter(None, earlier))[::-1]
            # Only the outermost two are held against their whole prompts, or the time would be quadratic.
            if not all(self._follows_its_prompt(text, each.place) for each in {*found[:1], *found[-1:]}):
                found = []
            texts.append((text, [*found, own]))
            del answers[len(answers) - len(found) :]
        return texts[::-1]

    def _after_its_prompt(self, place: int) -> Trace:
        """Returns an answer behind its prompt. A template may render the same turns otherwise once it is there."""
        whole, prompt = self._checked(place + 1), self._trace(range(place), prompting=True) if place else None
        if not prompt or not (anchor := _last_shared(prompt, whole.marks)):
            return whole
        theirs, own = prompt.marks[anchor], whole.marks[anchor]
        if prompt.text[:theirs] == whole.text[:own]:
            return whole
        marks = {field: at - own + theirs for field, at in whole.marks.items() if at > own}
        marks |= {field: at for field, at in prompt.marks.items() if at <= theirs}
        return Trace(self._checked(place, prompting=True).text[:theirs] + whole.text[own:], marks)

    def _with_stop(self, trace: Trace, last: int) -> _Text:
        """Adds a stop token where the template leaves the last answer open, or it would never learn to stop."""
        message = self._messages[last]
        ends = [trace.marks[field] for field in self._fields(last) if field in trace.marks]
        if message["role"] != "assistant" or not ends or self._stops.pattern.search(trace.text, max(ends)):
            return _Text(trace)
        stop = self._stops.after_calls if "tool_calls" in message else self._stops.usual
        return _Text(trace._replace(text=trace.text + stop))

    def _find(self, text: _Text, place: int, *, is_last: bool) -> _Found | None:
        """Returns None unless the whole answer is there, after its header and before its stop."""
        fields, message = self._fields(place), self._messages[place]
        if not all(field in text.marks for field in fields):
            return None
        prompt = self._prompt(place)
        shared = _last_shared(prompt, text.marks)
        anchor, lead = (text.marks[shared], prompt.text[prompt.marks[shared] :]) if shared else (0, prompt.text)
        start = anchor + (length := shared_length(lead, text.text, anchor))
        if has_reasoning(message) and self._dialect.prompts_for_reasoning and _CLOSES_A_THOUGHT.search(lead, length):
            return None
        if not (is_last or _OPENS_A_THOUGHT.match(lead, length)):
            return None
        limit, ends = text.next_turn(place, start), [text.marks[field] for field in fields]
        if min(ends, default=start) < start or max(ends, default=start) > limit:
            return None
        quoted = sum(len(self._stops.pattern.findall(leaf)) for _, leaf in leaves(message) if isinstance(leaf, str))
        if stop := next(itertools.islice(self._stops.pattern.finditer(text.text, start, limit), quoted, None), None):
            found = _Found(place, anchor, start, *stop.span())
        elif not (self._stops.is_in_template or is_last or "tool_calls" in message):
            found = _Found(place, anchor, start, max(ends), max(ends))
        else:
            return None
        said = squeezed(text.text[max(0, start - _OPENING_CHARS) : found.stop])
        is_whole = all(squeezed(message.get(name, "")) in said for name in ("content", REASONING))
        return found if is_whole and found.stop >= max(ends, default=start) else None

    def _as_generated(self, text: _Text, place: int) -> _Found | None:
        """Finds an earlier answer, if it is written just as it would be as the last."""
        if not (found := self._find(text, place, is_last=False)):
            return None
        alone = self._with_stop(self._nearby(place, [self._marked[place]]), place)
        last = self._find(alone, place, is_last=True)
        return found if last and alone.text[last.anchor : last.stop] == text.text[found.anchor : found.stop] else None

    def _follows_its_prompt(self, text: _Text, place: int) -> bool:
        prompt = self._trace(range(place), prompting=True) if place else Trace("", {})
        return text.text.startswith(prompt.text[: max(prompt.marks.values(), default=0)])

    def _after_turn(self, text: _Text, place: int, following: _Found) -> int:
        end = max((text.marks.get(field, 0) for field in self._fields(place)), default=0)
        stop = self._stops.pattern.search(text.text, end, text.next_turn(place, end))
        return min(stop.end() if stop else end, following.start) if end else following.anchor

    def _fields(self, place: int) -> list[Field]:
        message = self._messages[place]
        texts = [which for name, which in (("content", CONTENT), (REASONING, THOUGHT)) if message.get(name, "").strip()]
        return [
            (place, which) for which in (*texts, *range(FIRST_CALL, FIRST_CALL + len(message.get("tool_calls", ()))))
        ]

    def _missing_turn(self, texts: list[_Text], last: int) -> str | None:
        """What an earlier answer loses in a later prompt is not missing: the model would not see it either."""
        shown = {field for text in texts for field in text.marks}
        for place, message in enumerate(self._messages[:last]):
            if message["role"] != "assistant" and not shown.issuperset(self._fields(place)):
                return f"turn {place + 1}, whose role is {message['role']}"
        return None

    def _why_not_found(self, text: _Text, place: int) -> str:
        missing, other = {which for _, which in set(self._fields(place)) - text.marks.keys()}, "data.chat_template"
        if missing - {CONTENT, THOUGHT} and FIRST_CALL not in missing:
            return (
                f"it keeps only the first tool call of turn {place + 1}. Give each call a turn of its own, followed by "
                f"its result, or name another template with {other}."
            )
        if missing - {CONTENT, THOUGHT}:
            return f"it leaves tool calls out. Name a template that keeps them, as {other}=chatml and plain do."
        if has_reasoning(self._messages[place]) and not self._dialect.reasoning_place:
            return (
                "it has no place for reasoning. Give data.reasoning=drop to train without it, write it into the answer "
                f"between <think> and </think>, or name a reasoning model's template with {other}."
            )
        if has_reasoning(self._messages[place]) and CONTENT not in missing:
            return (
                f"it does not let the model reason in turn {place + 1}. Give data.reasoning=drop to train without the "
                "reasoning, or check the record's chat_template_kwargs and data.template_kwargs."
            )
        return f"it leaves out or rewrites a part of turn {place + 1}. Change that answer, or name another {other}."

    def _prompt(self, place: int) -> Trace:
        """Returns the end of the prompt for an answer. Rendering the whole of each would take quadratic time."""
        if place not in self._prompts:
            if self._dialect.has_prompt and place:
                self._prompts[place] = self._nearby(place, [])
            else:  # the template has no header of its own to prompt with, so an answer shows it
                text, marks = self._nearby(place, [marked(ANSWER, place)])
                end = marks.get((place, CONTENT), len(ANSWER["content"])) - len(ANSWER["content"])
                marks = {field: at for field, at in marks.items() if field[0] < place}
                self._prompts[place] = Trace(text[: max([len(text[:end].rstrip(" ")), *marks.values()])], marks)
        return self._prompts[place]

    def _nearby(self, place: int, answer: list[Message]) -> Trace:
        """Traces an answer, or the prompt for it, after only the system turn and the exchange before."""
        before = next((at for at in range(place - 1, -1, -1) if self._messages[at]["role"] == "assistant"), 0)
        system = [0] if self._messages[0]["role"] == "system" else []
        window = sorted({*system, self._last_question[before], *range(before, place)} - {place})
        with suppress(TemplateError):
            trace = self._trace(window, answer, prompting=not answer)
            if len(window) == place or any(before <= at < place for at, _ in trace.marks):
                return trace
        return self._trace(range(place), answer, prompting=not answer)

    def _checked(self, count: int, *, prompting: bool = False) -> Trace:
        """Returns the trace of the first turns, once it is certain that the marks have changed nothing."""
        _, _, tools, variables = self._conversation
        trace = self._trace(range(count), prompting=prompting)
        if trace.text != self._dialect.text(self._messages[:count], tools, variables, prompting=prompting):
            raise TemplateError("it rewrites the turns, so that the answers cannot be found")
        return trace

    def _trace(self, places: Sequence[int], more: Sequence[Message] = (), *, prompting: bool = False) -> Trace:
        _, _, tools, variables = self._conversation
        messages = [*(self._marked[place] for place in places), *more]
        if self._latest and self._latest[:2] == (messages, prompting):
            return self._latest[2]
        trace = traced(self._dialect.text(messages, tools, variables, prompting=prompting))
        self._latest = messages, prompting, trace
        return trace


def _last_shared(prompt: Trace, marks: dict[Field, int]) -> Field | None:
    return max((field for field in prompt.marks if field in marks), key=prompt.marks.__getitem__, default=None)
