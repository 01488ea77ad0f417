"""The loader for `data=hub`.

The stream is divided into as many lanes as the run first had data-parallel ranks, and each lane fills its
own stretch of every global batch. A rank reads the lanes that its samples fall in, so a later layout
gets the same samples.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from primus.config.schema import RunConfig
from primus.data.batches import Tokens, held_out_batches, own_samples, to_batches
from primus.data.hub_dataset import open_split
from primus.data.identity import identify, require_same_data
from primus.data.lanes import Cursor, Lane
from primus.data.prepare import prepare_texts
from primus.data.protocol import Batch
from primus.data.text import Pool
from primus.data.tokenizer import tokenizer_of
from primus.errors import Refusal


class StreamedLoader:
    def __init__(self, config: RunConfig, dp_rank: int) -> None:
        self._config, self._dp_rank = config, dp_rank
        self._split = open_split(config.data, config.data.split)
        self._tokenizer = tokenizer_of(config.data)
        settings = {"data.shuffle": config.data.shuffle, "train.global_batch_size": config.global_batch_size}
        # A stream cannot be hashed whole; each lane's cursor has a checksum of the tokens it points at.
        self._identity = identify(config, f"{self._split.n_shards} shards", settings)
        self._open_lanes(config.parallelism.dp, {})

    def next_step(self) -> list[Batch]:
        own = own_samples(self._config, self._dp_rank)
        samples = []
        for lane, stream in self._streams.items():
            for place in range(lane * self._lane_width, (lane + 1) * self._lane_width):
                sample, self._cursors[lane] = next(stream)
                if place in own:
                    samples.append(sample)
        return to_batches(self._config, samples, self._config.train.grad_accum)

    def held_out(self) -> list[Batch]:
        return self._held_out

    def position(self) -> dict[str, Any]:
        cursors = {f"lane_{lane}": dataclasses.asdict(cursor) for lane, cursor in self._cursors.items()}
        return {"identity": self._identity, "lanes": self._n_lanes, **cursors}

    def seek(self, position: dict[str, Any]) -> None:
        require_same_data(position["identity"], self._identity)
        n_lanes = position["lanes"]
        self._open_lanes(n_lanes, {lane: Cursor(**position[f"lane_{lane}"]) for lane in range(n_lanes)})

    def _open_lanes(self, n_lanes: int, saved: dict[int, Cursor]) -> None:
        config = self._config
        own = own_samples(config, self._dp_rank)
        seed = config.seed if config.data.shuffle else None
        self._n_lanes, self._lane_width = n_lanes, config.global_batch_size // n_lanes
        self._cursors = {lane: saved.get(lane, Cursor()) for lane in sorted({p // self._lane_width for p in own})}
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
        if evaluation := prepare_texts(config)[1]:
            return Pool([evaluation], config.train.seq_len, held_out=True).spread(config.eval.samples)
        if not config.eval.every:
            return []  # Many datasets have no such split, and it has not been checked.
        split = open_split(config.data, config.data.eval_split)
        lane = Lane(split, self._tokenizer, number=0, n_lanes=1, seed=None)
        stream = lane.samples(config.train.seq_len, Cursor(), epochs=1)
        samples = [sample for sample, _ in itertools.islice(stream, config.eval.samples)]
        if not samples:
            raise Refusal(f"{split.label} is too short for one sample. Choose another data.eval_split.")
        return samples
