"""Opens one data-parallel rank's view of a run's data."""

from primus.config.schema import RunConfig
from primus.data.indexed import IndexedLoader
from primus.data.mock import mock_corpus
from primus.data.protocol import Loader


def open_loader(config: RunConfig, dp_rank: int) -> Loader:
    return IndexedLoader(config, dp_rank, mock_corpus(config))
