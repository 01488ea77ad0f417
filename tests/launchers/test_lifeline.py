"""What a child of the launcher starts with."""

import signal
import subprocess
import sys

import pytest

from primus.launchers import lifeline


def signals(status, field):
    mask = int(status.partition(f"{field}:")[2].split()[0], 16)
    return {number for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGPIPE) if mask >> (number - 1) & 1}


@pytest.mark.parametrize(("is_rank", "blocked"), [(True, {signal.SIGTERM}), (False, set())])
def test_only_a_rank_has_sigterm_held_back_and_the_launcher_keeps_its_own_signals(is_rank, blocked):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    child = lifeline.Child(["cat", "/proc/self/status"], is_rank=is_rank, stdout=subprocess.PIPE, text=True)
    status = child.communicate()[0]
    assert (signals(status, "SigBlk"), signals(status, "SigIgn")) == (blocked, {signal.SIGUSR2})
    assert f"\nPid:\t{child.pid}\n" in status
    assert signal.pthread_sigmask(signal.SIG_BLOCK, []) == before


def test_a_child_whose_parent_has_already_gone_starts_nothing(tmp_path):
    done = subprocess.run([sys.executable, "-P", lifeline.__file__, "exec", "0", "touch", tmp_path / "started"])
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
