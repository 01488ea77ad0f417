"""A pytest plug-in that records where the tests' time goes, and prints it by file.

Every run writes each test's seconds to a file in `.pytest_cache/durations`. A fixture's time goes to the first test
that uses it. `PYTEST_FLAGS=--keep-durations` also updates `tests/durations.json`, by which `scheduling.py` orders
the files.
"""

import contextlib
import json
import re
import time
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from tests.support.softgpu import machine

KEPT = Path(__file__).resolve().parents[1] / "durations.json"
_SHOWN_SECONDS = 5
_QUICK_SECONDS = 0.05
"""A phase shorter than this is taken to have started no process, since listing them takes milliseconds."""


def pytest_addoption(parser):
    parser.addoption("--keep-durations", action="store_true", help="write each file's seconds to tests/durations.json")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Durations(config))
    config.pluginmanager.register(CpuClock())


def kept_seconds():
    return json.loads(KEPT.read_text()) if KEPT.exists() else {}


def file_of(test):
    return test.partition("::")[0]


def cpu_seconds_of_children():
    """Returns the CPU time of all processes below this one, with those that have ended and been waited for."""
    own = psutil.Process()
    total = sum(own.cpu_times()[2:4])
    for process in own.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


class CpuClock:
    """Gives each report the CPU time of its phase. Unlike wall time, other work on the machine hardly changes it."""

    def __init__(self):
        self._own, self._children = 0, 0

    def pytest_collection_finish(self):
        self._own, self._children = time.process_time(), cpu_seconds_of_children()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        report, before = (yield), self._own + self._children
        self._own = time.process_time()
        if call.duration > _QUICK_SECONDS:
            self._children = cpu_seconds_of_children()
        report.cpu_seconds = max(0, self._own + self._children - before)
        return report


class Durations:
    def __init__(self, config):
        self._config, self._tests = config, defaultdict(lambda: {"seconds": 0, "cpu_seconds": 0})

    def pytest_runtest_logreport(self, report):
        self._tests[report.nodeid]["seconds"] += report.duration
        self._tests[report.nodeid]["cpu_seconds"] += getattr(report, "cpu_seconds", 0)  # a crashed worker's has none

    def pytest_terminal_summary(self, terminalreporter):
        if not self._tests:
            return
        seconds, cpu_seconds = self._by_file("seconds"), self._by_file("cpu_seconds")
        record = self._config.rootpath / ".pytest_cache" / "durations" / f"{self._name_of_run()}.json"
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(self._tests, indent=1) + "\n")
        if self._config.option.keep_durations and not machine.is_in_use():  # a card runs only a few of a file's tests
            kept = kept_seconds() | {file: round(each) for file, each in seconds.items()}
            kept = {file: each for file, each in kept.items() if (self._config.rootpath / file).exists()}
            KEPT.write_text(json.dumps(kept, indent=1, sort_keys=True) + "\n")

        terminalreporter.section("durations by file")
        terminalreporter.line(f"{'wall s':>7} {'CPU s':>7}")
        for file in sorted(seconds, key=seconds.get, reverse=True):
            if seconds[file] >= _SHOWN_SECONDS:
                terminalreporter.line(f"{seconds[file]:7.0f} {cpu_seconds[file]:7.0f}  {file}")
        total = f"{sum(seconds.values()):7.0f} {sum(cpu_seconds.values()):7.0f}"
        terminalreporter.line(f"{total}  in all. Each test's are in {record.relative_to(self._config.rootpath)}.")

    def _name_of_run(self):
        """Names this run's record. CI runs pytest several times, and keeps a record of each."""
        card = machine.this_machine().card_name if machine.is_in_use() else "cpu"
        return "-".join([card, *re.findall(r"\w+", self._config.option.markexpr)])

    def _by_file(self, figure):
        totals = defaultdict(float)
        for test, figures in self._tests.items():
            totals[file_of(test)] += figures[figure]
        return totals
