"""Loads the next step's batches while the present step runs."""

import copy
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from primus.config.schema import RunConfig
from primus.data.loaders.base import Batches, Loader


class Prefetcher(Loader[dict[str, Any]]):
    """A loader that runs another one step ahead, in a thread. Its position counts only the steps handed out."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._thread = loader, ThreadPoolExecutor(1, "data")
        self._ahead: Future[tuple[Batches, dict[str, Any]]] | None = None
        self._position: dict[str, Any] | None = None

    def next_step(self) -> Batches:
        """Returns the batches that were fetched ahead, and starts to fetch the next ones.

        An error is raised at the step that it belongs to, so an error past the run's last step is never seen.
        """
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

    def carry_over(self, position: dict[str, Any], parent: RunConfig) -> list[str]:
        return self._loader.carry_over(position, parent)

    def _fetch(self) -> tuple[Batches, dict[str, Any]]:
        return self._loader.next_step(), copy.deepcopy(self._loader.position())
