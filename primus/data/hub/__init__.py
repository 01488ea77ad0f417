"""The source `data=hub`: a Hugging Face dataset, which is streamed and tokenised as the run goes."""

from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.base import DataSource, OnProgress
from primus.data.hub.dataset import dataset_name, is_local, local_contents, open_split, require_access
from primus.data.loaders.base import Loader
from primus.data.loaders.identity import START_ANEW, WITH_CONTENTS, changed_data
from primus.data.readers.documents import Piece
from primus.data.readers.files import listed_paths
from primus.data.text.checks import check_files, check_first_records, check_tokenizer, unchecked_tokenizer
from primus.errors import Refusal
from primus.io.hub import is_commit
from primus.plugins import task_of


class Hub(DataSource):
    """The source that streams a dataset, with no token cache."""

    name, opens_on_rank_0 = "hub", True
    keys = ("path", "field", "eval_path", "subset", "split", "eval_split", "isolate_documents")

    def locate(self, path: str) -> str:
        return name_or_absolute(path)

    def check(self, config: RunConfig, *, offline: bool) -> None:
        data = config.data
        if len(listed_paths(data)) > 1:
            raise Refusal("data=hub streams one dataset. Give one data.path, or mix local files with data=text.")
        if config.eval.every and not data.eval_path and data.eval_split == data.split:
            raise Refusal(
                f"data.eval_split={data.eval_split} is the split that is trained on. "
                "Name another, or give local text as data.eval_path."
            )
        check_files(config, [], check_first_records)
        streams = is_local(data) or not offline
        if streams:
            require_access(data)
        check_tokenizer(config, offline)
        if streams:  # This comes last, since importing `datasets` takes seconds.
            _open_splits(config)

    def look_up(self, config: Config) -> None:
        """Opens the dataset once for all ranks.

        That takes ten requests or more, and the Hub allows a few hundred in five minutes.
        """
        if task_of(config).reads_data and not is_local(config.data):
            _open_splits(config)
        elif task_of(config).trains:
            local_contents(config.data)

    def unchecked(self, config: RunConfig) -> list[str]:
        remote = [] if is_local(config.data) else [f"the dataset {dataset_name(config.data)}"]
        return remote + unchecked_tokenizer(config.data)

    def prepare(self, config: Config, on_progress: OnProgress) -> None:
        from primus.data.text.prepare import prepare_texts

        prepare_texts(config, [], on_progress)

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        from primus.data.text.fingerprint import require_same_tokens

        if trained.revision and is_commit(config.data.revision) and config.data.revision != trained.revision:
            raise Refusal(
                f"The run began on commit {trained.revision} of {dataset_name(trained)}, and data.revision now names "
                f"{config.data.revision}. Use data.revision={trained.revision}, or {START_ANEW}."
            )
        is_read_here = config.runs_here and not config.dry_run and WITH_CONTENTS in fingerprint
        if is_read_here and not fingerprint.endswith(local_contents(config.data)):
            raise changed_data()
        probe = [Piece("The 3 ships that left at dawn were back by evening, and nobody asked where from.")]
        require_same_tokens(config, trained, lambda data: [probe])

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.hub.loader import StreamedLoader

        return StreamedLoader(config, dp_rank)


def _open_splits(config: Config) -> None:
    open_split(config.data, config.data.split)
    if config.eval.every and not config.data.eval_path:
        open_split(config.data, config.data.eval_split)
