"""Tokenises parts on several cores. Each core has a process, which takes the next part when it has finished one.

The processes are fresh interpreters. `multiprocessing` would fork a process that has threads, or run a user's script
again.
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
from primus.config.schema.data import Data
from primus.data.cache.megatron_hashes import hash_megatron_file
from primus.data.text.parts import Part, PartWriter
from primus.data.tokenizer import store
from primus.errors import Refusal

_BYTES_WORTH_A_PROCESS = 2**23
_QUIET_SECONDS = 1
_EXIT_SECONDS = 2


def build_parts(data: Data, parts: Sequence[Part], cores: int, on_bytes_read: Callable[[int], None]) -> None:
    """Tokenises the parts, in worker processes if there are enough bytes to make that worthwhile.

    An exception from `on_bytes_read` stops the work. Finished parts are kept, whatever happens to the others.
    """
    worthwhile = cores if data.workers else sum(part.bytes for part in parts) // _BYTES_WORTH_A_PROCESS
    count = min(cores, len(parts), worthwhile)
    if count > 1 or (count and data.workers):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_worker(data, threads=cores // count)) for _ in range(count)]
            _hand_out(sorted(parts, key=lambda part: part.bytes), workers, on_bytes_read)
        return
    writer, finished = PartWriter(data), 0
    for part in parts:  # the tokenizer's own threads use every core
        _build(writer, part, partial(_report_after, finished, on_bytes_read))
        finished += part.bytes


def _build(writer: PartWriter, part: Part, on_bytes_read: Callable[[int], None]) -> None:
    if part.source.is_indexed:
        hash_megatron_file(writer.data, part.source.files[0], on_bytes_read)
    else:
        writer.build(part, on_bytes_read)


def _report_after(finished: int, on_bytes_read: Callable[[int], None], done: int) -> None:
    on_bytes_read(finished + done)


def serve(descriptor: int) -> None:
    """Runs a worker, which builds the parts that its parent sends.

    Once the parent is gone, it ends at its next report.
    """
    with Connection(descriptor) as parent, contextlib.suppress(EOFError, ConnectionError):
        data, store.run_context = parent.recv()
        writer = PartWriter(data)
        while True:
            try:
                _build(writer, parent.recv(), parent.send)
            except Refusal as refusal:
                parent.send(refusal)
            else:
                parent.send(None)


@contextlib.contextmanager
def _worker(data: Data, threads: int) -> Iterator[Connection]:
    """Starts a worker process, and yields the connection to it."""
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
            ours.send((data, store.run_context))
            yield ours
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_SECONDS)
        process.kill()
        process.wait()


def _hand_out(waiting: list[Part], idle: list[Connection], on_bytes_read: Callable[[int], None]) -> None:
    """Gives each idle worker the last part of `waiting`, until all parts are built."""
    busy: dict[Connection, tuple[Part, int]] = {}
    finished = 0
    while waiting or busy:
        while waiting and idle:
            busy[worker := idle.pop()] = waiting.pop(), 0
            with contextlib.suppress(ConnectionError):  # a dead worker is noticed below
                worker.send(busy[worker][0])
        on_bytes_read(finished + sum(done for _, done in busy.values()))
        for worker in cast(list[Connection], wait(busy, _QUIET_SECONDS)):
            part, _ = busy.pop(worker)
            if (done := _receive_report(worker, part)) is None:
                finished += part.bytes
                idle.append(worker)
            else:
                busy[worker] = part, done
    on_bytes_read(finished)


def _receive_report(worker: Connection, part: Part) -> int | None:
    """Returns the bytes of its part that a worker has read, or None once the part is done."""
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
