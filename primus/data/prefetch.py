"""Prepares a step's batches while the step before is being taken."""

import copy
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from primus.data.protocol import Batch, Loader, VideoBatch

Batches = Sequence[Batch | VideoBatch]


class Prefetcher:
    """A loader that works one step ahead. Its position stays that of the steps handed out."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._thread = loader, ThreadPoolExecutor(1, "data")
        self._ahead: Future[tuple[Batches, dict[str, Any]]] | None = None
        self._position: dict[str, Any] | None = None

    def next_step(self) -> Batches:
        """An error is raised for the step that it belongs to, so one past the run's end is never seen."""
        batches, self._position = self._ahead.result() if self._ahead else self._fetch()
        self._ahead = self._thread.submit(self._fetch)
        return batches

    def held_out(self) -> Batches:
        return self._thread.submit(self._loader.held_out).result()

    def position(self) -> dict[str, Any]:
        return self._position or self._loader.position()

    def seek(self, position: dict[str, Any]) -> None:
        self._thread.submit(self._loader.seek, position).result()
        self._ahead = self._position = None

    def _fetch(self) -> tuple[Batches, dict[str, Any]]:
        return self._loader.next_step(), copy.deepcopy(self._loader.position())
