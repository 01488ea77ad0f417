"""The base class of data sources."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from primus.config.places import absolute_pattern
from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.config.schema.launch import listed
from primus.data.loaders.base import Loader
from primus.data.loaders.identity import identify
from primus.errors import RunFailure
from primus.plugins import source_of

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    from primus.data.loaders.indexed import Corpus
    from primus.data.readers.token_ids import Tokens
    from primus.data.text.parts import Part

OnProgress = Callable[[int, int], None]
"""A function that is called with the bytes done and the bytes in all, while files are tokenised."""

TRAINED_LR_FACTOR = 0.1
"""The default learning rate for trained weights, as a fraction of the model's rate for pretraining."""


class Limit(NamedTuple):
    """The greatest length that a sample can have."""

    tokens: int
    advice: str
    """Why a sample cannot be longer, and what would help. A message continues it with "; or" and another way out."""


@dataclass(frozen=True)
class DataSummary:
    """What prepared data holds. The counts are those of `data.path`, including what `data.holdout` takes from it."""

    files: int
    documents: int
    tokens: int
    samples: int
    """The training samples in one pass over every source."""
    held_out_samples: int
    """The samples that are set apart for evaluation, which uses at most `eval.samples` of them."""
    cache_dirs: tuple[str, ...]
    notes: tuple[str, ...]
    """Sentences to show to the user."""
    left_out: tuple[str, ...] = ()
    """Every file and every conversation that was found and not used."""
    trained_tokens: int | None = None
    """The tokens that count in the loss. It is None where all of them do."""
    held_out_documents: int = 0
    """The conversations or pairs among `documents` that `data.holdout` sets apart."""
    padding: float | None = None
    """The fraction of the training samples that no conversation fills."""
    examples: tuple[tuple[tuple[str, bool], ...], ...] = ()
    """A few conversations, each as pieces of text with whether the piece is trained on."""


