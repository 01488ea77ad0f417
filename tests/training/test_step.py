"""Primus's own step: TorchTitan's native options keep their effect on it, and it does not wait for the device."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from primus.data.base import open_loader
from primus.plugins import backend_of
from tests.support.configs import SMALL, resolved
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


class Operators(TorchDispatchMode):
    """Records each operator's name, when it was called, and the kinds of device of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {each.device.type for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
        self.seen.append((str(func), time.perf_counter(), sorted(devices)))
        return func(*args, **kwargs or {})


def watch_step(engine, loader):
    batches, started = loader.next_step(), time.perf_counter()
    with Operators() as operators:
        engine.step(batches)
    names = [name.split(".")[1] for name, *_ in operators.seen]
    collectives = [each for each in operators.seen if each[0].startswith("c10d.")]
    return {
        "reads_before_update": names[: names.index("_fused_adamw_")].count("_local_scalar_dense"),
        "reads": names.count("_local_scalar_dense"),
        "times": [started, engine.arrived_at, collectives[0][1]],
        "devices": sorted({device for *_, devices in collectives for device in devices}),
    }


def step_on_a_gpu(line):
    dist.destroy_process_group()
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    eager = "kernels.attention=sdpa train.compile=false"  # nothing compiles while its operators are watched
    config = resolved(f"{SMALL} hw=generic gpus_per_node=1 {eager} {line}")
    engine = backend_of(config).build(config, torch.device("cuda", 0))
    return watch_step(engine, open_loader(config, 0))


def train(first_step):
    overrides = " ".join(f"+backend.overrides.{name}={value}" for name, value in NATIVE.items())
    config, engine, loader = build(f"{SMALL} {overrides}")
    engine.resume_at(first_step)
    steps = [engine.step(loader.next_step()) for _ in range(first_step, config.train.steps)]
    clipped = torch.cat([each.grad.flatten() for each in engine.trained_parameters().values()]).double().norm().item()
    found = {"lr": [step.lr for step in steps], "clipped": clipped, "metrics": steps[-1].metrics}
    return found | watch_step(engine, loader)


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


def test_unless_steps_may_be_rejected_no_value_is_read_from_the_device_before_the_update():
    assert results()["fresh"]["reads_before_update"] == 0 < results()["fresh"]["reads"]


def test_a_rank_notes_when_it_arrives_at_the_steps_first_collective():
    started, arrived, first_collective = results()["fresh"]["times"]
    assert started < arrived < first_collective


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torchtitan", "transformers", "megatron"])
def test_a_step_on_a_gpu_has_no_collective_on_the_cpu(backend):
    line = f"backend={backend} model=deepseek_v3_tiny optimizer.algorithm=muon"
    assert on_ranks(1, step_on_a_gpu, {"step": line}, preload="primus.training.step")["step"]["devices"] == ["cuda"]
