"""A pytest plug-in that hands the files to pytest-xdist's workers, the longest first.

A long file that started last would leave the other workers idle. A file's tests stay together, since they share their
ranks' results, and so do all the files that share the Slurm cluster.
"""

import math

import pytest
from xdist.scheduler import LoadScopeScheduling

from tests.support.durations import file_of, kept_seconds

SLURM = "tests/launchers/slurm/"


def group_of(test):
    return SLURM if test.startswith(SLURM) else file_of(test)


def longest_first(groups, seconds_by_file):
    """Sorts groups of tests by duration. One that has never been timed might be long, so it comes first."""

    def seconds(group):
        found = [each for file, each in seconds_by_file.items() if group_of(file) == group]
        return sum(found) if found else math.inf

    return sorted(groups, key=seconds, reverse=True)


class LongestFirst(LoadScopeScheduling):
    def _split_scope(self, nodeid):
        return group_of(nodeid)

    def _assign_work_unit(self, node):
        self.workqueue.move_to_end(longest_first(self.workqueue, kept_seconds())[0], last=False)
        super()._assign_work_unit(node)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return LongestFirst(config, log) if config.getvalue("dist") == "loadfile" else None
