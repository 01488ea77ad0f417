"""The base class of data sources, and the loader that one gives each rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from primus.config.places import absolute_pattern
from primus.config.schema import Config, RunConfig
from primus.config.schema.launch import listed
from primus.config.schema.training import Data
from primus.data.loaders.base import Loader
from primus.data.loaders.identity import identify
from primus.plugins import source_of

if TYPE_CHECKING:  # a launch that reads no text never waits for numpy
    from primus.data.loaders.indexed import Corpus
    from primus.data.readers.token_ids import Tokens
    from primus.data.text.parts import Part

OnProgress = Callable[[int, int], None]

TRAINED_LR_FACTOR = 0.1


class Limit(NamedTuple):
    """The longest that a sample can be."""

    tokens: int
    advice: str
    """Why it cannot be longer, and what would help. Another way out follows it, after an "or"."""


@dataclass(frozen=True)
class DataSummary:
    """The counts are those of `data.path`, including what `data.holdout` takes from it."""

    files: int
    documents: int
    tokens: int
    samples: int
    """Training samples in one pass over every source."""
    held_out_samples: int
    """How many there are; an evaluation takes at most `eval.samples`."""
    cache_dirs: tuple[str, ...]
    notes: tuple[str, ...]
    """What the user should be told."""
    left_out: tuple[str, ...] = ()
    """Every file that was found and not used, and every conversation."""
    trained_tokens: int | None = None
    """Of chats, in which only some count in the loss."""
    padding: float | None = None
    """The share of the training samples that no conversation fills."""
    examples: tuple[tuple[tuple[str, bool], ...], ...] = ()
    """A few conversations, as runs of text that are each trained on or not."""


class DataSource:
    """Where samples come from. The simplest has a `name` and `sample`, and gets resuming and evaluation for free."""

    name: str
    modality: str | None = "language"
    """That of the models that it can feed; None for any."""
    keys: tuple[str, ...] = ()
    """Those of `OWN_KEYS` that it reads. The others are refused."""
    is_synthetic = False
    """Whether the samples are made up, so that a run is a benchmark and keeps no checkpoint by default."""
    holds_out = False
    """Whether `data.holdout` sets a share of it apart for evaluation."""
    preprocesses_on: Literal["host", "ranks"] | None = None
    """Where `task=preprocess` fills its cache, if it has one."""
    opens_on_rank_0 = False
    """Whether the other ranks wait for its `look_up`, though it has no cache to fill."""
    tokenises_by_file = False
    """Whether it has `missing_parts`, which cores and nodes can share out."""
    packs = False
    """Whether a sample is whole documents and padding, of which only some tokens count in the loss."""
    objective: str | None = None
    """What it is trained by, if not by the model family's own."""
    defaults: Mapping[str, Any] = {}
    """Keys that suit it. They beat the model's and the recipe's, and give way to the user's."""

    def locate(self, path: str) -> str:
        """An entry of `data.path`, as found from any working folder."""
        return absolute_pattern(path)

    def check(self, config: RunConfig, *, offline: bool) -> None:
        """Refuses data that cannot work, quickly. With `offline`, what only the network could tell is left out."""

    def unchecked(self, config: RunConfig) -> list[str]:
        """What an offline `check` had to leave out."""
        return []

    def notes(self, config: RunConfig) -> list[str]:
        """What a dry run should say about the files."""
        return []

    def inputs(self, config: RunConfig) -> list[str | None]:
        """The paths and globs that a container must see."""
        data = config.data
        return [*listed(data.path or ()), data.eval_path, data.tokenizer]

    def knows_tokenizer(self, data: Data) -> bool:
        """Whether `data.tokenizer` is the one that gave its ids."""
        return True

    def missing_parts(self, config: Config) -> list[Part]:
        """What `prepare` would have to tokenise."""
        return []

    def look_up(self, config: Config) -> None:
        """On rank 0, makes those of the ranks' `looked_up_once` calls that `prepare` does not."""

    def prepare(self, config: Config, on_progress: OnProgress) -> DataSummary | None:
        """Fills its cache, without torch. It is called before a run starts, and again by the ranks."""
        return None

    def learning_rate(self, config: RunConfig) -> float:
        """The default peak for weights that are already trained."""
        # The rate that pretraining ends at: its peak would undo what they have learnt. An adapter starts from nothing.
        return config.optimizer.lr * (1 if config.lora.rank else TRAINED_LR_FACTOR)

    def fitted_seq_len(self, config: RunConfig, limit: Callable[[], Limit], on_progress: OnProgress) -> int:
        """Returns what `train.seq_len` becomes, unless it is given. It may fill the cache.

        `limit` gives the most tokens that the model's context and the memory allow.
        """
        return config.train.seq_len

    def prompts(self, config: RunConfig) -> list[Any]:
        """A few, for `generate.every` without any of the user's: each a text, or a conversation up to an answer."""
        return []

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        """Refuses a resume on data that is certain to differ from the checkpoint's. The ranks compare it in full."""

    def would_hold_out_seen(self, config: RunConfig, parent: RunConfig, position: dict[str, Any]) -> bool:
        """Returns whether a branch would hold out data that its parent, which stood at `position`, has trained on."""
        return False

    def sample(self, config: RunConfig, index: int, *, held_out: bool) -> Tokens:
        """`train.seq_len + 1` token ids that depend on the config and the index alone, for any index from 0."""
        raise NotImplementedError(f"The data source {self.name} needs a method named sample, corpus or loader.")

    def fingerprint(self, config: RunConfig) -> str:
        """Changes when the samples do, so that such a resume is refused."""
        return self.name

    def corpus(self, config: RunConfig) -> Corpus:
        from primus.data.loaders.indexed import Corpus

        own = {f"plugins.{key}": value for key, value in config.plugins.items() if key.startswith(f"{self.name}.")}
        identity = identify(config, self.fingerprint(config), {"model.vocab_size": config.model.vocab_size} | own)
        training, held_out = (partial(self.sample, config, held_out=each) for each in (False, True))
        return Corpus(training, held_out, config.eval.samples, identity)

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.loaders.indexed import IndexedLoader

        return IndexedLoader(config, dp_rank, self.corpus(config))

    def every_batch(self, config: RunConfig, dp_rank: int) -> Sequence[Callable[[], Any]] | None:
        """What makes each of this rank's batches of one pass over the data; None if it has no end."""
        return None


def open_loader(config: RunConfig, dp_rank: int) -> Loader:
    return source_of(config).loader(config, dp_rank)
