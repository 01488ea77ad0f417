"""The loader for any source that can compute a sample from its number."""

from collections.abc import Callable
from dataclasses import dataclass

from primus.config.schema import RunConfig
from primus.data.batches import Batch
from primus.data.loaders.base import GOES_ON, Loader
from primus.data.loaders.batching import held_out_batches, own_samples, to_batches
from primus.data.loaders.identity import Identity, Position, require_same_data
from primus.data.readers.token_ids import Tokens


@dataclass(frozen=True)
class Corpus:
    """Samples as pure functions of their number, so that no layout can change their order."""

    training_sample: Callable[[int], Tokens]
    """The function that gives a training sample. It takes any number from 0, since epochs follow one another."""
    held_out_sample: Callable[[int], Tokens]
    n_held_out: int
    identity: Identity


class IndexedPosition(Position):
    next_sample: int


@dataclass
class IndexedLoader(Loader[IndexedPosition]):
    """A loader that takes a `Corpus`'s samples in the order of their numbers."""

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

    def position(self) -> IndexedPosition:
        return {"identity": self.corpus.identity, "next_sample": self.next_sample}

    def seek(self, position: IndexedPosition) -> None:
        require_same_data(position["identity"], self.corpus.identity)
        self.next_sample = position["next_sample"]

    def carry_over(self, position: IndexedPosition, parent: RunConfig) -> list[str]:
        """Goes on after the parent's samples. The branch may have another `train.seq_len`."""
        require_same_data(position["identity"], self.corpus.identity, but=["train.seq_len"])
        # Shorter samples may be cut from the same tokens, in which case the parent has covered more of them.
        scaled = -(-position["next_sample"] * parent.train.seq_len // self.config.train.seq_len)
        self.next_sample = max(position["next_sample"], scaled)
        return [GOES_ON]
