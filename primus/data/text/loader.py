"""Loads local text or tokens: sources mixed by weight, each shuffled anew for every epoch."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.data.loaders.base import GOES_ON, Loader
from primus.data.loaders.batching import held_out_batches, own_samples, to_batches
from primus.data.loaders.consumption import Consumption, ConsumptionPosition
from primus.data.loaders.identity import changed_data, identify, require_same_data
from primus.data.order import counts_before, mixed, shares_of_the_rest
from primus.data.readers.token_ids import Tokens
from primus.data.text.dataset import TextDataset, document_end
from primus.data.text.fingerprint import (
    content_suffix,
    fingerprint_of,
    matches_contents,
    matches_fingerprint,
    with_current_fingerprints,
)
from primus.data.text.position import MixedPosition
from primus.data.text.prepare import prepare_texts, tokenised
from primus.data.text.sampler import Order, Sampler
from primus.data.text.sources import training_sources


class MixedLoader(Loader[MixedPosition]):
    """The loader of `data=text` and `data=tokens`.

    With `data.weights`, each source is a dataset and the datasets are mixed. Without, all sources form one dataset, so
    that an epoch has every sample once.
    """

    def __init__(self, config: RunConfig, dp_rank: int) -> None:
        self._config, self._dp_rank, data, seq_len = config, dp_rank, config.data, config.train.seq_len
        self._texts, self._evaluation = prepare_texts(config, training_sources(data))
        self._shares, self._eos_id = shares_of_the_rest(data.weights or [1]), document_end(config)
        self._samplers = [Sampler(dataset, self._new_order(dataset, at)) for at, dataset in enumerate(self._datasets())]
        self._earlier: list[Order] = []
        self._next_sample = 0
        sizes = [count * seq_len for sampler in self._samplers for count in sampler.dataset.counts]
        paths, fingerprints = zip(*((text.source.path, text.fingerprint) for text in self._texts), strict=True)
        self._consumption = Consumption(paths, fingerprints, sizes)
        settings = {
            "data.shuffle": data.shuffle,
            "data.weights": list(data.weights) if data.weights else None,
            "data.holdout": 0 if self._evaluation else data.holdout or 0,
        }
        self._identity = identify(config, fingerprint_of(self._texts) + content_suffix(config), settings)

    def next_step(self) -> list[Batch]:
        config, first = self._config, self._next_sample
        self._next_sample += config.global_batch_size
        before, after = counts_before(first, self._shares), counts_before(self._next_sample, self._shares)
        cursors = [sampler.take(after[at] - before[at]) for at, sampler in enumerate(self._samplers)]
        samples = []
        for source, number in (mixed(first + place, self._shares) for place in own_samples(config, self._dp_rank)):
            sampler = self._samplers[source]
            samples.append(sampler.dataset[sampler.order.sample_at(cursors[source][number - before[source]])])
        if self._dp_rank == 0:
            self._count_consumption(cursors)
        return to_batches(config, samples, config.train.grad_accum)

    def held_out(self) -> list[Batch]:
        config = self._config
        if self._evaluation:
            samples = TextDataset(config, [self._evaluation], self._eos_id, held_out=True).spread(config.eval.samples)
        else:
            counts = Counter(mixed(index, self._shares)[0] for index in range(config.eval.samples))
            samples = [
                each for at, dataset in enumerate(self._datasets(held_out=True)) for each in dataset.spread(counts[at])
            ]
        return held_out_batches(config, self._dp_rank, samples.__getitem__, len(samples))

    def position(self) -> MixedPosition:
        consumption = self._consumption.position() if self._dp_rank == 0 else ConsumptionPosition()
        return {
            "identity": self._identity,
            "next_sample": self._next_sample,
            "orders": [sampler.order.as_json() for sampler in self._samplers],
            "earlier_orders": [order.as_json() for order in self._earlier],
            **consumption,
        }

    def seek(self, position: MixedPosition) -> None:
        saved = position["identity"]["fingerprint"]
        require_same_data(position["identity"], self._identity | {"fingerprint": saved})
        if not (matches_fingerprint(self._texts, saved) and matches_contents(self._config, saved)):
            raise changed_data()
        position = with_current_fingerprints(position, self._texts)
        self._next_sample = position["next_sample"]
        self._consumption.seek(position)
        if "orders" not in position:
            self._seek_by_count()
            return
        self._earlier = list(map(Order.from_json, position["earlier_orders"]))
        self._samplers = [
            Sampler(sampler.dataset, Order.from_json(stored), self._earlier)
            for sampler, stored in zip(self._samplers, position["orders"], strict=True)
        ]

    def carry_over(self, position: MixedPosition, parent: RunConfig) -> list[str]:
        """Goes on in the parent's order for each dataset that is unchanged.

        Any other dataset starts a new order, which leaves out what has been seen if enough unseen samples remain.
        """
        position = (
            with_current_fingerprints(position, self._texts)
            if "orders" in position
            else self._with_orders(position, parent)
        )
        earlier = list(map(Order.from_json, [*position["earlier_orders"], *position["orders"]]))
        orders, notes = [], []
        weights = self._config.data.weights or [1]
        for sampler, names, weight in zip(self._samplers, self._names(), weights, strict=True):
            order, texts = sampler.order, [text.fingerprint for text in sampler.dataset.texts]
            last = next((each for each in reversed(earlier) if any(map(each.has, texts))), None)
            if last and last.is_like(order):
                earlier.remove(order := last)
            elif not last:
                notes.append(f"{names} is new, and starts from its beginning.")
            elif Sampler(sampler.dataset, order, earlier).can_avoid_seen(
                self._config.global_batch_size * weight / sum(weights)
            ):
                order = replace(order, avoids_seen=True)
                notes.append(f"{names} has a new order, which leaves out what its present epoch has already seen.")
            else:
                notes.append(f"{names} starts a new epoch, since too few of its samples are wholly unseen.")
            orders.append(order)
        self._earlier, self._next_sample = earlier, position["next_sample"]
        self._samplers = [
            Sampler(each.dataset, new_order, earlier) for each, new_order in zip(self._samplers, orders, strict=True)
        ]
        self._consumption.seek(position)
        others = ["The other sources go on where the parent left them."] if len(notes) < len(orders) else []
        return [*notes, *others] if notes else [GOES_ON]

    def _with_orders(self, position: MixedPosition, parent: RunConfig) -> MixedPosition:
        """Adds the orders to a parent's position of format 1, which says nothing about its texts.

        The parent's texts are this run's if the fingerprint matches. Otherwise they are read from the parent's paths.
        """
        if parent.data.kind != "text":
            raise changed_data()
        is_same = matches_fingerprint(self._texts, position["identity"]["fingerprint"])
        parent_loader = MixedLoader(updated(parent, {"data.path": self._config.data.path}) if is_same else parent, 0)
        parent_loader.seek(position)
        return parent_loader.position()

    def _datasets(self, *, held_out: bool = False) -> list[TextDataset]:
        groups = [[text] for text in self._texts] if self._config.data.weights else [self._texts]
        return [TextDataset(self._config, group, self._eos_id, held_out=held_out) for group in groups]

    def _new_order(self, dataset: TextDataset, number: int) -> Order:
        config, texts = self._config, zip((text.fingerprint for text in dataset.texts), dataset.counts, strict=True)
        return Order(tuple(texts), config.train.seq_len, (config.seed, number) if config.data.shuffle else None)

    def _names(self) -> list[str]:
        """Returns the name of each dataset, for messages."""
        return self._consumption.names if self._config.data.weights else ["The data"]

    def _count_consumption(self, cursors: Sequence[Sequence[int]]) -> None:
        seq_len = self._config.train.seq_len
        for at, (sampler, taken) in enumerate(zip(self._samplers, cursors, strict=True)):
            if len(sampler.dataset.texts) == 1:
                self._consumption.add(at, len(taken) * seq_len)
                continue
            for cursor in taken:
                self._consumption.add(sampler.dataset.locate(sampler.order.sample_at(cursor))[0], seq_len)

    def _seek_by_count(self) -> None:
        """Sets the cursors from the number of samples taken, which is all that a checkpoint of format 1 has.

        Texts in one dataset are taken to have been consumed in proportion to their sizes.
        """
        sources = itertools.count()
        for sampler, cursor in zip(self._samplers, counts_before(self._next_sample, self._shares), strict=True):
            sampler.order = replace(sampler.order, cursor=cursor)
            for count in sampler.dataset.counts:
                self._consumption.add(
                    next(sources), cursor * count // len(sampler.dataset) * self._config.train.seq_len
                )


def every_sample(config: RunConfig) -> list[Callable[[], Tokens]]:
    """Returns a function for each sample of `data.path`, in order. The last sample of each path may be short."""
    seq_len, isolated, eos_id = config.train.seq_len, config.isolates_documents, document_end(config)
    return [
        partial(text.sample, start, min(start + seq_len + 1, len(text.tokens)), isolated=isolated, eos_id=eos_id)
        for text in tokenised(config, training_sources(config.data))
        for start in range(0, len(text.tokens) - 1, seq_len)
    ]
