"""The interface through which ranks divide long work, such as filling a cache, scoring or generating."""

from typing import Protocol, TypeVar

T = TypeVar("T")


class RankGroup(Protocol):
    """One rank's place in work that all the ranks divide."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks. All ranks call it together."""

    def progress(self, doing: str, done: int, total: int) -> None:
        """Restarts the watchdog's clock, and shows the user how far the work is. All ranks call it together."""

    def say(self, message: str, *, warning: bool = False) -> None:
        """Shows the user rank 0's message. On any other rank it does nothing."""
