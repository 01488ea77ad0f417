"""Renders conversations through a chat template, and tokenises them with a bit on each token that is trained."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from primus.config import keys
from primus.config.schema.data import Data
from primus.data.chat.adapter import TemplateAdapter, has_reasoning
from primus.data.chat.field_checks import FieldChecker
from primus.data.chat.spans import AnswerFinder
from primus.data.chat.stops import Stops
from primus.data.chat.template import Template
from primus.data.conversations.rendered import ContentLost, Rendered
from primus.data.conversations.values import REASONING, Conversation, Message, inline_reasoning
from primus.data.readers.token_ids import Tokens
from primus.data.tokenizer import engine_and_settings

TRAINED = np.uint32(1 << 31)
"""The bit that marks a token which counts in the loss."""
ID = ~TRAINED
"""The mask that gives a token's id without that bit."""


class Estimate(NamedTuple):
    """The size of a conversation that was not rendered."""

    least_tokens: int
    trained_tokens: int


class ChatTokenizer:
    """A tokenizer with a chat template."""

    def __init__(self, data: Data, template: str) -> None:
        self.engine, settings = engine_and_settings(data)
        self.engine.post_processor = None  # it would trim white space from the tokens' offsets
        self.template, self.eos = Template(template, settings, data.template_date), str(settings["eos_token"])
        self.added_tokens = [each.content for each in self.engine.get_added_tokens_decoder().values()]
        self._variables = keys.nest(keys.flatten(data.template_kwargs))
        self._adapter = TemplateAdapter(self.template, self._variables)
        self._checker, self._stops = (
            FieldChecker(self._adapter, data),
            Stops(self._adapter, self.added_tokens, self.eos),
        )
        self.stop, self.stops = self._stops.usual, self._stops.all

    def render(self, sides: Sequence[Conversation], train_on: str) -> list[Rendered]:
        """Returns the texts of a conversation, or one text for each side of a pair.

        `train_on` is a value of `data.train_on`, or `completion` for all that follows the prompt, which is what TRL's
        DPO scores.
        """
        prepared = [self._prepared(side, side.answers[-1:] if train_on == "last" else side.answers) for side in sides]
        reasons = any(has_reasoning(side.messages[place]) for side in prepared for place in side.answers)
        rendered = []
        for given, side in zip(sides, prepared, strict=True):
            conversation = side._replace(variables={**self._adapter.switch, **side.variables}) if reasons else side
            texts = AnswerFinder(self._adapter, self._stops, conversation).render(
                conversation.answers, with_context=train_on == "all"
            )
            self._checker.check(
                conversation._replace(messages=conversation.messages[: conversation.answers[-1] + 1]), given.variables
            )
            if train_on == "completion" and len(texts) > 1:
                raise ContentLost(
                    "it rewrites an answer once another follows, and DPO scores all of them as one text. End each side "
                    "with its first answer, or give data.reasoning=drop if they have reasoning."
                )
            if train_on == "completion":
                texts = [Rendered(texts[0].text, [(texts[0].spans[0][0], len(texts[0].text))])]
            rendered += texts
        return rendered

    def prompt(self, conversation: Conversation) -> str:
        """Returns the text that the model answers.

        For a conversation with answers, that is the prompt for the first.
        """
        prepared = self._prepared(conversation, conversation.answers)
        if any(has_reasoning(prepared.messages[place]) for place in prepared.answers):
            prepared = prepared._replace(variables={**self._adapter.switch, **prepared.variables})
        prepared = prepared._replace(messages=prepared.messages[: min(prepared.answers, default=None)])
        if not prepared.answers:  # conversations from the data are checked as they are tokenised
            self._checker.check(prepared, conversation.variables)
            AnswerFinder(self._adapter, self._stops, prepared).require_whole_prompt()
        return self._adapter.text(prepared.messages, prepared.tools, prepared.variables, prompting=True)

    def encode(self, rendered: Sequence[Rendered]) -> list[Tokens]:
        """Returns the tokens of each text, up to its last trained token.

        A token is trained on if any part of it is in a span. The first token never is, since nothing predicts it.
        """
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
        """Counts a conversation's tokens without rendering it, which leaves out those that the template adds."""
        messages, answers = conversation.messages[: conversation.answers[-1] + 1], conversation.answers
        kept = [self._count(_kept_in_any_prompt(each)) for each in messages]
        trained = range(len(messages)) if train_on == "all" else answers[-1:] if train_on == "last" else answers
        texts = [(each["content"], each.get(REASONING, ""), *map(str, each.get("tool_calls", ()))) for each in messages]
        return Estimate(sum(kept), sum(1 + self._count("".join(texts[place])) for place in trained))

    def runs_of_text(self, tokens: Tokens) -> tuple[tuple[str, bool], ...]:
        """Decodes tokens into pieces of text, each with whether it is trained on."""
        runs = np.split(tokens, np.flatnonzero(np.diff(tokens >= TRAINED)) + 1)
        return tuple((self.engine.decode((run & ID).tolist(), False), bool(run[0] >= TRAINED)) for run in runs)

    def _count(self, text: str) -> int:
        return len(self.engine.encode(text, add_special_tokens=False))

    def _prepared(self, conversation: Conversation, answers: list[int]) -> Conversation:
        variables: dict[str, Any] = {**self._variables, **conversation.variables}
        messages = [self._adapter.with_reasoning_apart(self._without_stop(each)) for each in conversation.messages]
        return Conversation(self._adapter.with_results_in_order(messages), answers, conversation.tools, variables)

    def _without_stop(self, message: Message) -> Message:
        """Removes a stop token from the end of an answer, since the template adds one.

        Data that was written for training without a template may have it there.
        """
        text = message["content"].rstrip() if message["role"] == "assistant" else ""
        bare = next((text.removesuffix(stop) for stop in self.stops if text.endswith(stop)), "")
        return message | {"content": bare} if bare.strip() else message


def _kept_in_any_prompt(message: Message) -> str:
    """Returns the part of a message that no template drops from a later prompt."""
    thought = inline_reasoning(message["content"])
    return thought.answer if thought else "" if "tool_calls" in message else message["content"]
