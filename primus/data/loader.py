"""Opens one data-parallel rank's view of a run's data."""

from primus.config.schema import RunConfig
from primus.data import Loader
from primus.data.hub.stream_shards import StreamedLoader
from primus.data.loaders import IndexedLoader
from primus.data.mock import mock_corpus
from primus.data.text.corpus import text_corpus
from primus.data.video.cache import cached_clips
from primus.data.video.loader import VideoLoader, mock_clips


def open_loader(config: RunConfig, dp_rank: int) -> Loader:
    """Local text that `prepare_data` has not cached yet is tokenised first."""
    if config.model.is_video:
        return VideoLoader(config, dp_rank, mock_clips(config) if config.data.kind == "mock" else cached_clips(config))
    if config.data.kind == "hub":
        return StreamedLoader(config, dp_rank)
    corpus = mock_corpus(config) if config.data.kind == "mock" else text_corpus(config)
    return IndexedLoader(config, dp_rank, corpus)
