"""Finds the tokens with which a chat template ends an answer."""

import itertools
import re
from collections.abc import Iterable

from primus.data.chat.adapter import ANSWER, QUESTION, RESULT, TOOLS, Dialect, calling
from primus.data.chat.sentinels import CONTENT, FIRST_CALL, THOUGHT
from primus.data.conversations.values import REASONING

_LIKE_A_TOKEN = r"<[^\s<>]+>"
"""This pattern finds the stop where the tokenizer lacks the template's special tokens."""


class Stops:
    def __init__(self, dialect: Dialect, added_tokens: Iterable[str], eos: str) -> None:
        self._dialect, self._added = dialect, {eos, *filter(str.strip, added_tokens)}
        spellings = sorted(self._added, key=len, reverse=True)
        self._token = re.compile("|".join([*map(re.escape, spellings), _LIKE_A_TOKEN]))
        inside, tails = self._inside_an_answer(), self._after_an_answer()
        last, earlier = ([each for each in tokens if each not in inside] for tokens in tails)
        # What follows an answer wherever it stands closes it. The rest opens the next turn, or ends the text.
        alike = itertools.takewhile(lambda two: two[0] == two[1], zip(last, earlier, strict=False))
        closing = [token for token, _ in alike]
        if closing:
            last = earlier = [eos] if eos in closing else closing[-1:] if dialect.has_prompt else closing[:1]
        elif inside & set(tails[1][:1]):  # an earlier answer ends as its parts do, so it has no stop
            earlier = []
        self.is_in_template = bool(last or earlier)
        self.usual: str = (last or [each for each in earlier[:1] if each in self._added] or [eos])[0]
        self.after_calls: str = self._after_calls(inside) or self.usual
        self.all = tuple(
            dict.fromkeys(each for each in (self.usual, eos, self.after_calls, *earlier[:1]) if each not in inside)
        )
        """What ends an answer as it is generated. The first is the usual one."""
        self.pattern = re.compile("|".join(map(re.escape, self.all)))

    def _after_an_answer(self) -> tuple[list[str], list[str]]:
        """Returns the tokens that follow the last answer, and those between an earlier one and the next question."""
        text, marks = self._dialect.probe([QUESTION, ANSWER])
        last = self._token.findall(text, marks[1, CONTENT])
        text, marks = self._dialect.probe([QUESTION, ANSWER, QUESTION, ANSWER])
        if not {(1, CONTENT), (2, CONTENT)} <= marks.keys():
            return last, []
        between = text[marks[1, CONTENT] : marks[2, CONTENT]].lstrip()
        return last, self._token.findall(between) if last or self._token.match(between) else []

    def _inside_an_answer(self) -> set[str]:
        """Returns the tokens that close only a part of an answer, where a model that stopped would lose the rest."""
        thinking = self._dialect.probe([QUESTION, ANSWER | {REASONING: "T"}], None, self._dialect.switch)
        stretches = [(thinking, (1, THOUGHT), (1, CONTENT))]
        stretches.append((self._dialect.probe([QUESTION, calling(2)], TOOLS), (1, FIRST_CALL), (1, FIRST_CALL + 1)))
        return {
            token
            for (text, marks), first, second in stretches
            if {first, second} <= marks.keys()
            for token in self._token.findall(text, marks[first], marks[second])
        }

    def _after_calls(self, inside: set[str]) -> str | None:
        """Returns what ends a turn of tool calls, which may be the header of their results."""
        text, marks = self._dialect.probe([QUESTION, calling()], TOOLS)
        if (1, FIRST_CALL) not in marks:
            return None
        tokens = self._token.findall(text, marks[1, FIRST_CALL])
        if self.usual in tokens:
            return self.usual
        if tokens and tokens[-1] not in inside and text.rstrip().endswith(tokens[-1]):
            return str(tokens[-1])
        following = self._dialect.probe([QUESTION, calling(), RESULT], TOOLS).text
        header = self._token.match(following.removeprefix(text.rstrip()).lstrip())
        return header[0] if header and following.startswith(text.rstrip()) else None
