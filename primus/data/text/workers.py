"""Tokenises parts on several cores: a process for each, which takes the next part when it has finished one.

They are fresh interpreters. `multiprocessing` would fork one that has threads, or run a user's script again.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import cast

from primus.config.places import worker_command
from primus.config.schema.training import Data
from primus.data.cache.megatron_hashes import read_through
from primus.data.text.parts import Part, PartWriter
from primus.data.tokenizer import store
from primus.errors import Refusal

_BYTES_WORTH_A_PROCESS = 2**23
_QUIET_SECONDS = 1
_EXIT_SECONDS = 2


def build_parts(data: Data, parts: Sequence[Part], cores: int, on_bytes_read: Callable[[int], None]) -> None:
    """What `on_bytes_read` raises stops it. Finished parts stay, whatever happens to the others."""
    worthwhile = cores if data.workers else sum(part.bytes for part in parts) // _BYTES_WORTH_A_PROCESS
    count = min(cores, len(parts), worthwhile)
    if count > 1 or (count and data.workers):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_worker(data, threads=cores // count)) for _ in range(count)]
            _hand_out(sorted(parts, key=lambda part: part.bytes), workers, on_bytes_read)
        return
    writer, finished = PartWriter(data), 0
    for part in parts:  # the tokenizer's own threads use every core
        _do(writer, part, partial(_report_after, finished, on_bytes_read))
        finished += part.bytes


def _do(writer: PartWriter, part: Part, on_bytes_read: Callable[[int], None]) -> None:
    if part.source.is_indexed:
        read_through(writer.data, part.source.files[0], on_bytes_read)
    else:
        writer.build(part, on_bytes_read)


def _report_after(finished: int, on_bytes_read: Callable[[int], None], done: int) -> None:
    on_bytes_read(finished + done)


def serve(descriptor: int) -> None:
    """A worker's life. It ends at its next report once nobody listens."""
    with Connection(descriptor) as parent, contextlib.suppress(EOFError, ConnectionError):
        data, store.of_the_run = parent.recv()
        writer = PartWriter(data)
        while True:
            try:
                _do(writer, parent.recv(), parent.send)
            except Refusal as refusal:
                parent.send(refusal)
            else:
                parent.send(None)


@contextlib.contextmanager
def _worker(data: Data, threads: int) -> Iterator[Connection]:
    ours, theirs = Pipe()
    with theirs, contextlib.ExitStack() as starting:
        # Slurm signals every process of a job, and stopping is for the parent to do. The worker inherits the mask.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        process = subprocess.Popen(
            worker_command("tokenise", str(theirs.fileno())),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"RAYON_NUM_THREADS": str(threads), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the parent
        )
    try:
        with ours:
            ours.send((data, store.of_the_run))
            yield ours
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
        process.wait()


def _hand_out(waiting: list[Part], idle: list[Connection], on_bytes_read: Callable[[int], None]) -> None:
    """From the end of `waiting`."""
    busy: dict[Connection, tuple[Part, int]] = {}
    finished = 0
    while waiting or busy:
        while waiting and idle:
            busy[worker := idle.pop()] = waiting.pop(), 0
            with contextlib.suppress(ConnectionError):  # the wait notices
                worker.send(busy[worker][0])
        on_bytes_read(finished + sum(done for _, done in busy.values()))
        for worker in cast(list[Connection], wait(busy, _QUIET_SECONDS)):
            part, _ = busy.pop(worker)
            if (done := _report_of(worker, part)) is None:
                finished += part.bytes
                idle.append(worker)
            else:
                busy[worker] = part, done
    on_bytes_read(finished)


def _report_of(worker: Connection, part: Part) -> int | None:
    """The bytes that it has read, or None once the part is done."""
    try:
        report = worker.recv()
    except (EOFError, ConnectionError):
        raise Refusal(
            f"The process that tokenised {part.source.files[0]} died. If memory ran out, lower data.workers. "
            "Finished files are kept."
        ) from None
    if isinstance(report, Refusal):
        raise report
    return report
