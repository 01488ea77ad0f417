"""Divides a streamed dataset into stream shards, and reads each from a cursor that can be saved exactly.

There are as many stream shards as the run had data-parallel ranks at its first start. Each has some of the dataset's
own shards, which are its files, or some of the rows of one.

The cursor is not that of `datasets`, which forgets its shuffle buffer and whose format differs between releases. It
counts documents, so a resume reads part of one file again.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from primus.data.hub.dataset import Split
from primus.data.loaders.identity import changed_data
from primus.data.order import shuffled
from primus.data.readers.documents import cut
from primus.data.readers.token_ids import Tokens
from primus.data.text.encoding import encode_documents
from primus.data.tokenizer import Tokenizer
from primus.errors import Refusal

# Saved cursors count in these units: other values would not resume existing runs.
SHUFFLE_DOCUMENTS = 1000
ENCODE_DOCUMENTS = 16


@dataclass(frozen=True)
class Cursor:
    """Where a stream shard's next sample starts. Files and documents are counted in their shuffled order."""

    epoch: int = 0
    shard: int = 0
    """The place of the present file among the stream shard's files."""
    document: int = 0
    """The first document of the present group of `ENCODE_DOCUMENTS`, which are tokenised together."""
    token: int = 0
    """The offset from the first token of that group."""
    checksum: int | None = None
    """A checksum of the group's tokens, by which a resume notices other text or another tokenizer."""


@dataclass(frozen=True)
class StreamShard:
    """One of the disjoint parts of a dataset that ranks read side by side. It has epochs of its own."""

    split: Split
    tokenizer: Tokenizer
    number: int
    n_stream_shards: int
    seed: int | None
    """The seed for shuffling, or None to keep the dataset's order."""

    def samples(self, seq_len: int, start: Cursor, epochs: int | None = None) -> Iterator[tuple[Tokens, Cursor]]:
        """Yields each sample, with the cursor after it. A sample's last token is the next one's first."""
        parts: list[Tokens] = []
        missing = seq_len + 1
        for cursor, tokens in self._groups(start, epochs):
            at = cursor.token
            while len(tokens) - at >= missing:
                sample = np.concatenate([*parts, tokens[at : at + missing]])
                at, parts, missing = at + missing - 1, [], seq_len + 1
                yield sample, replace(cursor, token=at)
            parts.append(tokens[at:])
            missing -= len(tokens) - at

    def _groups(self, start: Cursor, epochs: int | None) -> Iterator[tuple[Cursor, Tokens]]:
        """Yields the cursor and the tokens of each group of documents, up to the given number of epochs."""
        cursor = start
        while cursor.epoch != epochs:
            from_the_top, found = cursor == Cursor(cursor.epoch), False
            for place, shard in list(enumerate(self._shards(cursor.epoch)))[cursor.shard :]:
                documents = self._documents(cursor.epoch, shard, cursor.document)
                while group := list(itertools.islice(documents, ENCODE_DOCUMENTS)):
                    tokens = self._encode(group)
                    checksum = zlib.crc32(tokens.tobytes())
                    if cursor.checksum not in (None, checksum):
                        raise changed_data()
                    yield replace(cursor, checksum=checksum), tokens
                    found |= len(tokens) > 0
                    cursor = Cursor(cursor.epoch, place, cursor.document + len(group))
                if cursor.checksum is not None:
                    raise changed_data()
                cursor = Cursor(cursor.epoch, place + 1)
            if from_the_top and not found:
                raise Refusal(
                    f"{self.split.label} has too little text for {self.n_stream_shards} data-parallel ranks to "
                    "get some each. Use more text, fewer ranks, or data=text."
                )
            cursor = Cursor(cursor.epoch + 1)

    def _shards(self, epoch: int) -> list[int]:
        """Returns the dataset's shards that this stream shard reads, in an epoch's order.

        The stream shards take them in turn. If there are too few to go round, several stream shards share one.
        """
        shards = range(self.number % self.split.n_shards, self.split.n_shards, self.n_stream_shards)
        return [shards[place] for place in self._order(len(shards), epoch)]

    def _documents(self, epoch: int, shard: int, start: int) -> Iterator[str]:
        """Yields this stream shard's documents in one of the dataset's shards, from number `start` on.

        They are shuffled only within blocks, so that any document can be found again by reading its block.
        """
        sharing = range(self.number % self.split.n_shards, self.n_stream_shards, self.split.n_shards)
        first_block, skip = divmod(start, SHUFFLE_DOCUMENTS)
        first_row = sharing.index(self.number) + first_block * SHUFFLE_DOCUMENTS * len(sharing)
        texts = self.split.documents(shard, first_row, step=len(sharing))
        for number in itertools.count(first_block):
            block = list(itertools.islice(texts, SHUFFLE_DOCUMENTS))
            if not block:
                return
            yield from (block[place] for place in self._order(len(block), epoch, shard, number)[skip:])
            skip = 0

    def _order(self, count: int, *key: int) -> list[int]:
        if self.seed is None:
            return list(range(count))
        return [shuffled(place, count, (self.seed, self.number, *key)) for place in range(count)]

    def _encode(self, documents: list[str]) -> Tokens:
        pieces = (piece for text in documents for piece in cut([text]))
        return np.concatenate([np.empty(0, "<u4"), *encode_documents(self.tokenizer, pieces)])
