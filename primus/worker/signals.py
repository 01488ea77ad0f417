"""Turns a signal into a flag that the loop acts on between two steps."""

import signal
from types import FrameType


class Signals:
    def __init__(self) -> None:
        self.received = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the launcher held it back until now

    def _note(self, number: int, _: FrameType | None) -> None:
        self.received = number
