"""Finds the tokens with which a chat template ends an answer."""

import itertools
import re
from collections.abc import Iterable

from primus.data.chat.adapter import ANSWER, QUESTION, RESULT, TOOLS, TemplateAdapter, tool_call_turn
from primus.data.chat.sentinels import CONTENT_FIELD, FIRST_CALL, REASONING_FIELD
from primus.data.conversations.values import REASONING

_LIKE_A_TOKEN = r"<[^\s<>]+>"
"""The pattern of a text that looks like a special token. It finds the stop where the tokenizer lacks the template's."""


class Stops:
    """A template's stop tokens, which are found by rendering probe conversations."""

    def __init__(self, adapter: TemplateAdapter, added_tokens: Iterable[str], eos: str) -> None:
        self._adapter, self._added = adapter, {eos, *filter(str.strip, added_tokens)}
        longest_first = sorted(self._added, key=len, reverse=True)
        self._token = re.compile("|".join([*map(re.escape, longest_first), _LIKE_A_TOKEN]))
        inside, tails = self._inside_an_answer(), self._after_an_answer()
        last, earlier = ([each for each in tokens if each not in inside] for tokens in tails)
        # What follows an answer wherever it stands closes it. The rest opens the next turn, or ends the text.
        alike = itertools.takewhile(lambda two: two[0] == two[1], zip(last, earlier, strict=False))
        closing = [token for token, _ in alike]
        if closing:
            last = earlier = [eos] if eos in closing else closing[-1:] if adapter.has_prompt else closing[:1]
        elif inside & set(tails[1][:1]):  # an earlier answer ends as each of its parts does, so it has no stop
            earlier = []
        self.is_in_template = bool(last or earlier)
        self.usual: str = (last or [each for each in earlier[:1] if each in self._added] or [eos])[0]
        self.after_calls: str = self._after_calls(inside) or self.usual
        self.all = tuple(
            dict.fromkeys(each for each in (self.usual, eos, self.after_calls, *earlier[:1]) if each not in inside)
        )
        """The tokens that end an answer during generation, with the usual one first."""
        self.pattern = re.compile("|".join(map(re.escape, self.all)))

    def _after_an_answer(self) -> tuple[list[str], list[str]]:
        """Returns the tokens that follow the last answer, and those between an earlier one and the next question."""
        text, offsets = self._adapter.probe([QUESTION, ANSWER])
        last = self._token.findall(text, offsets[1, CONTENT_FIELD])
        text, offsets = self._adapter.probe([QUESTION, ANSWER, QUESTION, ANSWER])
        if not {(1, CONTENT_FIELD), (2, CONTENT_FIELD)} <= offsets.keys():
            return last, []
        between = text[offsets[1, CONTENT_FIELD] : offsets[2, CONTENT_FIELD]].lstrip()
        return last, self._token.findall(between) if last or self._token.match(between) else []

    def _inside_an_answer(self) -> set[str]:
        """Returns the tokens that close only a part of an answer, where a model that stopped would lose the rest."""
        thinking = self._adapter.probe([QUESTION, ANSWER | {REASONING: "T"}], None, self._adapter.switch)
        stretches = [(thinking, (1, REASONING_FIELD), (1, CONTENT_FIELD))]
        stretches.append(
            (self._adapter.probe([QUESTION, tool_call_turn(2)], TOOLS), (1, FIRST_CALL), (1, FIRST_CALL + 1))
        )
        return {
            token
            for (text, offsets), first, second in stretches
            if {first, second} <= offsets.keys()
            for token in self._token.findall(text, offsets[first], offsets[second])
        }

    def _after_calls(self, inside: set[str]) -> str | None:
        """Returns what ends a turn of tool calls, which may be the header of their results."""
        text, offsets = self._adapter.probe([QUESTION, tool_call_turn()], TOOLS)
        if (1, FIRST_CALL) not in offsets:
            return None
        tokens = self._token.findall(text, offsets[1, FIRST_CALL])
        if self.usual in tokens:
            return self.usual
        if tokens and tokens[-1] not in inside and text.rstrip().endswith(tokens[-1]):
            return str(tokens[-1])
        following = self._adapter.probe([QUESTION, tool_call_turn(), RESULT], TOOLS).text
        header = self._token.match(following.removeprefix(text.rstrip()).lstrip())
        return header[0] if header and following.startswith(text.rstrip()) else None
