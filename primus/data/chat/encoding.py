"""Reads a source's conversations and tokenises them, and keeps count of what is left out."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from primus.config.schema.data import Data
from primus.data.chat.sandbox import RunawayTemplate
from primus.data.chat.tokenizer import TRAINED, ChatTokenizer, Estimate
from primus.data.conversations.forms import COLUMNS
from primus.data.conversations.rendered import ContentLost, Rendered, TemplateError
from primus.data.conversations.values import Conversation, Example
from primus.data.hub.dataset import all_rows
from primus.data.readers.columns import document
from primus.data.readers.discovery import Source
from primus.data.readers.documents import explaining_damage, open_reading
from primus.data.readers.records import read_records
from primus.data.readers.token_ids import Tokens
from primus.data.versions import rules_of
from primus.errors import Refusal

MANY_TURNS = 128
"""The most turns with which a conversation is always rendered.

Rendering can take quadratic time, so a longer one is rendered only if it may fit in a sample.
"""
_CHARS_AT_ONCE, _NAMED = 2**19, 5
_NO_ANSWER, _MARKED_BAD = "with no answer to train on", "whose label says not to train on them"

Renderer = Callable[[Sequence[Conversation]], list[Rendered] | list[Estimate] | str]
"""A function from an example's conversations to their texts, their estimates, or the reason for leaving them out."""


class Entry(NamedTuple):
    """What the cache's table says about one text. A record has an entry for each of its texts."""

    length: int
    trained: int
    """The number of tokens that count in the loss."""
    unrendered: int
    """The fewest tokens that a conversation takes which was not rendered, and whose length is 0.

    It is 0 for any other.
    """
    opens_record: int
    """1 for a record's first text, and 0 for its others."""
    key: int
    """A hash of the record's content, which does not depend on the template. It decides what is held out."""


@dataclass
class Tally:
    """What was noticed while a source was read, for the notes and for `places.json`."""

    bytes_read: int = 0
    kept: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    forms: Counter[str] = field(default_factory=Counter)
    split: int = 0
    remarks: list[str] = field(default_factory=list)

    def notes(self, source: Source) -> list[str]:
        split = (
            f"The chat template rewrites earlier answers in {self.split:,} of its conversations, so each such answer "
            "is trained on after a copy of the turns before it."
        )
        return [
            f"{source} is read as {' and '.join(self.forms)}.",
            *self.remarks,
            *(f"Left out {len(places):,} {why}: {named(places)}." for why, places in self.left_out.items()),
            *([split] if self.split else []),
        ]


def named(places: Sequence[str]) -> str:
    """Formats places for a message, and cuts a long list short."""
    return "; ".join(places[:_NAMED]) + (f"; and {len(places) - _NAMED:,} more" if places[_NAMED:] else "")


def read_examples(data: Data, source: Source, tally: Tally, *, pairs: bool) -> Generator[Example, None, None]:
    """Yields the examples of a source. A source without files is a dataset on the Hub."""
    rules, columns = rules_of(data), [*filter(None, [data.field]), *COLUMNS]
    if not source.files:
        yield from rules.examples_of(all_rows(data, source.path), data, pairs=pairs)
    for path in source.files:
        start = tally.bytes_read
        with open_reading(path, data.field) as reading, explaining_damage(reading):
            records = read_records(reading, columns, parses_json=rules.parses_arrow_json)
            for example in rules.examples_of(records, data, pairs=pairs):
                tally.bytes_read = start + reading.bytes_read()
                yield example
        tally.remarks += [f"{path}: {remark}." for remark in reading.remarks]


