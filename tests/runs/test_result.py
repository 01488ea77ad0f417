"""How the figures in result.json come from a run's steps."""

import tracemalloc

import pytest

from primus.runs.metrics import History
from primus.runs.result import Result, with_figures
from tests.support.configs import resolved


def lines(speeds, attempt="a", first=1):
    common = {"loss": 1.0, "peak_memory_gib": 2.0, "attempt": attempt}
    return [
        {"step": step, "tokens_per_second_per_device": speed, "step_seconds": 1 / speed, **common}
        for step, speed in enumerate(speeds, first)
    ]


def figures(metrics, line="hw=mi300x"):
    return with_figures(Result(flops_per_token=10**11), resolved(f"{line} dry_run=true"), metrics)


def test_speed_is_the_median_after_warm_up_and_mfu_uses_the_hardwares_peak():
    result = figures(lines([1, 2, 3, 5000, 7000, 6535]))
    assert result.tokens_per_second_per_device == 6535
    assert result.tflops_per_device == pytest.approx(653.5)
    assert result.mfu == pytest.approx(0.5)
    assert result.tokens_per_second_per_device_spread["min"] == 5000


def test_mfu_is_null_where_the_peak_is_unknown_and_one_step_gives_no_speed():
    assert figures(lines([1, 2]), "hw=generic").mfu is None
    assert figures(lines([1])).tokens_per_second_per_device is None


def test_after_a_resume_only_the_latest_start_is_timed():
    assert figures(lines([9] * 20) + lines([1, 1, 1, 4, 4, 4], "b", 21)).tokens_per_second_per_device == 4


def test_a_long_run_is_summed_up_without_holding_its_lines():
    speeds = ({"tokens_per_second_per_device": step % 101} for step in range(50_000))
    steps = ({**lines([1])[0], "step": step, **speed} for step, speed in enumerate(speeds, 1))
    tracemalloc.start()
    history = History(steps)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 50_000 * 64
    assert [line["step"] for line in history.losses.lines] == list(range(1, 50_001, 64))
    assert figures(history).tokens_per_second_per_device == 50
