"""Tokenises a source of conversations into its folder of the token cache.

`tokens.bin` holds the conversations end to end, with the `TRAINED` bit; then each one's length; then how many of its
tokens are trained. So its checksums cover all that decides a batch. `places.json` only serves messages.
"""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from primus.config.schema.training import Data
from primus.data.chat.template import TemplateError
from primus.data.chat.turns import ID, TRAINED, ChatTokenizer, Rendered, Untraceable
from primus.data.conversations import COLUMNS, Example, examples_of
from primus.data.decoding import document
from primus.data.documents import explaining_damage, open_reading
from primus.data.files import Source, stamp
from primus.data.hub import whole_rows
from primus.data.loaders import Tokens
from primus.data.lookups import looked_up_once
from primus.data.records import whole_records
from primus.data.token_store import FORMAT_VERSION, Blocks, Index, build_once, folder_named, map_tokens, write_tokens
from primus.data.tokenizer import tokenizer_fingerprint
from primus.errors import Refusal
from primus.runs.files import read_json

_RULES = 1
"""Raised whenever the same conversations would give other tokens."""
_PLACES = "places.json"
_AT_ONCE, _NAMED, _SCANNED_AT_ONCE = 256, 5, 2**22
_NO_ANSWER, _UNTRACEABLE = "with no answer to train on", "whose answers the chat template rewrites"


@dataclass(frozen=True)
class Chats:
    """A tokenised source. An example is one conversation, or the two of a pair."""

    source: Source
    folder: Path
    index: Index

    @cached_property
    def _tokens(self) -> Tokens:
        return map_tokens(self.folder, self.index)

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.folder, self._tokens)

    @cached_property
    def counts(self) -> Tokens:
        """`[2, conversations]`: their tokens, and their trained ones."""
        return self._blocks.checked(self._tokens[-2 * self.index.documents :]).reshape(2, -1).astype(np.int64)

    @cached_property
    def _ends(self) -> Tokens:
        return self.counts[0].cumsum()

    def conversation(self, number: int) -> Tokens:
        return self._blocks.checked(self._tokens[self._ends[number] - self.counts[0, number] : self._ends[number]])

    def token_ids(self) -> set[int]:
        """Returns every id that occurs in a conversation."""
        tokens, found = self._tokens[: self._ends[-1]], set[int]()
        for start in range(0, len(tokens), _SCANNED_AT_ONCE):
            found.update(np.flatnonzero(np.bincount(tokens[start : start + _SCANNED_AT_ONCE] & ID)).tolist())
        return found

    def places(self, which: str) -> list[str]:
        """Of the examples that were `kept`, in order, or `left_out`."""
        return (read_json(self.folder / _PLACES) or {}).get(which, [])


@dataclass
class Tally:
    bytes_read: int = 0
    kept: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    forms: Counter[str] = field(default_factory=Counter)
    dropped_turns: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)

    def notes(self, source: Source) -> list[str]:
        return [
            f"{source} is read as {' and '.join(self.forms)}.",
            *self.remarks,
            *(f"Left out {len(places):,} {why}: {named(places)}." for why, places in self.left_out.items()),
            *(f"The chat template leaves out {what} ({count:,})." for what, count in self.dropped_turns.items()),
        ]


def named(places: Sequence[str]) -> str:
    return "; ".join(places[:_NAMED]) + (f"; and {len(places) - _NAMED:,} more" if places[_NAMED:] else "")


def read_examples(data: Data, source: Source, tally: Tally, *, pairs: bool) -> Generator[Example, None, None]:
    """A source without files is a dataset on the Hub."""
    if not source.files:
        yield from examples_of(whole_rows(data, source.path), data.field, pairs=pairs)
    for path in source.files:
        start = tally.bytes_read
        with open_reading(path, data.field) as reading, explaining_damage(reading):
            records = whole_records(reading, [*filter(None, [data.field]), *COLUMNS])
            for example in examples_of(records, data.field, pairs=pairs):
                tally.bytes_read = start + reading.bytes_read()
                yield example
        tally.remarks += [f"{path}: {remark}." for remark in reading.remarks]


def render(tokenizer: ChatTokenizer, example: Example, train_on: str) -> list[Rendered] | str:
    """Or why it is left out."""
    if not all(each.answers for each in example.conversations):
        return _NO_ANSWER
    try:
        rendered = [tokenizer.render(each, train_on) for each in example.conversations]
    except Untraceable:
        return _UNTRACEABLE
    except TemplateError as error:
        raise Refusal(
            f"{example.where}: the chat template does not take this conversation ({error}). "
            "Change the conversation, or name another template with data.chat_template."
        ) from None
    return [each._replace(text=document(each.text, example.where)) for each in rendered]


@looked_up_once
def cache_folder(data: Data, source: Source, template: str, train_on: str) -> Path:
    origin = list(map(stamp, source.files)) if source.files else (source.path, data.subset, data.split)
    date = data.template_date if "strftime_now" in template else None
    rendering = [tokenizer_fingerprint(data.tokenizer), template, date, train_on]
    return folder_named(data, ["chat", FORMAT_VERSION, _RULES, *rendering, data.field, origin])


def build(data: Data, source: Source, template: str, train_on: str, on_bytes_read: Callable[[int], None]) -> Index:
    folder = cache_folder(data, source, template, train_on)

    def write(draft: Path) -> Index:
        tally, counts = Tally(), list[tuple[int, int]]()

        def stored() -> Iterator[Tokens]:
            for tokens in _encoded(data, source, ChatTokenizer(data, template), train_on, tally):
                counts.append((len(tokens), int(np.count_nonzero(tokens & TRAINED))))
                on_bytes_read(tally.bytes_read)
                yield tokens
            yield np.array(counts, np.uint32).T.flatten()

        total, sha256 = write_tokens(draft, stored(), "<u4")
        if not counts:
            raise Refusal(" ".join([f"{source} holds no conversation to train on.", *tally.notes(source)[1:]]))
        if cache_folder(data, source, template, train_on) != folder:
            raise source.changed_meanwhile()
        left_out = [f"{place} ({why})" for why, places in tally.left_out.items() for place in places]
        (draft / _PLACES).write_text(json.dumps({"kept": tally.kept, "left_out": left_out}))
        return Index(
            FORMAT_VERSION, source.path, data.tokenizer, "<u4", total, len(counts), sha256, tally.notes(source)
        )

    return build_once(folder, write)


def _encoded(data: Data, source: Source, tokenizer: ChatTokenizer, train_on: str, tally: Tally) -> Iterator[Tokens]:
    examples = read_examples(data, source, tally, pairs=train_on == "completion")
    for some in iter(partial(_take, examples), []):
        outcomes = [render(tokenizer, example, train_on) for example in some]
        encoded = iter(tokenizer.encode([each for own in outcomes if not isinstance(own, str) for each in own]))
        for example, outcome in zip(some, outcomes, strict=True):
            tally.forms[example.form] += 1
            conversations = [] if isinstance(outcome, str) else [next(encoded) for _ in outcome]
            if isinstance(outcome, str) or not all(map(len, conversations)):
                tally.left_out[outcome if isinstance(outcome, str) else _NO_ANSWER].append(example.where)
                continue
            tally.kept.append(example.where)
            tally.dropped_turns.update(outcome[0].dropped)
            yield from conversations


def _take(examples: Iterator[Example]) -> list[Example]:
    return list(itertools.islice(examples, _AT_ONCE))
