"""The former place of these names, until their callers have moved."""

from typing import Any

from primus.data.base import DataSummary as DataSummary
from primus.plugins import source_of


def prepare_data(config: Any, on_progress: Any) -> Any:
    return source_of(config).prepare(config, on_progress)
