"""Turns SIGTERM and SIGINT into a flag, which a rank acts on between two steps."""

import signal
from types import FrameType


class Signals:
    """The process's signal handlers. Making an instance installs them."""

    received = 0
    """The number of the last signal, or 0 if none has come."""

    def __init__(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # the launcher held it back until now

    def _note(self, number: int, _: FrameType | None) -> None:
        Signals.received = number
