"""DeepEP on two ranks with a stand-in for Primus-Turbo, against one rank that loops over all experts."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import silu

from primus.config.convert import updated
from primus.errors import Refusal, RunFailure
from primus.kernels.catalog import candidates, kinds_in_use
from primus.kernels.comparison import relative_error
from tests.support import faults
from tests.support.configs import SMALL, resolved
from tests.support.ranks import on_ranks
from tests.support.softgpu.machine import STAND_INS

TOKENS, DIM, EXPERTS, TOP_K = 24, 32, 8, 3
TINY = f"model=deepseek_v3_tiny {SMALL} train.global_batch_size=4 precision=bf16 gpus_per_node=2 model.moe.aux_loss=0.1"
ON_THE_RANK = {"kernels.dispatch": "deepep", "kernels.grouped_mm": "turbo"}


def call(case):
    sys.path.append(str(STAND_INS))
    return globals()[case[0]](*case[1:])


def errors_against_one_rank(favoured, scaling):
    from primus.kernels.deepep import DeepEp
    from primus.kernels.expert_projection import Projection

    torch.manual_seed(0)
    chosen = (torch.rand(2 * TOKENS, EXPERTS) + torch.tensor(favoured)).topk(TOP_K).indices
    shapes = (2 * TOKENS, DIM), (2 * TOKENS, TOP_K), (EXPERTS, 16, DIM), (EXPERTS, DIM, 16), (EXPERTS, 16, DIM)
    whole = x, scores, w1, w2, w3 = [(torch.randn(each) / 3).bfloat16().float().requires_grad_() for each in shapes]
    hidden = silu(torch.einsum("td,tkfd->tkf", x, w1[chosen])) * torch.einsum("td,tkfd->tkf", x, w3[chosen])
    wanted, upstream = torch.einsum("tkf,tkdf,tk->td", hidden, w2[chosen], scores), torch.randn(2 * TOKENS, DIM)

    def mine(tensor):
        return tensor.detach().chunk(2)[dist.get_rank()]

    experts, own = DeepEp(dist.group.WORLD, DIM, TOKENS, scaling), [mine(each).requires_grad_() for each in whole]
    weights = Projection(torch.cat([own[2], own[4]], 1)), Projection(own[3])
    out = experts(*own[:2], mine(chosen), *weights)
    got = [out, *torch.autograd.grad(out, own, mine(upstream))]
    errors = list(map(relative_error, got, map(mine, [wanted, *torch.autograd.grad(wanted, whole, upstream)])))
    with torch.no_grad():  # as in generation, where one rank may have more tokens than a training pass
        count, small = TOKENS if dist.get_rank() else 2, DeepEp(dist.group.WORLD, DIM, 2, scaling)
        out = small(own[0][:count], own[1][:count], mine(chosen)[:count], *weights)
    errors.append(relative_error(out, mine(wanted)[:count]))
    with pytest.raises(RunFailure, match="A training pass has 24 tokens"):
        small(*own[:2], mine(chosen), *weights)
    everyone = [None, None]
    dist.all_gather_object(everyone, errors)
    return torch.tensor(everyone).max().item()


def figures(line, changes):
    from primus.data.base import open_loader
    from primus.plugins import backend_of

    config = updated(resolved(f"{TINY} {line}"), changes)
    engine = backend_of(config).build(config, torch.device("cpu"))
    loader = open_loader(config, engine.data_rank)
    return [
        each for _ in range(3) for step in [engine.step(loader.next_step())] for each in (step.loss, step.grad_norm)
    ]


def benchmark(fault):
    from primus_turbo.pytorch.deep_ep import Buffer

    from primus.kernels.dispatch_benchmark import time_dispatch

    def loses_a_token(*given, combine=Buffer.combine, **named):
        rows, *others = combine(*given, **named)
        rows[-1] *= 1 - dist.get_rank()
        return rows, *others

    with pytest.MonkeyPatch.context() as patch:
        if fault == "loses a token":
            patch.setattr(Buffer, "combine", loses_a_token)
        elif fault:
            patch.setattr("primus_turbo.__version__", fault)
        faults.stand_in_for_inductor(lambda: False)
        config = resolved(f"{TINY} parallelism.ep=2 train.compile=true")
        timings = time_dispatch(config, ["all_to_all", "deepep"], torch.device("cpu"))
    return {name: each.problem or bool(each.seconds) for name, each in timings.items()} | {"buffers": Buffer.alive}


def benchmark_among_mirrored_ranks():
    """The group of experts is half of the job, as under `task=measure` on two nodes."""
    from primus.kernels.dispatch_benchmark import time_dispatch
    from primus.tasks.measure.mirror import join_mirror

    dist.destroy_process_group()
    join_mirror(8)
    config = resolved(f"{TINY} gpus_per_node=8 train.global_batch_size=8 parallelism.ep=4")
    return time_dispatch(config, ["deepep"], torch.device("cpu"))["deepep"].problem


LOADS = {"even": [0] * 8, "all on one rank": [1] * 4 + [0] * 4}
POLICIES = ("none", "selective", "full")
CASES = {
    **{
        f"{name} {scaling}": ("errors_against_one_rank", favoured, scaling)
        for name, favoured in LOADS.items()
        for scaling in (None, "tensorwise", "rowwise")
    },
    "no exchange": ("figures", "", {}),
    **{each: ("figures", f"parallelism.ep=2 train.activation_checkpoint={each}", ON_THE_RANK) for each in POLICIES},
    **{f"benchmark {fault}": ("benchmark", fault) for fault in (None, "loses a token", "0.3.2.dev48")},
}


@functools.cache
def results():
    return on_ranks(2, call, CASES)


@pytest.mark.slow
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize(("scaling", "tolerance"), [(None, 0.02), ("tensorwise", 0.15), ("rowwise", 0.15)])
def test_two_ranks_have_one_ranks_output_and_gradients_however_uneven_the_load(load, scaling, tolerance):
    """E4M3 rounds a value by 2.7%, and a gradient passes through up to 14 such roundings, which make 10%."""
    assert results()[f"{load} {scaling}"] < tolerance


@pytest.mark.slow
def test_a_model_trains_as_it_does_without_an_exchange_under_any_checkpointing():
    assert results()["none"] == pytest.approx(results()["no exchange"], rel=0.02)
    assert results()["none"] != results()["no exchange"]
    assert results()["selective"] == results()["full"] == results()["none"]


@pytest.mark.slow
def test_the_benchmark_times_both_ways_and_rules_out_a_deepep_that_is_wrong_on_one_rank():
    assert results()["benchmark None"].items() >= {"all_to_all": True, "deepep": True}.items()
    wrong = results()["benchmark loses a token"]
    assert ("its output is off by" in wrong["deepep"], wrong["deepep"][-9:], wrong["buffers"]) == (True, "on rank 1", 0)
    assert "0.3.2.dev48 can lose rows" in results()["benchmark 0.3.2.dev48"]["deepep"]


@pytest.mark.slow
def test_among_mirrored_ranks_deepep_agrees_with_their_all_to_all():
    assert on_ranks(1, call, {"problem": ["benchmark_among_mirrored_ranks"]})["problem"] is None


LARGE = "model=deepseek_v3_16b hw=mi355x tune=false launcher=slurm dry_run=true"
NATIVE = "+backend.overrides.parallelism.expert_parallel_comm_backend=deepep"


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("parallelism.ep=1", "spread over ranks"),
        ("hw=h100", "needs an AMD GPU"),
        ("kernels.grouped_mm=torch", "needs kernels.grouped_mm=turbo"),
        ("parallelism.tp=2", "cannot go with parallelism.tp"),
        ("nodes=2 gpus_per_node=4 parallelism.ep=8", "whole nodes of 8 GPUs"),
        ("nodes=8 parallelism.ep=64", "2 to 511 experts on each rank"),
        (NATIVE, "would ignore backend.overrides"),
    ],
)
def test_a_run_that_deepep_cannot_serve_is_refused(line, why):
    with pytest.raises(Refusal, match=f"kernels.dispatch=deepep .*{why}"):
        resolved(f"{LARGE} kernels.dispatch=deepep {line}")


def test_auto_tries_deepep_across_nodes_and_leaves_torchtitans_own_alone():
    assert candidates(resolved(f"{LARGE} nodes=2 parallelism.ep=16"), "dispatch") == ["all_to_all", "deepep"]
    assert "dispatch" not in kinds_in_use(resolved(f"{LARGE} {NATIVE}"))


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(("policy", "is_tried"), [("none", False), ("full", True)])
def test_auto_tries_deepep_only_if_its_buffers_fit(policy, is_tried):
    from types import SimpleNamespace

    from primus.worker.startup.dispatch_candidates import within_reach

    said, config = [], resolved(f"{LARGE} train.local_batch_size=4 train.activation_checkpoint={policy}")
    rank = SimpleNamespace(config=config, world=SimpleNamespace(gather=lambda each: [each]), say=said.append)
    assert within_reach(rank, ["all_to_all", "deepep"]) == ["all_to_all", "deepep"][: 1 + is_tried]
    assert ["worst-case buffers" in each for each in said] == [True] * (not is_tried)
