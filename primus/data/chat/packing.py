"""Packs whole examples into samples, sets some apart for evaluation, and makes batches of them."""

import bisect
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from primus.config.schema import Config
from primus.data.batches import ANSWERS, IGNORED, PAIRS, REFERENCE, Batch, StepCounts
from primus.data.cache.store import joined_hash
from primus.data.chat.cache import TokenisedChats
from primus.data.chat.encoding import named
from primus.data.chat.holdout import HashHoldout, Holdout
from primus.data.chat.lengths import GroupedEpoch, batch_lengths
from primus.data.chat.tokenizer import ID, TRAINED
from primus.data.loaders.batching import own_samples, shared_out
from primus.data.readers.token_ids import Tokens
from primus.data.versions import rules_of
from primus.errors import Refusal
from primus.plugins import task_of

Row = Sequence[int]
"""The numbers of the examples in one sample."""
Pass = tuple[Sequence[Row], int]
"""The samples of one rank's batch, and the length that they are padded to."""
_LENGTH_UNIT = 32
"""The least that the lengths of batches differ by. FP8's GEMMs need a multiple of 16 tokens on each rank."""


def pack(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Packs items into rows by best fit decreasing: from the longest down, each goes where it leaves the least room."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    with_room: dict[int, list[int]] = {}
    for number in sorted(range(len(sizes)), key=lambda each: -sizes[each]):
        if (at := bisect.bisect_left(rooms, sizes[number])) == len(rooms):
            room, row = capacity, len(rows)
            rows.append([])
        else:
            room, row = rooms[at], with_room[rooms[at]].pop()
            if not with_room[room]:
                del rooms[at], with_room[room]
        rows[row].append(number)
        if (left := room - sizes[number]) not in with_room:
            bisect.insort(rooms, left)
        with_room.setdefault(left, []).append(row)
    return rows


def pack_in_order(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Packs items into rows in their order, and starts a new row whenever the next item does not fit."""
    rows, room = list[list[int]](), 0
    for number, size in enumerate(sizes):
        if size > room:
            rows.append([])
            room = capacity
        rows[-1].append(number)
        room -= size
    return rows


class Examples:
    """The examples of `data.path` and then those of `data.eval_path`, numbered through."""

    def __init__(
        self, config: Config, training: list[TokenisedChats], evaluation: TokenisedChats | None, n_sides: int
    ) -> None:
        """Takes the tokenised sources. `n_sides` is the number of conversations in an example, which is 2 for pairs."""
        self.config, self.n_sides, self.training_sources = config, n_sides, training
        self.sources = [*training, evaluation] if evaluation else training
        self._starts = [0, *itertools.accumulate(each.index.documents // n_sides for each in self.sources)]
        table = np.concatenate([each.counts for each in self.sources], 1)
        lengths, trained, unrendered, opens, keys = table.reshape(len(table), -1, n_sides)
        inputs = np.maximum(lengths - 1, unrendered)  # a text's last token is only a label, and takes no place
        self.sizes, self.trained, self.squared_sizes = inputs.sum(1), trained.sum(1), (inputs**2).sum(1)
        self._longer_sides, self._rows_per_sample = inputs.max(1), 1 if config.data.pack is not False else n_sides
        """Unpacked, a sample of a pair is two rows of a batch, each of half the length."""
        places = self.sizes if self._rows_per_sample == 1 else self._rows_per_sample * self._longer_sides
        self.n_training = self._starts[len(training)]
        self.records = opens[:, 0].cumsum() - 1
        """The number of each example's record. A record that cannot be rendered as one text has several examples."""
        self.record_sizes = np.maximum.reduceat(places, np.flatnonzero(opens[:, 0]))
        """The `train.seq_len` that each record's longest example needs."""
        self._fits = self.record_sizes[self.records] <= config.train.seq_len
        holdout = rules_of(config.data).chat_holdout
        self.holdout: Holdout = holdout(self) if holdout else HashHoldout(config, keys[:, 0], self._fits)

    def conversations(self, number: int) -> list[Tokens]:
        source = bisect.bisect_right(self._starts, number) - 1
        first = (number - self._starts[source]) * self.n_sides
        return [self.sources[source].conversation(first + side) for side in range(self.n_sides)]

    def numbers_of(self, source: int) -> range:
        """Returns the numbers of one source's examples."""
        return range(self._starts[source], self._starts[source + 1])

    def longest_conversation(self) -> int:
        """Returns the most tokens of any conversation that fits in a sample."""
        return int(self._longer_sides[self._fits].max(initial=0))

    def too_long(self) -> list[str]:
        """Returns the place and the size of each record that is left out because it does not fit in a sample."""
        records = np.flatnonzero(self.record_sizes > self.config.train.seq_len).tolist()
        places = [place for each in self.sources for place in each.places("kept")] if records else []
        known = len(places) == len(self.record_sizes)
        return [f"{places[at] if known else f'number {at + 1}'} ({self.record_sizes[at]:,} tokens)" for at in records]

    @cached_property
    def split(self) -> tuple[list[int], list[int]]:
        """Returns the numbers of the examples that fit in a sample: those to train on, and those to evaluate on."""
        self.require_few_left_out(
            f"Raise train.seq_len to {self.record_sizes.max():,}, if the model's context and the memory allow it; "
            "shorten them"
        )
        fitting, data = np.flatnonzero(self._fits), self.config.data
        training, others = fitting[fitting < self.n_training], fitting[fitting >= self.n_training]
        if not len(others) and data.holdout:
            others = self.holdout.choose(training)
            training = np.setdiff1d(training, others)
        return training.tolist(), others.tolist()

    def require_few_left_out(self, advice: str) -> None:
        """Refuses data of which nothing fits in a sample, or of which more than `data.max_left_out` does not."""
        config, seq_len, data = self.config, self.config.train.seq_len, self.config.data
        # These jobs only try the data out, with samples that may be shorter than the run's will be.
        only_tries_data = (
            config.rehearse
            or task_of(config).mirrors
            or (task_of(config).only_prepares and not config.uses_this_python)
        )
        for key, numbers in {
            "data.path": slice(self.n_training),
            "data.eval_path": slice(self.n_training, None),
        }.items():
            fits, trained, record_sizes = (
                self._fits[numbers],
                self.trained[numbers],
                self.record_sizes[self.records[numbers]],
            )
            if len(fits) and not fits.any():
                raise Refusal(
                    f"No conversation of {key} fits in train.seq_len={seq_len}: they take {record_sizes.min():,} to "
                    f"{record_sizes.max():,} tokens. {advice}; or add others."
                )
            lost = trained[~fits].sum() / max(trained.sum(), 1)
            if lost > data.max_left_out and rules_of(data).enforces_max_left_out and not only_tries_data:
                raise Refusal(
                    f"{lost:.1%} of the trained tokens of {key} are in conversations that are too long for "
                    f"train.seq_len={seq_len}: {named(self.too_long())}. {advice}; or give "
                    f"data.max_left_out={math.ceil(lost * 100) / 100} to go on without them."
                )

    def rows(self, numbers: list[int], *, in_order: bool = False) -> list[Row]:
        """Groups examples into samples. Without `data.pack`, each example is a sample."""
        if self.config.data.pack is False:
            return [[each] for each in numbers]
        rows = (pack_in_order if in_order else pack)(self.sizes[numbers].tolist(), self.config.train.seq_len)
        return [[numbers[place] for place in row] for row in rows]

    @cached_property
    def training_rows(self) -> list[Row]:
        return self.rows(self.split[0], in_order=not self.config.data.shuffle)

    def fingerprint(self, *, with_evaluation: bool = False) -> str:
        sources = self.sources if with_evaluation else self.training_sources
        return joined_hash(each.index.sha256 for each in sources)

    def grouped_epoch(self, rows: Sequence[Row], epoch: int, start: int) -> GroupedEpoch:
        """Returns an order of unpacked samples by length, for the epoch that begins at the run's sample `start`."""
        batch, key = self.config.global_batch_size, (self.config.seed, epoch)
        return GroupedEpoch(lambda at: self._length_of(rows[at]), len(rows), batch, start, key)

    def own_passes(self, dp_rank: int, rows: Sequence[Row]) -> list[Pass]:
        """Returns a rank's part of a step's samples."""
        if self.config.data.group_by_length:
            return self.shared_out(dp_rank, rows)
        size, length = self.config.train.local_batch_size, self._lengths[-1]
        return [(rows[start : start + size], length) for start in own_samples(self.config, dp_rank)[::size]]

    def shared_out(self, dp_rank: int, rows: Sequence[Row]) -> list[Pass]:
        """Returns a rank's part of any number of samples. The batches that ranks take together have one length."""
        config = self.config
        if not config.data.group_by_length:
            return [(own, self._lengths[-1]) for own in shared_out(config, dp_rank, rows)]
        rows = sorted(rows, key=self._length_of, reverse=True)
        longest = map(self._length_of, rows[:: config.parallelism.dp * config.train.local_batch_size])
        lengths = (self._lengths[bisect.bisect_left(self._lengths, each)] for each in longest)
        return list(zip(shared_out(config, dp_rank, rows), lengths, strict=True))

    def padding(self) -> float:
        """Returns the fraction of the batches that is padding. Batched by length, it is that of the first steps."""
        config, rows, batch = self.config, self.training_rows, self.config.global_batch_size
        places = len(rows) * config.train.seq_len
        if config.data.group_by_length:
            order = self.grouped_epoch(rows, 0, 0)
            first = range(min(order.window_size, len(rows)))
            rows = [rows[order[at] if config.data.shuffle else at] for at in first]
            steps = (rows[start : start + batch] for start in first[::batch])
            passes = (
                each for step in steps for at in range(config.parallelism.dp) for each in self.shared_out(at, step)
            )
            places = sum(len(own) * self._rows_per_sample * length for own, length in passes)
        return 1 - int(self.sizes[list(itertools.chain(*rows))].sum()) / places

    def _length_of(self, unpacked: Row) -> int:
        return int(self._longer_sides[unpacked[0]])

    @cached_property
    def _lengths(self) -> list[int]:
        """Returns the lengths that a batch may have, in rising order."""
        longest, unit = self.config.train.seq_len // self._rows_per_sample, _LENGTH_UNIT * self.config.parallelism.cp
        if not self.config.data.group_by_length:
            return [longest]
        return batch_lengths(self._longer_sides[self._fits], longest, unit)

    def batch(self, rows: Sequence[Row], length: int, step: StepCounts | None = None, reference: Any = None) -> Batch:
        """Returns a batch of these samples, padded to `length`. A sample's padding counts as a separate document."""
        shape = (self.config.train.local_batch_size * self._rows_per_sample, length)
        numbers = np.array([number for row in rows for number in row], np.int64)
        inputs, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        positions, answers = np.tile(np.arange(shape[1]), (shape[0], 1)), np.full(shape, len(numbers) * self.n_sides)
        samples = [[tokens for number in row for tokens in self.conversations(number)] for row in rows]
        if self._rows_per_sample > 1:
            samples = [[tokens] for pair in samples for tokens in pair]
        document = 0
        for at, conversations in enumerate(samples):
            end = 0
            for tokens in conversations:
                columns = slice(end, end := end + len(tokens) - 1)
                ids = (tokens & ID).astype(np.int64)
                inputs[at, columns], labels[at, columns] = ids[:-1], np.where(tokens[1:] >= TRAINED, ids[1:], IGNORED)
                positions[at, columns], answers[at, columns] = np.arange(len(tokens) - 1), document
                document += 1
            positions[at, end:] -= end
        shared: dict[str, Any] = {"positions": positions if self.config.isolates_documents else None, "step": step}
        if self.n_sides == 1:
            return Batch(inputs, labels, **shared)
        extras = {ANSWERS: answers, PAIRS: numbers} | ({} if reference is None else {REFERENCE: reference[numbers]})
        return Batch(inputs, labels, extras=extras, **shared)

    def reference_file(self) -> Path:
        """Returns the file in which a run keeps the starting weights' scores of exactly these pairs."""
        return self.config.folder / "reference" / f"{self.fingerprint(with_evaluation=True)[:32]}.npz"
