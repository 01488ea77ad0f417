"""TorchTitan's native options keep their effect on Primus's own step."""

import functools

import pytest
import torch

from tests.support.configs import SMALL
from tests.support.ranks import on_ranks
from tests.support.training import build

pytestmark = pytest.mark.slow
NATIVE = {
    "optimizer.lr": 0.008,
    "lr_scheduler.warmup_steps": 2,
    "lr_scheduler.total_steps": 6,
    "lr_scheduler.decay_type": "linear",
    "lr_scheduler.min_lr_factor": 0.0,
    "training.max_norm": 0.01,
}


def train(first_step):
    overrides = " ".join(f"+backend.overrides.{name}={value}" for name, value in NATIVE.items())
    config, engine, loader = build(f"{SMALL} {overrides}")
    engine.resume_at(first_step)
    steps = [engine.step(loader.next_step()) for _ in range(first_step, config.train.steps)]
    clipped = torch.cat([each.grad.flatten() for each in engine._parts[0].parameters()]).double().norm().item()
    return {"lr": [step.lr for step in steps], "clipped": clipped, "metrics": steps[-1].metrics}


@functools.cache
def results():
    return on_ranks(1, train, {"fresh": 0, "resumed": 3})


def test_the_learning_rate_follows_the_native_schedule_also_after_a_resume():
    assert results()["fresh"]["lr"] == pytest.approx([0.004, 0.008, 0.008, 0.006, 0.004])
    assert results()["resumed"]["lr"] == pytest.approx([0.006, 0.004])


def test_gradients_are_clipped_to_the_native_norm():
    assert results()["fresh"]["clipped"] == pytest.approx(0.01, rel=1e-5)


def test_the_default_objective_reports_no_other_metrics():
    assert results()["fresh"]["metrics"] == {}
