"""Shows a run as it happens: a progress bar on a terminal, and plain lines in a log."""

import contextlib
import itertools
import shlex
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from primus.config.places import short_path
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.io.files import Tail
from primus.jobs.run import POLL_SECONDS, Observer
from primus.jobs.status import ASK_SECONDS, observe
from primus.launchers import Job
from primus.plan.estimate import Plan
from primus.plugins import task_of
from primus.reports.comparison import readable_speed
from primus.runs.folder import RunFolder, StopRequest
from primus.runs.metrics import steps_from_end
from primus.runs.result import Result
from primus.tasks.preprocess import tokenise
from primus.tasks.summary import duration, held_out, rewards
from primus.terminal import LINE_SECONDS, PROGRAM, Output


class Terminal(Output, Observer):
    """The command line's observer of a run. It prints the header, the steps and the summary, and handles Ctrl-C."""

    def starting(self, plan: Plan) -> None:
        task_of(plan.config).header(plan, self)

    def prepare_data(self, config: RunConfig) -> None:
        tokenise(config, self)

    def started(self, folder: RunFolder, job_id: str | None) -> None:
        self.rows([("folder", place := short_path(folder.path))])
        if job_id:
            self.say(f"Submitted as job {job_id}. Follow it: {PROGRAM} logs -f {shlex.quote(place)}")

    def follow(self, job: Job, config: RunConfig) -> Result:
        events = Tail(job.folder.events_file, from_end=True)
        newest = next(steps_from_end(job.folder), {}).get("time", 0.0)
        with _noting_signals() as signals, _steps_view(config, self) as show_step:
            while True:
                while signals:
                    _interrupt(job, signals.pop(), self)
                result = job.poll()
                steps = _steps_since(job.folder, newest)
                newest = steps[0]["time"] if steps else newest
                events.path = job.folder.events_file  # the folder may have been renamed
                for item in sorted([*steps, *events.read()], key=lambda item: item["time"]):
                    if "message" in item:
                        (self.warn if item["level"] == "warning" else self.say)(item["message"])
                    else:
                        show_step(item)
                if result:
                    return result
                time.sleep(POLL_SECONDS)

    def ended(self, config: RunConfig, folder: RunFolder, result: Result) -> None:
        task_of(config).summary(config, folder, result, self)


def _steps_since(folder: RunFolder, moment: float) -> list[dict[str, Any]]:
    """Returns the metrics of the steps that were logged after that moment, newest first.

    It goes by time and not by position in the file, since a resume cuts the file back to its checkpoint.
    """
    return list(itertools.takewhile(lambda line: line.get("time", 0.0) > moment, steps_from_end(folder)))


def wait_for_all(folders: Sequence[RunFolder], output: Output) -> None:
    """Waits until no run is queued or running, and prints a line for each change of status."""
    known: dict[RunFolder, str] = {}
    while True:
        observed = observe(folders)
        for seen in observed:
            if known.setdefault(seen.folder, seen.result.status) != seen.result.status:
                known[seen.folder] = seen.result.status
                output.say(f"[{seen.folder.path.name}] {seen.result.name}: {seen.result.status}")
        if not any(seen.is_live for seen in observed):
            return
        time.sleep(ASK_SECONDS)


def _interrupt(job: Job, number: int, output: Output) -> None:
    if job.outlives_launcher:
        raise RunFailure(f"No longer following the job. It keeps running, and `cancel {job.folder.path}` stops it.")
    again = job.folder.stop_request() is not None and number == signal.SIGINT
    job.folder.request_stop(StopRequest(signal.Signals(number).name, at_once=again))
    if not again:
        output.say("Stopping at the end of this step. Ctrl-C again ends the ranks at once, without saving.")


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    # Under nohup a hang-up is ignored, and stays so.
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    numbers = [signal.SIGINT, signal.SIGTERM, *hang_up]
    before = {number: signal.signal(number, lambda got, _: received.append(got)) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _steps_view(config: RunConfig, output: Output) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that shows a training step, or the progress of other work such as encoding clips."""
    total, recent, last_line = config.train.steps, deque[float](maxlen=20), 0.0
    columns = (MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}", markup=False))
    bar = Progress(*columns, console=output.console, transient=True, disable=not output.console.is_terminal)
    task = bar.add_task("starting", total=total if task_of(config).trains else 1)

    def show_step(record: dict[str, Any]) -> None:
        nonlocal last_line
        if "doing" in record:
            bar.update(task, completed=record["done"], total=record["total"], description=record["doing"])
            if bar.disable and (record["done"] == record["total"] or record["time"] - last_line > LINE_SECONDS):
                last_line = record["time"]
                output.say(f"{record['doing']} {record['done']:,}/{record['total']:,}")
            return
        step = record["step"]
        recent.append(record["step_seconds"])
        speed = readable_speed(record[f"{config.unit}_per_second_per_device"] * config.world_size)
        left = duration((total - step) * statistics.median_low(recent))
        figures = f"loss {record['loss']:.4f}  {speed} {config.unit}/s  {left} left"
        figures += f"  {reward_figures}" if (reward_figures := _rewards(record)) else ""
        bar.update(task, completed=step, total=total, description=figures)
        if bar.disable and (step % 10 == 0 or step == total or record["time"] - last_line > LINE_SECONDS):
            last_line = record["time"]
            output.say(f"step {step}/{total}  {figures}")
        if "eval_loss" in record:
            scores = [held_out(record["eval_loss"], record.get("eval_perplexity")), _rewards(record, "eval_")]
            output.say(f"step {step}: held-out {', '.join(filter(None, scores))}")

    with bar if not bar.disable else contextlib.nullcontext():
        yield show_step


def _rewards(record: dict[str, Any], prefix: str = "") -> str:
    margin, accuracy = (record.get(f"{prefix}reward_{name}") for name in ("margin", "accuracy"))
    return "" if margin is None or accuracy is None else rewards(margin, accuracy)