class Encoder:
    """A renderer and tokeniser of examples, which turns a template's errors into refusals that name the record."""

    def __init__(self, data: Data, template: str, train_on: str, render_limit: int = 0) -> None:
        """Takes the template's text.

        A conversation of many turns is rendered only if it may fit in `render_limit` tokens.
        """
        self._tokenizer, self._train_on, self._render_limit = ChatTokenizer(data, template), train_on, render_limit
        renderer = rules_of(data).chat_renderer
        self._renderer: Renderer = renderer(self._tokenizer, train_on) if renderer else self._render_or_estimate

    def render(self, example: Example) -> list[Rendered] | list[Estimate] | str:
        """Returns an example's texts, or estimates of their sizes, or the reason that it is left out."""
        sides = example.conversations
        if not all(each.answers for each in sides):
            return _MARKED_BAD if example.is_marked_bad else _NO_ANSWER
        try:
            outcome = self._renderer(sides)
        except RunawayTemplate as error:
            raise Refusal(f"{example.where}: {error}") from None
        except ContentLost as error:
            raise Refusal(
                f"{example.where}: the chat template would lose a part of this conversation: {error}"
            ) from None
        except TemplateError as error:
            raise Refusal(
                f"{example.where}: the chat template does not take this conversation ({error}). "
                "Change the conversation, or name another template with data.chat_template."
            ) from None
        texts = [each for each in outcome if isinstance(each, Rendered)]
        return [each._replace(text=document(each.text, example.where)) for each in texts] or outcome

    def encode(self, examples: Iterable[Example], tally: Tally) -> Iterator[tuple[Tokens, Entry]]:
        """Yields the tokens and the entry of each text, in order, and counts in `tally` what is kept and what is left
        out.
        """
        waiting, chars = list[tuple[Example, list[Rendered]]](), 0
        for example in examples:
            tally.forms[example.form] += 1
            if isinstance(outcome := self.render(example), str):
                tally.left_out[outcome].append(example.where)
                continue
            if texts := [each for each in outcome if isinstance(each, Rendered)]:
                waiting.append((example, texts))
                chars += sum(len(each.text) for each in texts)
            if chars >= _CHARS_AT_ONCE or not texts:
                yield from self._tokenised(waiting, tally)
                waiting, chars = [], 0
            if not texts:
                tally.kept.append(example.where)
                for at, (least, trained) in enumerate(each for each in outcome if isinstance(each, Estimate)):
                    yield np.zeros(0, np.uint32), Entry(0, trained, max(least, 1), at == 0, _content_hash(example))
        yield from self._tokenised(waiting, tally)

    def _render_or_estimate(self, sides: Sequence[Conversation]) -> list[Rendered] | list[Estimate]:
        if any(len(each.messages) > MANY_TURNS for each in sides):
            estimates = [self._tokenizer.estimate(each, self._train_on) for each in sides]
            if sum(each.least_tokens for each in estimates) > self._render_limit:
                return estimates
        return self._tokenizer.render(sides, self._train_on)

    def _tokenised(
        self, rendered: list[tuple[Example, list[Rendered]]], tally: Tally
    ) -> Iterator[tuple[Tokens, Entry]]:
        encoded = (
            tokens
            for texts in _batches(each for _, of_example in rendered for each in of_example)
            for tokens in self._tokenizer.encode(texts)
        )
        for example, texts in rendered:
            if not all(map(len, of_example := [next(encoded) for _ in texts])):
                tally.left_out[_NO_ANSWER].append(example.where)
                continue
            tally.kept.append(example.where)
            tally.split += len(texts) > len(example.conversations)
            key = _content_hash(example)
            for at, tokens in enumerate(of_example):
                yield tokens, Entry(len(tokens), int(np.count_nonzero(tokens & TRAINED)), 0, at == 0, key)


def _batches(texts: Iterable[Rendered]) -> Iterator[list[Rendered]]:
    """Groups texts into batches of a limited size, since a tokenizer's offsets take a hundred times the memory of the
    text.
    """
    batch, chars = list[Rendered](), 0
    for each in texts:
        batch.append(each)
        if (chars := chars + len(each.text)) >= _CHARS_AT_ONCE:
            yield batch
            batch, chars = [], 0
    yield batch


def _content_hash(example: Example) -> int:
    """Returns a 32-bit hash of an example. It leaves out the reasoning, so that `data.reasoning` does not change it."""
    turns = [
        (turn["role"], turn["content"].rpartition("</think>")[2].strip(), turn.get("tool_calls"))
        for side in example.conversations
        for turn in side.messages
    ]
    return int.from_bytes(hashlib.sha256(json.dumps(turns, default=str).encode()).digest()[:4], "little")
