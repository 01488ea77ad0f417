"""Profiling, the choice of kernels in a real run, and what is kept between runs."""

import gzip
import json
import os

import pytest
import torch

from primus.data.base import open_loader
from primus.data.loaders.prefetch import Prefetcher
from primus.hardware.host import bind_near
from primus.runs.folder import RunFolder
from primus.worker.monitor.profiling import uncovered
from primus.worker.startup.kernel_cache import TuningCache
from primus.worker.world import World
from tests.support.command import metrics, result, sabotage, succeed
from tests.support.configs import SMALL, resolved


@pytest.mark.slow
@pytest.mark.thorough
def test_a_profile_shows_the_wait_for_a_late_rank_and_a_resume_keeps_the_kernel(tmp_path):
    folder, late = tmp_path / "run", sabotage(tmp_path, rank=1, step=4, code="time.sleep(5)")
    done = succeed(
        f"{SMALL} hw=cpu gpus_per_node=2 profile.steps=[2,4] checkpoint.every=2 kernels.attention=sdpa_math "
        f"{late} run.dir={folder}"
    )
    waits = {line["step"]: line["communication_seconds"] for line in metrics(folder) if "communication_seconds" in line}
    assert list(waits) == [2, 4]
    assert 2.5 < waits[4] < metrics(folder)[3]["step_seconds"]
    assert [line["checkpoint_seconds"] > 0 for line in metrics(folder)] == [False, False, True, False, True]
    final = result(folder)
    assert final["tokens_per_second_per_device_spread"]["steps"] == 2, "steps 3 and 5: a traced one is slower"
    assert all(final["step_split"][part] > 0 for part in ("data", "compute", "communication", "checkpoint"))
    assert ", communication " in done.stdout

    trace = json.loads(gzip.decompress((folder / "profile" / "step-2-rank1.trace.json.gz").read_bytes()))
    assert "aten::_scaled_dot_product_attention_math" in {event.get("name") for event in trace["traceEvents"]}
    assert json.loads((folder / "profile" / "step-2-rank0.memory.json").read_text())["aten::mm"] > 0

    assert final["kernels"]["attention"]["trials"]["sdpa_math"]["problem"] is None
    succeed(["resume", folder, "train.steps=6"])
    assert result(folder)["kernels"] == final["kernels"]


def test_only_communication_that_nothing_hides_is_counted():
    assert uncovered([(0, 4), (2, 10), (20, 21)], [(1, 3), (8, 20.5)]) == 1 + 5 + 0.5


def test_a_prefetching_loader_gives_the_same_steps_and_saves_the_position_of_those_handed_out():
    plain, ahead, resumed = open_loader(resolved(), 0), *(Prefetcher(open_loader(resolved(), 0)) for _ in range(2))
    for _ in range(3):
        assert (ahead.next_step()[0].inputs == plain.next_step()[0].inputs).all()
        assert ahead.position() == plain.position()
    resumed.next_step()
    resumed.seek(ahead.position())
    assert (resumed.next_step()[0].inputs == plain.next_step()[0].inputs).all()


@pytest.mark.slow
@pytest.mark.thorough
def test_a_node_with_an_empty_compiler_cache_reuses_what_another_compiled(tmp_path, monkeypatch):
    from torch._dynamo.utils import counters
    from torch._inductor.utils import fresh_cache

    from primus.kernels.attention import attention_kernel

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    world, hits = World(0, 1, torch.device("cpu"), "1", None, None), []
    for lr, kernel in ((0.1, "sdpa_flash"), (0.2, "sdpa_flash"), (0.2, "sdpa_math")):
        torch.compiler.reset()
        counters.clear()
        with fresh_cache():
            cache = TuningCache(resolved(f"train.compile=true optimizer.lr={lr}"), RunFolder(tmp_path), world)
            cache.load()
            torch.compile(attention_kernel(kernel))(*[torch.ones(1, 8, 2, 8)] * 3, causal=True)
            cache.save()
        hits.append((counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]))
    assert hits == [(0, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize("near", ["{first},4000-4003", "4000-4003", "nonsense"])
def test_a_rank_is_bound_to_its_own_cpus_that_are_near_its_gpu_or_not_at_all(tmp_path, near):
    allowed = os.sched_getaffinity(0)
    (tmp_path / "0000:05:00.0").mkdir()
    (tmp_path / "0000:05:00.0" / "local_cpulist").write_text(near.format(first=min(allowed)) + "\n")
    if (child := os.fork()) == 0:
        bind_near("0000:05:00.0", tmp_path)
        os._exit(os.sched_getaffinity(0) != ({min(allowed)} if "first" in near else allowed))
    assert os.waitpid(child, 0)[1] == 0
