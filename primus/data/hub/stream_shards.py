"""Streams a dataset's shards to the ranks, from a position that can be saved exactly.

The stream is divided into as many lanes as the run first had data-parallel ranks, and each lane fills its own slice of
every global batch. A rank reads the lanes that its samples fall in, so a later layout gets the same samples.

The position is not that of `datasets`, which forgets its shuffle buffer and whose format differs between releases.
It counts documents, so a resume re-reads part of one shard.
"""

import itertools
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.data.cache.prepare import prepare_texts
from primus.data.hub import Split, local_contents, open_split
from primus.data.loaders import (
    GOES_ON,
    Tokens,
    changed_data,
    held_out_batches,
    identify,
    own_samples,
    require_same_data,
    to_batches,
    with_starts_after,
)
from primus.data.order import shuffled
from primus.data.readers.documents import cut
from primus.data.text.encoding import encode_documents
from primus.data.text.pools import Pool
from primus.data.tokenizer import Tokenizer, tokenizer_of
from primus.errors import Refusal
from primus.plugins import task_of

# Saved cursors count in these units: other values would not resume existing runs.
SHUFFLE_DOCUMENTS = 1000
ENCODE_DOCUMENTS = 16


@dataclass(frozen=True)
class Cursor:
    """Where the next sample starts. Shards and documents are counted in the lane's shuffled order."""

    epoch: int = 0
    shard: int = 0
    document: int = 0
    """The first of a group of `ENCODE_DOCUMENTS`, which are tokenised together."""
    token: int = 0
    """Counted from the start of that group."""
    checksum: int | None = None
    """Of the group's tokens, so that a resume notices other text or another tokenizer."""


@dataclass(frozen=True)
class Lane:
    split: Split
    tokenizer: Tokenizer
    number: int
    n_lanes: int
    seed: int | None
    """None keeps the dataset's own order."""

    def samples(self, seq_len: int, start: Cursor, epochs: int | None = None) -> Iterator[tuple[Tokens, Cursor]]:
        """Each sample, with the cursor after it. A sample's last token is the next one's first."""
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
                    f"{self.split.label} has too little text for {self.n_lanes} data-parallel ranks to "
                    "get some each. Use more text, fewer ranks, or data=text."
                )
            cursor = Cursor(cursor.epoch + 1)

    def _shards(self, epoch: int) -> list[int]:
        """Lanes take the shards in turn; with too few to go round, several share one."""
        own = range(self.number % self.split.n_shards, self.split.n_shards, self.n_lanes)
        return [own[place] for place in self._order(len(own), epoch)]

    def _documents(self, epoch: int, shard: int, start: int) -> Iterator[str]:
        """Shuffled within blocks, so that any one can be found again by reading its block."""
        sharing = range(self.number % self.split.n_shards, self.n_lanes, self.split.n_shards)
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


class StreamedLoader:
    def __init__(self, config: RunConfig, dp_rank: int) -> None:
        self._config, self._dp_rank = config, dp_rank
        self._split = open_split(config.data, config.data.split)
        self._tokenizer = tokenizer_of(config.data)
        settings = {"data.shuffle": config.data.shuffle, "train.global_batch_size": config.global_batch_size}
        contents = local_contents(config.data) if task_of(config).trains else ""
        self._identity = identify(config, f"{self._split.n_shards} shards{contents}", settings)
        self._eos_id = self._tokenizer.eos_id if config.isolates_documents else None
        self._open_lanes(config.parallelism.dp, {})

    def next_step(self) -> list[Batch]:
        own = own_samples(self._config, self._dp_rank)
        samples = []
        for lane, stream in self._streams.items():
            for place in self._places(lane):
                sample, self._cursors[lane] = next(stream)
                if place in own:
                    samples.append(self._marked(sample))
        return to_batches(self._config, samples, self._config.train.grad_accum)

    def held_out(self) -> list[Batch]:
        return self._held_out

    def position(self) -> dict[str, Any]:
        cursors = {f"lane_{lane}": asdict(cursor) for lane, cursor in (self._cursors | self._waiting).items()}
        return {"identity": self._identity, "lanes": self._n_lanes, **cursors}

    def seek(self, position: dict[str, Any]) -> None:
        require_same_data(position["identity"], self._identity)
        self._open_at(position)

    def carry_over(self, position: dict[str, Any], parent: RunConfig) -> list[str]:
        """A cursor counts tokens, so it suits samples of any length and number."""
        require_same_data(position["identity"], self._identity, but=["train.seq_len", "train.global_batch_size"])
        self._open_at(position)
        if not self._waiting:
            return [GOES_ON]
        return [GOES_ON, f"The batch has no place for {len(self._waiting)} of the stream's lanes, which are not read."]

    def _open_at(self, position: dict[str, Any]) -> None:
        saved = {lane: position.get(f"lane_{lane}") for lane in range(position["lanes"])}
        self._open_lanes(position["lanes"], {lane: Cursor(**cursor) for lane, cursor in saved.items() if cursor})

    def _places(self, lane: int) -> range:
        """Its slice of a global batch."""
        return range(*(-(-each * self._config.global_batch_size // self._n_lanes) for each in (lane, lane + 1)))

    def _marked(self, sample: Tokens) -> Tokens:
        return sample if self._eos_id is None else with_starts_after(self._eos_id, sample)

    def _open_lanes(self, n_lanes: int, saved: dict[int, Cursor]) -> None:
        config = self._config
        own = own_samples(config, self._dp_rank)
        seed = config.seed if config.data.shuffle else None
        self._n_lanes, lanes = n_lanes, sorted({place * n_lanes // config.global_batch_size for place in own})
        self._cursors = {lane: saved.get(lane, Cursor()) for lane in lanes}
        self._waiting = {lane: cursor for lane, cursor in saved.items() if not self._places(lane)}
        self._streams: dict[int, Iterator[tuple[Tokens, Cursor]]] = {}
        for lane, cursor in self._cursors.items():
            stream = Lane(self._split, self._tokenizer, lane, n_lanes, seed).samples(config.train.seq_len, cursor)
            # Reading a sample ahead makes `seek`, and not the next step, refuse data that has changed.
            self._streams[lane] = itertools.chain([next(stream)], stream) if saved else stream

    @cached_property
    def _held_out(self) -> list[Batch]:
        samples = self._held_out_samples()
        return held_out_batches(self._config, self._dp_rank, samples.__getitem__, len(samples))

    def _held_out_samples(self) -> list[Tokens]:
        config = self._config
        if evaluation := prepare_texts(config, [])[1]:
            return Pool(config, [evaluation], self._eos_id, held_out=True).spread(config.eval.samples)
        if not config.eval.every:
            return []  # Many datasets have no such split, and it has not been checked.
        split = open_split(config.data, config.data.eval_split)
        lane = Lane(split, self._tokenizer, number=0, n_lanes=1, seed=None)
        stream = lane.samples(config.train.seq_len, Cursor(), epochs=1)
        samples = [self._marked(sample) for sample, _ in itertools.islice(stream, config.eval.samples)]
        if not samples:
            raise Refusal(f"{split.label} is too short for one sample. Choose another data.eval_split.")
        return samples
