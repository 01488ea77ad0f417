"""What counts as a spike, as divergence, and as a slow rank."""

import math
import random

import pytest

from primus.config.schema.training import Health
from primus.worker.monitor.health import Watch


def spikes_in(losses, norms=None):
    watch, found = Watch(), []
    for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), 1):
        found += [step] if watch.spike_in(loss, norm, Health()) else []
        watch.add_step(loss, norm)
    return found, watch


def falling(steps, noise):
    draw = random.Random(0)
    return [(2 + 9 / math.sqrt(step)) * draw.lognormvariate(0, noise) for step in range(1, steps + 1)]


@pytest.mark.parametrize("noise", [0, 0.02, 0.1, 0.2])
def test_a_healthy_run_raises_no_alarm(noise):
    draw = random.Random(1)
    found, watch = spikes_in(falling(3000, noise), [draw.lognormvariate(0, 2 * noise) for _ in range(3000)])
    assert (found, watch.has_diverged) == ([], False)


def test_spikes_in_the_loss_and_in_the_norm_are_each_found_and_are_no_divergence():
    losses, norms = falling(600, 0.02), [1.0] * 600
    losses[299] *= 1.3
    losses[598] *= 5
    norms[399] = 6
    found, watch = spikes_in(losses, norms)
    assert (found, watch.has_diverged) == ([300, 400, 599], False)


@pytest.mark.parametrize(
    ("end", "has_diverged"), [([470] * 5, True), ([7] * 20, True), ([7] * 20 + [5] * 5, True), ([5] * 30, False)]
)
def test_a_run_that_blows_up_at_once_has_diverged_until_it_is_back_at_its_best(end, has_diverged):
    found, watch = spikes_in([6.6, 9, 77, 130, 310, 200, *end])
    assert (found[0], watch.has_diverged) == (3, has_diverged)


def test_a_slow_gpu_and_a_late_rank_are_told_from_the_usual_spread():
    from primus.worker.monitor.stragglers import slow_ranks

    times = [[0.01, 1.0], [0.09, 1.08], [0.01, 1.3], [0.4, 0.97], [0.02, 1.0]]
    slow = slow_ranks(times, step_seconds=2)
    assert list(slow) == [2, 3]
    assert "takes 30% longer" in slow[2] and "0.38 s after" in slow[3]


@pytest.mark.gpu
def test_the_gemms_that_compare_gpus_run_on_one():
    import torch

    from primus.worker.monitor.stragglers import gemm_seconds

    assert gemm_seconds(torch.device("cuda", 0)) > gemm_seconds(torch.device("cpu")) == 0
