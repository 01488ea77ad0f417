"""Loads packed conversations, and remembers which of them the runs before a branch have seen."""

import base64
import itertools
from typing import Any, NotRequired, cast

import numpy as np
from numpy.typing import NDArray

from primus.config.schema import RunConfig
from primus.data.batches import Batch, StepCounts
from primus.data.chat.lengths import GroupedEpoch
from primus.data.chat.packing import Examples, Row
from primus.data.loaders.base import GOES_ON, Loader
from primus.data.loaders.consumption import Consumption, ConsumptionPosition
from primus.data.loaders.identity import Identity, Position, changed_data, identify, require_same_data
from primus.data.order import shuffled
from primus.plugins import source_of

Seen = dict[str, str]
"""For the hash of each source, a bit for each of its examples that says whether it was seen, in Base64."""


class PackedPosition(Position, ConsumptionPosition):
    """The position of a `PackedLoader`."""

    next_sample: int
    tokens: int
    """The tokens trained on so far, by this run and its ancestors, without padding."""
    seen: Seen
    """The examples that the run's ancestors had seen, which its first epoch leaves out."""
    holdout_below: NotRequired[float]
    """The fraction of all hashes below which no conversation was ever trained on. Older checkpoints lack it."""


class PackedLoader(Loader[PackedPosition]):
    """The loader of conversations and pairs. The samples are packed once, and shuffled anew for each epoch.

    A branch's first epoch is packed separately if it leaves out examples that were seen.
    """

    def __init__(self, config: RunConfig, dp_rank: int, examples: Examples, reference: Any = None) -> None:
        self._config, self._dp_rank, self._examples, self._reference = config, dp_rank, examples, reference
        self._next_sample, self._tokens_so_far = 0, config.branch.trained
        self._leave_out({})
        sources = examples.training_sources
        paths, hashes = [each.source.path for each in sources], [each.index.sha256 for each in sources]
        self._consumption = Consumption(paths, hashes, self._tokens_by_source(examples.split[0]))

    def next_step(self) -> list[Batch]:
        config, examples = self._config, self._examples
        rows = [self._row(self._next_sample + place) for place in range(config.global_batch_size)]
        numbers = [number for row in rows for number in row]
        tokens = int(examples.sizes[numbers].sum())
        self._next_sample, self._tokens_so_far = self._next_sample + len(rows), self._tokens_so_far + tokens
        for source, source_tokens in enumerate(self._tokens_by_source(numbers)):
            self._consumption.add(source, source_tokens)
        attends_to_own = config.isolates_documents or not config.data.pack
        span = examples.squared_sizes[numbers].sum() / tokens if attends_to_own else config.train.seq_len
        step = StepCounts(tokens, int(examples.trained[numbers].sum()), float(span), self._tokens_so_far)
        return [examples.batch(*each, step, self._reference) for each in examples.own_passes(self._dp_rank, rows)]

    def held_out(self) -> list[Batch]:
        config, rows = self._config, self._examples.rows(self._examples.split[1])
        count = min(config.eval.samples, len(rows))
        spread = [rows[number * len(rows) // count] for number in range(count)]
        passes = self._examples.shared_out(self._dp_rank, spread)
        return [self._examples.batch(*each, None, self._reference) for each in passes]

    def position(self) -> PackedPosition:
        bounds = [self._examples.holdout.bound, self._config.branch.holdout_below]
        return {
            "identity": self._identity(),
            "next_sample": self._next_sample,
            "tokens": self._tokens_so_far,
            "seen": self._seen,
            "holdout_below": min(each for each in bounds if each is not None),
            **self._consumption.position(),
        }

    def seek(self, position: PackedPosition) -> None:
        require_same_data(position["identity"], self._identity())
        self._next_sample, self._tokens_so_far = position["next_sample"], position["tokens"]
        self._leave_out(position["seen"])
        self._consumption.seek(position)

    def carry_over(self, position: PackedPosition, parent: RunConfig) -> list[str]:
        """Goes on exactly if the data is the same.

        Otherwise the first epoch leaves out what the parent's present epoch saw.
        """
        if position["identity"] == self._identity():
            self.seek(position)
            return [GOES_ON]
        if parent.data.kind != self._config.data.kind:
            raise changed_data()
        parent_loader = cast(PackedLoader, source_of(parent).loader(parent, 0))
        parent_loader.seek(position)
        self._leave_out(parent_loader.seen_in_this_epoch())
        self._consumption.seek(position)
        sources = zip(self._consumption.names, self._examples.training_sources, strict=True)
        new = [
            f"{name} is new as a whole, and all of it counts as unseen."
            for name, each in sources
            if each.index.sha256 not in self._seen
        ]
        return [*new, "The conversations are packed anew, without those that the parent's present epoch has seen."]

    def seen_in_this_epoch(self) -> Seen:
        epoch, done = self._epoch_and_place(self._next_sample)
        is_seen = self._mask({} if epoch else self._seen)
        is_seen[list(itertools.chain(*map(self._row, range(self._next_sample - done, self._next_sample))))] = True
        by_source = {
            each.index.sha256: base64.b64encode(np.packbits(is_seen[self._examples.numbers_of(at)]).tobytes()).decode()
            for at, each in enumerate(self._examples.training_sources)
        }
        return self._seen | by_source

    def _leave_out(self, seen: Seen) -> None:
        """Packs the first epoch without the examples that were seen, unless that would leave none."""
        examples, is_seen = self._examples, self._mask(seen)
        unseen = [number for number in examples.split[0] if not is_seen[number]] if is_seen.any() else []
        self._seen, self._first_rows = seen, examples.rows(unseen, in_order=not self._config.data.shuffle)
        self._first_rows = self._first_rows or examples.training_rows
        self._grouped: dict[int, GroupedEpoch] = {}

    def _mask(self, seen: Seen) -> NDArray[np.bool_]:
        """Returns, for each example, whether `seen` has it."""
        mask = np.zeros(len(self._examples.sizes), bool)
        for at, each in enumerate(self._examples.training_sources):
            if bits := base64.b64decode(seen.get(each.index.sha256, "")):
                numbers = self._examples.numbers_of(at)
                mask[numbers] = np.unpackbits(np.frombuffer(bits, np.uint8), count=len(numbers))
        return mask

    def _epoch_and_place(self, index: int) -> tuple[int, int]:
        if index < len(self._first_rows):
            return 0, index
        later, place = divmod(index - len(self._first_rows), len(self._examples.training_rows))
        return 1 + later, place

    def _row(self, index: int) -> Row:
        """Returns the examples of the run's sample number `index`."""
        epoch, place = self._epoch_and_place(index)
        rows = self._examples.training_rows if epoch else self._first_rows
        if not self._config.data.shuffle:
            return rows[place]
        if not self._config.data.group_by_length:
            return rows[shuffled(place, len(rows), (self._config.seed, epoch))]
        if epoch not in self._grouped:
            self._grouped = {epoch: self._examples.grouped_epoch(rows, epoch, index - place)}
        return rows[self._grouped[epoch][place]]

    def _tokens_by_source(self, numbers: list[int]) -> list[int]:
        examples, count = self._examples, len(self._examples.training_sources)
        sources = np.searchsorted([examples.numbers_of(at).stop for at in range(count)], numbers, "right")
        return np.bincount(sources, examples.sizes[numbers], count).astype(np.int64).tolist()

    def _identity(self) -> Identity:
        data = self._config.data
        settings: dict[str, Any] = {"data.shuffle": data.shuffle, "data.pack": data.pack}
        settings["data.train_on"] = data.train_on
        if data.group_by_length:
            settings |= {"data.group_by_length": True, "train.global_batch_size": self._config.global_batch_size}
        holdout = {"data.holdout": 0 if data.eval_path else data.holdout}
        return identify(self._config, self._examples.fingerprint(), settings | holdout)
