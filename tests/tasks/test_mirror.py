"""Rank 0 of four mirrored ranks. Mirroring takes over a process, so all cases run in one separate process."""

import json
import math
import subprocess
import sys

import pytest

from tests.support.command import ROOT
from tests.support.configs import SMALL, resolved

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SCHEDULE = "+backend.overrides.parallelism.pipeline_parallel_schedule"
LAYOUTS = {
    "ddp": f"{SMALL} parallelism=ddp",
    "experts, recomputed": "model=deepseek_v3_tiny model.n_layers=2 train.activation_checkpoint=selective",
    "pipeline": f"{SMALL} parallelism.pp=2 parallelism.tp=2",
    "interleaved": f"{SMALL} model.n_layers=6 parallelism.pp=2 {SCHEDULE}=Interleaved1F1B",
    "ulysses": "model=wan2.1_tiny parallelism.cp=2",
    "megatron pipeline": f"{SMALL} backend=megatron parallelism.pp=2 parallelism.tp=2",
    "megatron experts": "backend=megatron model=deepseek_v3_tiny model.n_layers=2",
}


def collectives():
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    def after(collective, size, *arguments, **options):
        collective(output := torch.full((size,), math.nan), *arguments, **options)
        return output.tolist()

    def reduced(**options):
        dist.all_reduce(tensor := torch.tensor([1, 2]), **options)
        return tensor.tolist()

    def traced(tensor):
        return functional.all_reduce(tensor + 1, "sum", dist.group.WORLD) + 1

    two, eight = torch.tensor([1.0, 2.0]), torch.arange(8.0)
    dist.all_gather_object(objects := [None] * 4, {"a": 1})
    dist.send_object_list(["shapes"], dst=1)
    dist.recv_object_list(received := [None], src=3)
    return {
        "sum": reduced(),
        "sum over a pair": reduced(group=dist.new_group([0, 2])),
        "max": reduced(op=dist.ReduceOp.MAX),
        "all-gather": after(dist.all_gather_into_tensor, 8, two),
        "reduce-scatter": after(dist.reduce_scatter_tensor, 2, eight),
        "all-to-all": after(dist.all_to_all_single, 8, eight),
        "more comes than goes": after(dist.all_to_all_single, 5, two, [2, 1, 1, 1], [2, 0, 0, 0]),
        "nothing goes": after(dist.all_to_all_single, 2, two[:0], [2, 0, 0, 0], [0, 0, 0, 0]),
        "compiled": torch.compile(traced, backend="aot_eager", fullgraph=True)(two).tolist(),
        "objects": objects + received,
    }


def gradient_norms(line, first_token=None):
    import torch

    from primus.data.base import open_loader
    from primus.plugins import backend_of
    from primus.tasks.measure.steps import within_own_vocabulary

    config = resolved(f"{line} gpus_per_node=4 train.local_batch_size=2")
    engine = backend_of(config).build(config, torch.device("cpu"))
    batches = open_loader(config, engine.data_rank).next_step()
    if first_token:
        batches[0].inputs[:, 0] = first_token
    return [engine.step(within_own_vocabulary(config, batches)).grad_norm for _ in range(2)]


@pytest.fixture(scope="module")
def seen():
    done = subprocess.run([sys.executable, "-m", "tests.tasks.test_mirror"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_each_collective_is_a_local_copy_and_a_sum_counts_every_rank(seen):
    assert seen["collectives"] == {
        "sum": [4, 8],
        "sum over a pair": [2, 4],
        "max": [1, 2],
        "all-gather": [1, 2] * 4,
        "reduce-scatter": [0, 1],
        "all-to-all": list(range(8)),
        "more comes than goes": [1, 2, 1, 2, 1],
        "nothing goes": [0, 0],
        "compiled": [9, 13],
        "objects": [{"a": 1}] * 4 + ["shapes"],
    }


def test_the_engines_find_the_timeout_that_it_was_given(seen):
    assert seen["timeout"] == 77


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_takes_steps_with_finite_gradients(seen, layout):
    assert all(0 < norm < math.inf for norm in seen[layout])


def test_another_tensor_parallel_ranks_token_does_not_blow_the_gradients_up(seen):
    assert max(seen["last token"]) < 10  # as a row of zeros, its gradient would grow 300 times in a norm


if __name__ == "__main__":
    from datetime import timedelta

    from primus.tasks.measure.mirror import join_mirror
    from primus.training.timeouts import world_timeout

    join_mirror(4, timedelta(seconds=77))
    found = {"collectives": collectives(), "timeout": world_timeout().total_seconds()}
    found["last token"] = gradient_norms(f"{SMALL} parallelism.tp=4", first_token=511)
    print(json.dumps(found | {name: gradient_norms(line) for name, line in LAYOUTS.items()}))
