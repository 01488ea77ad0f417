"""Renders conversations through a chat template, and tokenises them with a bit on each token that is trained."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from primus.config import keys
from primus.config.schema.training import Data
from primus.data.chat.adapter import Dialect, has_reasoning
from primus.data.chat.field_checks import Checker
from primus.data.chat.spans import Tracer
from primus.data.chat.stops import Stops
from primus.data.chat.template import Template
from primus.data.conversations.rendered import Lost, Rendered
from primus.data.conversations.values import REASONING, Conversation, Message, inline_thought
from primus.data.readers.token_ids import Tokens
from primus.data.tokenizer import engine_and_settings

TRAINED = np.uint32(1 << 31)
"""The bit that marks a token which counts in the loss."""
ID = ~TRAINED


class Estimate(NamedTuple):
    least_tokens: int
    trained_tokens: int


class ChatTokenizer:
    def __init__(self, data: Data, template: str) -> None:
        self.engine, settings = engine_and_settings(data)
        self.engine.post_processor = None  # it would trim the offsets of white space
        self.template, self.eos = Template(template, settings, data.template_date), str(settings["eos_token"])
        self.added_tokens = [each.content for each in self.engine.get_added_tokens_decoder().values()]
        self._variables = keys.nest(keys.flatten(data.template_kwargs))
        self._dialect = Dialect(self.template, self._variables)
        self._checker, self._stops = Checker(self._dialect, data), Stops(self._dialect, self.added_tokens, self.eos)
        self.stop, self.stops = self._stops.usual, self._stops.all

    def render(self, sides: Sequence[Conversation], train_on: str) -> list[Rendered]:
        """Returns the texts of a conversation, or one for each side of a pair.

        `train_on` may also be `completion`: all that follows the prompt, which is what TRL's DPO scores.
        """
        prepared = [self._prepared(side, side.answers[-1:] if train_on == "last" else side.answers) for side in sides]
        reasons = any(has_reasoning(side.messages[place]) for side in prepared for place in side.answers)
        rendered = []
        for given, side in zip(sides, prepared, strict=True):
            own = side._replace(variables={**self._dialect.switch, **side.variables}) if reasons else side
            texts = Tracer(self._dialect, self._stops, own).render(own.answers, with_context=train_on == "all")
            self._checker.check(own._replace(messages=own.messages[: own.answers[-1] + 1]), given.variables)
            if train_on == "completion" and len(texts) > 1:
                raise Lost(
                    "it rewrites an answer once another follows, and DPO scores all of them as one text. End each side "
                    "with its first answer, or give data.reasoning=drop if they have reasoning."
                )
            if train_on == "completion":
                texts = [Rendered(texts[0].text, [(texts[0].spans[0][0], len(texts[0].text))])]
            rendered += texts
        return rendered

    def prompt(self, conversation: Conversation) -> str:
        """Returns the text that the model answers. Where there are answers, that is the prompt for the first."""
        own = self._prepared(conversation, conversation.answers)
        if any(has_reasoning(own.messages[place]) for place in own.answers):
            own = own._replace(variables={**self._dialect.switch, **own.variables})
        own = own._replace(messages=own.messages[: min(own.answers, default=None)])
        if not own.answers:  # those of the data are checked as they are tokenised
            self._checker.check(own, conversation.variables)
            Tracer(self._dialect, self._stops, own).require_whole_prompt()
        return self._dialect.text(own.messages, own.tools, own.variables, prompting=True)

    def encode(self, rendered: Sequence[Rendered]) -> list[Tokens]:
        """Returns each up to its last trained token. One partly in a span is trained, and the first never is."""
        encodings = self.engine.encode_batch([each.text for each in rendered], add_special_tokens=False)
        encoded: list[Tokens] = []
        for each, encoding in zip(rendered, encodings, strict=True):
            offsets = np.fromiter(itertools.chain.from_iterable(encoding.offsets), np.int64, 2 * len(encoding))
            starts, ends = offsets.reshape(-1, 2).T
            firsts, lasts = np.array(sorted(each.spans)).T
            # A token is in some span if more of them begin before its end than end by its start.
            trained = np.searchsorted(firsts, ends, "left") > np.searchsorted(np.sort(lasts), starts, "right")
            trained[:1] = False
            tokens = np.array(encoding.ids, np.uint32) | trained * TRAINED
            encoded.append(tokens[: np.flatnonzero(trained).max(initial=-1) + 1])
        return encoded

    def estimate(self, conversation: Conversation, train_on: str) -> Estimate:
        """Measures a conversation without rendering it."""
        messages, answers = conversation.messages[: conversation.answers[-1] + 1], conversation.answers
        kept = [self._count(_kept_in_any_prompt(each)) for each in messages]
        trained = range(len(messages)) if train_on == "all" else answers[-1:] if train_on == "last" else answers
        said = [(each["content"], each.get(REASONING, ""), *map(str, each.get("tool_calls", ()))) for each in messages]
        return Estimate(sum(kept), sum(1 + self._count("".join(said[place])) for place in trained))

    def runs_of_text(self, tokens: Tokens) -> tuple[tuple[str, bool], ...]:
        runs = np.split(tokens, np.flatnonzero(np.diff(tokens >= TRAINED)) + 1)
        return tuple((self.engine.decode((run & ID).tolist(), False), bool(run[0] >= TRAINED)) for run in runs)

    def _count(self, text: str) -> int:
        return len(self.engine.encode(text, add_special_tokens=False))

    def _prepared(self, conversation: Conversation, answers: list[int]) -> Conversation:
        variables: dict[str, Any] = {**self._variables, **conversation.variables}
        messages = [self._dialect.with_reasoning_apart(self._without_stop(each)) for each in conversation.messages]
        return Conversation(self._dialect.with_results_in_order(messages), answers, conversation.tools, variables)

    def _without_stop(self, message: Message) -> Message:
        """An answer that was written for training without a template may end in the token that the template adds."""
        text = message["content"].rstrip() if message["role"] == "assistant" else ""
        bare = next((text.removesuffix(stop) for stop in self.stops if text.endswith(stop)), "")
        return message | {"content": bare} if bare.strip() else message


def _kept_in_any_prompt(message: Message) -> str:
    thought = inline_thought(message["content"])
    return thought.answer if thought else "" if "tool_calls" in message else message["content"]
