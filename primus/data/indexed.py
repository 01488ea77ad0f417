"""The loader for data whose every sample can be looked up by its number: mock data and local text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from primus.config.schema import RunConfig
from primus.data.batches import Tokens, held_out_batches, own_samples, to_batches
from primus.data.identity import require_same_data
from primus.data.protocol import Batch


@dataclass(frozen=True)
class Corpus:
    """Samples as pure functions of their number, which is why no layout can change their order."""

    training_sample: Callable[[int], Tokens]
    """Defined for every number from 0: epochs follow one another."""
    held_out_sample: Callable[[int], Tokens]
    n_held_out: int
    identity: dict[str, Any]


@dataclass
class IndexedLoader:
    config: RunConfig
    dp_rank: int
    corpus: Corpus
    next_sample: int = 0

    def next_step(self) -> list[Batch]:
        places = own_samples(self.config, self.dp_rank)
        samples = [self.corpus.training_sample(self.next_sample + place) for place in places]
        self.next_sample += self.config.global_batch_size
        return to_batches(self.config, samples, self.config.train.grad_accum)

    def held_out(self) -> list[Batch]:
        corpus = self.corpus
        return held_out_batches(self.config, self.dp_rank, corpus.held_out_sample, corpus.n_held_out)

    def position(self) -> dict[str, Any]:
        return {"identity": self.corpus.identity, "next_sample": self.next_sample}

    def seek(self, position: dict[str, Any]) -> None:
        require_same_data(position["identity"], self.corpus.identity)
        self.next_sample = position["next_sample"]
