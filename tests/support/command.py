"""The command line, as a user runs it."""

import contextlib
import io
import json
import os
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from primus.cli.main import main
from tests.support.forked_ranks import python_path

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Done:
    status: int
    stdout: str
    stderr: str

    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)


def words(line):
    return shlex.split(line) if isinstance(line, str) else [str(word) for word in line]


def primus(line):
    """Runs a command line in this process, which saves starting Python. The ranks are real processes all the same."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(words(line))
    return Done(status, out.getvalue(), err.getvalue())


def succeed(line):
    done = primus(line)
    assert done.status == 0, done.text
    return done


def start(line, **options):
    command = [sys.executable, ROOT / "launch.py", *words(line)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def with_plug_in(site, line):
    """Runs a command line in a process of its own, which can import the packages in `site`."""
    command, env = [sys.executable, ROOT / "launch.py", *words(line)], os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return Done(done.returncode, done.stdout, done.stderr)


def metrics(folder):
    path = Path(folder, "metrics.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(folder):
    return [line["loss"] for line in metrics(folder)]


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


def snapshot(folder):
    """Returns every path under the folder, with each file's content."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def wait_until(condition, seconds=240, pause=0.02):
    """Waits for a condition. A costly one is checked less often, to leave the CPU to the work that is awaited."""
    deadline, before = time.monotonic() + seconds, time.thread_time()
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(max(pause, min(5 * (time.thread_time() - before), 0.2)))
        before = time.thread_time()


def processes_of(folder):
    found = psutil.process_iter(["cmdline", "status"])
    return [each for each in found if str(folder) in (each.info["cmdline"] or []) and each.info["status"] != "zombie"]


def write_prose(path, characters=200_000):
    """Writes real English that every Python has: its language reference."""
    from pydoc_data.topics import topics

    path.write_text("\n".join(topics.values())[:characters], encoding="utf-8")
    return path


def sabotage(folder, *, rank, step, code, when="True"):
    """Overrides that make one rank run `code` as it begins a step, through the import hook of TorchTitan or the toy.

    The code can read `self.step`, which counts from 1, and `self.model_parts`.
    """
    Path(folder, "sabotage.py").write_text(
        "import glob, os, resource, signal, time, torch, types\n"
        "from primus.training.step import TorchEngine\n"
        "stock = TorchEngine.step\n"
        "def step(engine, batches):\n"
        "    self = types.SimpleNamespace(step=engine._steps_done + 1, model_parts=engine._parts)\n"
        f"    if os.environ['RANK'] == '{rank}' and self.step == {step} and {when}:\n"
        f"        {code}\n"
        "    return stock(engine, batches)\n"
        "TorchEngine.step = step\n"
    )
    return f"+env.PYTHONPATH={python_path(folder)} +backend.overrides.experimental.custom_import=sabotage"
