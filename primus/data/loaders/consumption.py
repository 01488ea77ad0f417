"""Counts the tokens that a run has taken from each of its sources."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Final, TypedDict

SOURCES: Final = "sources"
"""The key, in a position, of each source's tokens and epochs."""


class SourceProgress(TypedDict):
    tokens: int
    epochs: float


class ConsumptionPosition(TypedDict, total=False):
    """The part of a position that says how much of each source was read. Only data-parallel rank 0 need report it."""

    consumed: dict[str, int]
    """The tokens taken from each source, by its fingerprint, so that the count survives a move of its files."""
    sources: dict[str, SourceProgress]
    """The same figures by each source's name, for the run's metrics."""


class Consumption:
    """The count of the tokens that each source has given, over a run and the runs that it branched from."""

    def __init__(self, paths: Sequence[str], fingerprints: Sequence[str], sizes: Sequence[int]) -> None:
        """Takes each source's path, its fingerprint, and its tokens in one epoch."""
        parent = os.path.commonpath([Path(path).parent for path in paths]) if all(map(os.path.isabs, paths)) else ""
        self.names = [os.path.relpath(path, parent) if parent else path for path in paths]
        self._sizes, self._tokens = sizes, Counter[str]()
        # Two paths may hold the same tokens, so equal fingerprints are numbered.
        self._keys = [f"{each}/{fingerprints[:at].count(each)}" for at, each in enumerate(fingerprints)]

    def add(self, source: int, tokens: int) -> None:
        self._tokens[self._keys[source]] += tokens

    def position(self) -> ConsumptionPosition:
        figures = zip(self.names, (self._tokens[key] for key in self._keys), self._sizes, strict=True)
        progress = {name: SourceProgress(tokens=tokens, epochs=tokens / max(size, 1)) for name, tokens, size in figures}
        return {"consumed": dict(self._tokens), SOURCES: progress}

    def seek(self, position: ConsumptionPosition) -> None:
        self._tokens = Counter(position.get("consumed", {}))