class DataSource:
    """A kind of data, which `data.kind` names. One instance serves every run.

    The simplest source has a `name` and a `sample` method, and gets batching, evaluation and resuming from this class.
    A source that needs more overrides `corpus` or `loader`.
    """

    name: str
    modality: str | None = "language"
    """The modality of the models that the source can feed, or None if it can feed any."""
    keys: tuple[str, ...] = ()
    """The keys of `settings.OWN_KEYS` that the source reads. A run that sets one of the others is refused."""
    is_synthetic = False
    """Whether the samples are made up, so that a run is a benchmark and keeps no checkpoint by default."""
    holds_out = False
    """Whether `data.holdout` sets a fraction of the data apart for evaluation."""
    preprocesses_on: Literal["host", "ranks"] | None = None
    """Where `task=preprocess` fills the source's cache, or None if it has no cache."""
    opens_on_rank_0 = False
    """Whether the other ranks wait for rank 0's `look_up` even though there is no cache to fill."""
    tokenises_by_file = False
    """Whether the source implements `missing_parts`, so that cores and nodes can divide the tokenising."""
    packs = False
    """Whether a sample is whole documents and padding, of which only some tokens count in the loss."""
    objective: str | None = None
    """The name of the objective that the source is trained by, or None for the model family's."""
    defaults: Mapping[str, Any] = {}
    """Default values of config keys for this source. They override the model's and the recipe's, but not the user's."""

    def locate(self, path: str) -> str:
        """Returns an entry of `data.path` in a form that does not depend on the working folder."""
        return absolute_pattern(path)

    def check(self, config: RunConfig, *, offline: bool) -> None:
        """Refuses data that cannot work, quickly. With `offline`, it skips the checks that need the network."""

    def unchecked(self, config: RunConfig) -> list[str]:
        """Returns the names of what an offline `check` could not check."""
        return []

    def notes(self, config: RunConfig) -> list[str]:
        """Returns sentences about the files for a dry run to show."""
        return []

    def inputs(self, config: RunConfig) -> list[str | None]:
        """Returns the paths and globs that must be visible inside a container."""
        data = config.data
        return [*listed(data.path or ()), data.eval_path, data.tokenizer]

    def knows_tokenizer(self, data: Data) -> bool:
        """Returns whether `data.tokenizer` is known to be the tokenizer that gave the source's ids."""
        return True

    def missing_parts(self, config: Config) -> list[Part]:
        """Returns the parts of the data that `prepare` would have to tokenise."""
        return []

    def look_up(self, config: Config) -> None:
        """Makes, on rank 0, the `looked_up_once` calls that the ranks will need and that `prepare` does not make."""

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary | None:
        """Fills the source's cache, without importing torch, and returns a summary of the data if it has one.

        It is called before a run starts, and again by the ranks. It calls `on_progress` only while it tokenises.
        """
        return None

    def learning_rate(self, config: RunConfig) -> float:
        """Returns the default peak learning rate for a run that starts from trained weights."""
        # Pretraining ends at about this rate, and its peak would undo what the weights have learnt. An adapter starts
        # from nothing, so it takes the peak.
        return config.optimizer.lr * (1 if config.lora.rank else TRAINED_LR_FACTOR)

    def fitted_seq_len(self, config: RunConfig, limit: Callable[[], Limit], on_progress: OnProgress) -> int:
        """Returns the `train.seq_len` that suits the data, for a run that gives none. It may fill the cache.

        `limit` returns the most tokens that the model's context and the memory allow.
        """
        return config.train.seq_len

    def prompts(self, config: RunConfig) -> list[Any]:
        """Returns a few prompts for `generate.every` to use if the user gives none.

        Each is a text, or a conversation that is rendered up to its first answer.
        """
        return []

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        """Refuses a resume, before it is launched, on data that is certain to differ from the checkpoint's.

        `trained` and `fingerprint` are the checkpoint's settings and its data's fingerprint. This check may miss a
        change, since the loader compares the data in full.
        """

    def would_hold_out_seen(self, config: RunConfig, parent: RunConfig, position: dict[str, Any]) -> bool:
        """Returns whether a branch would hold out data that its parent, which stopped at `position`, trained on."""
        return False

    def sample(self, config: RunConfig, index: int, *, held_out: bool) -> Tokens:
        """Returns `train.seq_len + 1` token ids.

        They must depend only on the arguments, and exist for any index from 0.
        """
        raise NotImplementedError(f"The data source {self.name} needs a method named sample, corpus or loader.")

    def fingerprint(self, config: RunConfig) -> str:
        """Returns a text that changes whenever the samples do. A resume with another fingerprint is refused."""
        return self.name

    def corpus(self, config: RunConfig) -> Corpus:
        """Returns the training and held-out samples as functions of their number."""
        from primus.data.loaders.indexed import Corpus

        plugin_keys = {
            f"plugins.{key}": value for key, value in config.plugins.items() if key.startswith(f"{self.name}.")
        }
        identity = identify(
            config, self.fingerprint(config), {"model.vocab_size": config.model.vocab_size} | plugin_keys
        )
        training, held_out = (partial(self.sample, config, held_out=each) for each in (False, True))
        return Corpus(training, held_out, config.eval.samples, identity)

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        """Returns the loader of one data-parallel rank."""
        from primus.data.loaders.indexed import IndexedLoader

        return IndexedLoader(config, dp_rank, self.corpus(config))

    def every_batch(self, config: RunConfig, dp_rank: int) -> Sequence[Callable[[], Any]] | None:
        """Returns a function for each of this rank's batches in one pass over the data, or None for endless data."""
        return None


def open_loader(config: RunConfig, dp_rank: int) -> Loader:
    if not isinstance(loader := source_of(config).loader(config, dp_rank), Loader):
        raise RunFailure(
            f"the loader of data={config.data.kind} is not a primus.api.Loader. Derive it from that class."
        )
    return loader
