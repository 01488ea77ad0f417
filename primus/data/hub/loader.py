"""Loads a streamed dataset. A rank reads the stream shards that its samples fall in, so every layout gets the same."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.data.hub.dataset import local_contents, open_split
from primus.data.hub.stream_shards import Cursor, StreamShard
from primus.data.loaders.base import GOES_ON, Loader
from primus.data.loaders.batching import held_out_batches, own_samples, to_batches
from primus.data.loaders.identity import Position, identify, require_same_data
from primus.data.readers.token_ids import Tokens, with_starts_after
from primus.data.text.dataset import TextDataset
from primus.data.text.prepare import prepare_texts
from primus.data.tokenizer import tokenizer_of
from primus.errors import Refusal
from primus.plugins import task_of


class StreamedPosition(Position):
    """The position of a `StreamedLoader`.

    It also has a key `stream_shard_N` for each stream shard that the rank reads, with the fields of its `Cursor`. These
    are keys of their own because a checkpoint merges the ranks' positions at the top level.
    """

    stream_shards: int
    """How many stream shards the dataset is divided into."""


class StreamedLoader(Loader[StreamedPosition]):
    """The loader of `data=hub`. Each stream shard fills its own slice of every global batch."""

    def __init__(self, config: RunConfig, dp_rank: int) -> None:
        self._config, self._dp_rank = config, dp_rank
        self._split = open_split(config.data, config.data.split)
        self._tokenizer = tokenizer_of(config.data)
        settings = {"data.shuffle": config.data.shuffle, "train.global_batch_size": config.global_batch_size}
        contents = local_contents(config.data) if task_of(config).trains else ""
        self._identity = identify(config, f"{self._split.n_shards} shards{contents}", settings)
        self._eos_id = self._tokenizer.eos_id if config.isolates_documents else None
        self._open(config.parallelism.dp, {})

    def next_step(self) -> list[Batch]:
        places = own_samples(self._config, self._dp_rank)
        samples = []
        for number, stream in self._streams.items():
            for place in self._places(number):
                sample, self._cursors[number] = next(stream)
                if place in places:
                    samples.append(self._with_document_starts(sample))
        return to_batches(self._config, samples, self._config.train.grad_accum)

    def held_out(self) -> list[Batch]:
        return self._held_out

    def position(self) -> StreamedPosition:
        cursors = {_cursor_key(number): asdict(cursor) for number, cursor in (self._cursors | self._idle).items()}
        return cast(StreamedPosition, {"identity": self._identity, "stream_shards": self._n_stream_shards, **cursors})

    def seek(self, position: StreamedPosition) -> None:
        require_same_data(position["identity"], self._identity)
        self._open_at(position)

    def carry_over(self, position: StreamedPosition, parent: RunConfig) -> list[str]:
        """Goes on from the parent's cursors. They count tokens, so the branch may have any sample and batch size."""
        require_same_data(position["identity"], self._identity, but=["train.seq_len", "train.global_batch_size"])
        self._open_at(position)
        if not self._idle:
            return [GOES_ON]
        return [GOES_ON, f"The batch has no place for {len(self._idle)} of the stream shards, which are not read."]

    def _open_at(self, position: StreamedPosition) -> None:
        count = position["stream_shards"]
        saved: dict[int, Any] = {number: position.get(_cursor_key(number)) for number in range(count)}
        self._open(count, {number: Cursor(**fields) for number, fields in saved.items() if fields})

    def _places(self, number: int) -> range:
        """Returns the places in a global batch that a stream shard fills."""
        size, count = self._config.global_batch_size, self._n_stream_shards
        return range(*(-(-each * size // count) for each in (number, number + 1)))

    def _with_document_starts(self, sample: Tokens) -> Tokens:
        return sample if self._eos_id is None else with_starts_after(self._eos_id, sample)

    def _open(self, count: int, saved: dict[int, Cursor]) -> None:
        """Divides the dataset into `count` stream shards, and opens those that this rank reads at their cursors."""
        config, self._n_stream_shards = self._config, count
        seed = config.seed if config.data.shuffle else None
        numbers = sorted({place * count // config.global_batch_size for place in own_samples(config, self._dp_rank)})
        self._cursors = {number: saved.get(number, Cursor()) for number in numbers}
        # A branch's batch may have fewer samples than there are stream shards. A later branch may read these again.
        self._idle = {number: cursor for number, cursor in saved.items() if not self._places(number)}
        self._streams: dict[int, Iterator[tuple[Tokens, Cursor]]] = {}
        for number, cursor in self._cursors.items():
            stream_shard = StreamShard(self._split, self._tokenizer, number, count, seed)
            stream = stream_shard.samples(config.train.seq_len, cursor)
            # Reading a sample ahead makes `seek`, and not the next step, refuse data that has changed.
            self._streams[number] = itertools.chain([next(stream)], stream) if saved else stream

    @cached_property
    def _held_out(self) -> list[Batch]:
        samples = self._held_out_samples()
        return held_out_batches(self._config, self._dp_rank, samples.__getitem__, len(samples))

    def _held_out_samples(self) -> list[Tokens]:
        config = self._config
        if evaluation := prepare_texts(config, [])[1]:
            return TextDataset(config, [evaluation], self._eos_id, held_out=True).spread(config.eval.samples)
        if not config.eval.every:
            return []  # Many datasets have no evaluation split, and the launch has not looked for one.
        split = open_split(config.data, config.data.eval_split)
        whole = StreamShard(split, self._tokenizer, number=0, n_stream_shards=1, seed=None)
        stream = whole.samples(config.train.seq_len, Cursor(), epochs=1)
        samples = [self._with_document_starts(sample) for sample, _ in itertools.islice(stream, config.eval.samples)]
        if not samples:
            raise Refusal(f"{split.label} is too short for one sample. Choose another data.eval_split.")
        return samples


def _cursor_key(number: int) -> str:
    return f"stream_shard_{number}"
