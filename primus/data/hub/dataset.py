"""Opens a Hugging Face dataset as a stream, and reads its rows."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from primus.config.schema.data import Data
from primus.config.secrets import with_secrets_hidden
from primus.data.conversations.hints import suggesting_chat_source
from primus.data.hub.revision import DEFAULT_DATASET, revision_of
from primus.data.loaders.identity import WITH_CONTENTS
from primus.data.readers.arrow import without_nulls
from primus.data.readers.columns import document, text_or_only_column
from primus.data.readers.files import listed_paths
from primus.data.readers.lookups import looked_up_once
from primus.errors import Refusal, RunFailure
from primus.io.digests import digest_of
from primus.io.hub import TIMEOUT_SECONDS, Patience, ask_the_hub, waiting_out
from primus.io.hub_failures import Busy, write_failure

DEFAULT_SUBSET = "en"


@dataclass(frozen=True)
class Split:
    """One split of a dataset, with the column that holds its text. The split's shards are, more or less, its files."""

    label: str
    dataset: Any
    column: str

    @property
    def n_shards(self) -> int:
        return int(self.dataset.num_shards)

    def documents(self, shard: int, start: int, step: int) -> Iterator[str]:
        """Yields the text of every `step`th row of a shard, from row `start`."""
        rows = enumerate(_rows_with_retries(self.label, lambda: self.dataset.shard(self.n_shards, shard)), 1)
        try:
            for number, row in itertools.islice(rows, start, None, step):
                yield document(row.get(self.column), f"{self.label}, shard {shard}, row {number}")
        except Refusal:
            raise
        except Exception as error:  # The network and the format's reader may raise anything, after retries.
            raise RunFailure(f"{self.label}: shard {shard} cannot be read ({_brief(error)}).") from error


def _rows_with_retries(label: str, open_stream: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Yields a stream's rows.

    If a busy Hub breaks the stream off, it waits, and reads on from the row that it reached.
    """
    done, patience = 0, Patience(label)
    while True:
        before = done
        try:
            for row in itertools.islice(open_stream(), done, None):
                done += 1
                yield row
            return
        except Exception as error:
            patience = Patience(label) if done > before else patience
            if not patience.waits_out(error):
                raise


def dataset_name(data: Data) -> str:
    return listed_paths(data)[0] if data.path else DEFAULT_DATASET


def is_local(data: Data) -> bool:
    """Returns whether the dataset is a folder, and not a name on the Hub."""
    return Path(dataset_name(data)).is_absolute()


def require_access(data: Data) -> None:
    """Refuses a dataset that is missing, gated or out of reach, at once and with the cause.

    `datasets` would retry, or only say that it found nothing.
    """
    name = dataset_name(data)
    if is_local(data):
        if not Path(name).is_dir():
            raise Refusal(
                f"data.path={name} is not a folder. data=hub takes a dataset's name or folder; "
                "for files, use data=text."
            )
        return
    from huggingface_hub import HfApi

    def request() -> None:
        api = HfApi()
        # Anyone may read a gated dataset's description.
        if api.dataset_info(name, expand=["gated"], timeout=TIMEOUT_SECONDS).gated:
            api.auth_check(name, repo_type="dataset")

    ask_the_hub("data.path", name, request, page=f"datasets/{name}")


@looked_up_once
def open_split(data: Data, split: str) -> Split:
    label, dataset, first = open_dataset(data, dataset_name(data), split)
    with suggesting_chat_source(lambda: first, data.field, label):
        column = text_or_only_column(list(first), data.field, label, remarks=[])
        document(first[column], f"{label}, row 1")
    return Split(label, dataset, column)


@looked_up_once
def local_contents(data: Data) -> str:
    """Returns the end of a fingerprint that hashes a local dataset's files, since they have no commit to vouch for
    them.

    It is empty for a dataset on the Hub.
    """
    if not is_local(data):
        return ""
    import datasets

    from primus.data.cache.store import joined_hash

    by_split = datasets.load_dataset_builder(dataset_name(data), data.subset).config.data_files or {}
    files = [Path(file) for file in by_split.get(data.split, ()) if Path(file).is_file()]
    return WITH_CONTENTS + joined_hash(digest_of(file).content for file in files)


def all_rows(data: Data, name: str) -> Iterator[tuple[str, object]]:
    """Yields the place and the fields of every row of `data.split`."""
    label, dataset, _ = open_dataset(data, name, data.split)
    try:
        for number, row in enumerate(_rows_with_retries(label, lambda: dataset), 1):
            yield f"{label}, row {number}", without_nulls(row)
    except Busy:
        raise
    except Exception as error:  # The network and the format's reader may raise anything, after retries.
        raise Refusal(f"{label} cannot be read ({_brief(error)}). Check the network, and start again.") from None


def open_dataset(data: Data, name: str, split: str) -> tuple[str, Any, dict[str, Any]]:
    """Returns a split's label for messages, its stream, and its first row.

    Reading that row proves that the name, the subset and the split exist.
    """
    import datasets

    subset = data.subset or (DEFAULT_SUBSET if name == DEFAULT_DATASET else None)
    label = f"data.path={name} (split {split})"
    datasets.disable_progress_bars()

    def request() -> tuple[Any, dict[str, Any] | None]:
        dataset = datasets.load_dataset(name, subset, split=split, revision=revision_of(data, name), streaming=True)
        with closing(iter(dataset)) as rows:
            return dataset, next(rows, None)

    try:
        dataset, first = waiting_out(Patience(label), request)
    except Busy:
        raise
    except Exception as error:  # `datasets` has many types for a wrong name, subset or split.
        raise write_failure(error, label) or Refusal(
            f"{label} cannot be opened ({_brief(error)}). "
            "Check data.path, data.subset, data.split, data.eval_split and data.revision."
        ) from None
    if first is None:
        raise Refusal(f"{label} has no rows. Choose another data.subset or split.")
    return label, dataset, first


def _brief(error: Exception) -> str:
    """Returns an error's message on one short line, with secrets hidden."""
    from huggingface_hub import get_token

    message = with_secrets_hidden(" ".join(str(error).split())) or type(error).__name__
    token = get_token()
    return (message.replace(token, "***") if token else message)[:400]
