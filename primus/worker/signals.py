"""Turns a signal into a request that the loop acts on between two steps."""

import signal
from types import FrameType


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        self.signal = number
