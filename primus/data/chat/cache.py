"""Tokenises a source of conversations into its folder of the token cache.

`tokens.bin` holds the texts end to end, with the `TRAINED` bit, and then a table with an `Entry` for each text, column
by column. So its checksums cover all that decides a batch. `places.json` has each record's file and line, which only
messages use.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from primus.config.schema.data import Data
from primus.data.cache.store import FORMAT_VERSION, Blocks, Index, build_once, folder_named, map_tokens, write_tokens
from primus.data.chat.encoding import Encoder, Entry, Tally, read_examples
from primus.data.chat.tokenizer import ID
from primus.data.hub.revision import revision_of
from primus.data.readers.discovery import Source
from primus.data.readers.files import stamp
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.token_ids import Tokens
from primus.data.tokenizer import tokenizer_fingerprint
from primus.data.versions import VERSION_2, rules_of
from primus.errors import Refusal
from primus.io.files import read_json

_PLACES, _COLUMNS = "places.json", "columns"
_SCANNED_AT_ONCE = 2**22


@dataclass(frozen=True)
class TokenisedChats:
    """A source of conversations in the token cache. An example is one text, or the two texts of a pair."""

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
        """Returns the table, with a row for each field of `Entry` and a column for each text.

        The index of an older cache does not say how many fields it has, and the fields that it lacks get their
        defaults.
        """
        columns = self.index.details.get(_COLUMNS, VERSION_2.chat_table_columns)
        table = self._blocks.checked(self._tokens[-columns * self.index.documents :]).reshape(columns, -1)
        missing = Entry(0, 0, unrendered=0, opens_record=1, key=0)[columns:]
        return np.vstack([table, *(np.full(table.shape[1], each) for each in missing)]).astype(np.int64)

    @cached_property
    def _ends(self) -> Tokens:
        return self.counts[0].cumsum()

    def conversation(self, number: int) -> Tokens:
        """Returns the tokens of one text."""
        return self._blocks.checked(self._tokens[self._ends[number] - self.counts[0, number] : self._ends[number]])

    def token_ids(self) -> set[int]:
        """Returns every id that occurs in a conversation."""
        tokens, found = self._tokens[: self._ends[-1]], set[int]()
        for start in range(0, len(tokens), _SCANNED_AT_ONCE):
            found.update(np.flatnonzero(np.bincount(tokens[start : start + _SCANNED_AT_ONCE] & ID)).tolist())
        return found

    def places(self, which: str) -> list[str]:
        """Returns the places of the records that were `kept`, in order, or of those that were `left_out`."""
        return (read_json(self.folder / _PLACES) or {}).get(which, [])


@looked_up_once
def cache_folder(data: Data, source: Source, template: str, train_on: str, render_limit: int = 0) -> Path:
    """Returns the source's folder in the token cache. Any change to what decides its tokens leads to another folder."""
    revision = None if source.files else revision_of(data, source.path)
    on_the_hub = [source.path, data.subset, data.split, *filter(None, [revision])]
    origin = list(map(stamp, source.files)) or on_the_hub
    date = data.template_date if "strftime_now" in template else None
    rendering = [tokenizer_fingerprint(data), template, date, train_on]
    rules = rules_of(data).chat_cache_key(data, render_limit)
    return folder_named(data, ["chat", FORMAT_VERSION, rules, *rendering, data.field, origin])


def build(
    data: Data, source: Source, template: str, train_on: str, render_limit: int, on_bytes_read: Callable[[int], None]
) -> Index:
    """Returns the index of a source's folder, after rendering and tokenising the source if the folder is missing or
    damaged.
    """
    folder = cache_folder(data, source, template, train_on, render_limit)
    details = {_COLUMNS: rules_of(data).chat_table_columns}

    def write(draft: Path) -> Index:
        tally, entries = Tally(), list[Entry]()

        def stored() -> Iterator[Tokens]:
            examples = read_examples(data, source, tally, pairs=train_on == "completion")
            for tokens, entry in Encoder(data, template, train_on, render_limit).encode(examples, tally):
                entries.append(entry)
                on_bytes_read(tally.bytes_read)
                yield tokens
            yield np.array(entries, np.uint32).T[: details[_COLUMNS]].flatten()

        total, sha256 = write_tokens(draft, stored(), "<u4")
        if not entries:
            raise Refusal(" ".join([f"{source} holds no conversation to train on.", *tally.notes(source)[1:]]))
        if cache_folder(data, source, template, train_on, render_limit) != folder:
            raise source.changed_meanwhile()
        left_out = [f"{place} ({why})" for why, places in tally.left_out.items() for place in places]
        (draft / _PLACES).write_text(json.dumps({"kept": tally.kept, "left_out": left_out}))
        notes = tally.notes(source)
        return Index(FORMAT_VERSION, source.path, data.tokenizer, "<u4", total, len(entries), sha256, notes, details)

    return build_once(folder, write)
