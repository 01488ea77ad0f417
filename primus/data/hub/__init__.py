"""A Hugging Face dataset, streamed."""

from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Data
from primus.data import DataSource, Loader, OnProgress
from primus.data.documents import Piece
from primus.data.files import listed_paths
from primus.data.hub import dataset
from primus.data.text import check_files, check_tokenizer, unchecked_tokenizer
from primus.errors import Refusal


class Hub(DataSource):
    name = "hub"
    keys = ("path", "field", "eval_path", "subset", "split", "eval_split")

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
        check_files(config, [])
        streams = dataset.is_local(data) or not offline
        if streams:
            dataset.require_access(data)
        check_tokenizer(config, offline)
        if streams:  # Last, since importing `datasets` takes seconds.
            dataset.open_split(data, data.split)
            if config.eval.every and not data.eval_path:
                dataset.open_split(data, data.eval_split)

    def unchecked(self, config: RunConfig) -> list[str]:
        remote = [] if dataset.is_local(config.data) else [f"the dataset {dataset.dataset_name(config.data)}"]
        return remote + unchecked_tokenizer(config.data)

    def prepare(self, config: Config, on_progress: OnProgress) -> None:
        from primus.data.prepare import prepare_texts

        prepare_texts(config, [], on_progress)

    def check_unchanged(self, config: RunConfig, trained: Data, fingerprint: str) -> None:
        from primus.data.text.corpus import require_same_tokens

        probe = [Piece("The 3 ships that left at dawn were back by evening, and nobody asked where from.")]
        require_same_tokens(config, trained, lambda data: [probe])

    def loader(self, config: RunConfig, dp_rank: int) -> Loader:
        from primus.data.hub.stream_shards import StreamedLoader

        return StreamedLoader(config, dp_rank)
