"""The ranks of a job, as long work that they divide sees them: filling a cache, scoring or generating."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class RankGroup(Protocol):
    """One rank's place in work that all the ranks divide."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]:
        """Every rank's value. All ranks call it together."""

    def progress(self, doing: str, done: int, total: int) -> None:
        """Shows that the rank is alive, and the user how far it is. All ranks call it together."""

    def say(self, message: str, *, warning: bool = False) -> None:
        """Tells the user, once however many ranks call it."""
