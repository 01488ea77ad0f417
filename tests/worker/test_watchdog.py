"""How the watchdog tells a rank that hangs from one that only waits for it."""

import traceback

import pytest

from primus.worker.watchdog import waits_for


@pytest.mark.parametrize(
    ("file", "line", "is_waiting"),
    [
        ("site-packages/torch/distributed/distributed_c10d.py", "work.wait()", True),
        ("primus/training/step.py", "return total.item()", True),
        ("site-packages/torch/cuda/__init__.py", "return torch._C._cuda_synchronize()", True),
        ("primus/data/text/loader.py", "return file.read()", False),
    ],
)
def test_a_rank_that_waits_for_a_collective_or_its_gpu_is_not_blamed(file, line, is_waiting):
    assert bool(waits_for(traceback.StackSummary.from_list([(file, 1, "function", line)]))) == is_waiting
