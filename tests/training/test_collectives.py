"""Direct gathers and reductions against FSDP's own, FP8 shards against torchao's, and the choice among them."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from primus import api
from primus.backends.torchtitan.native_options import native_options
from primus.errors import Refusal
from primus.hardware.detect import local_gpus
from primus.hardware.environment import rank_variables
from primus.kernels.catalog import candidates
from primus.training.collectives import fp8_shards, reduction
from primus.worker.startup.collective_benchmark import time_collectives
from tests.support.configs import plan, resolved
from tests.support.ranks import on_ranks, on_tier
from tests.support.softgpu.counts import take_counts
from tests.support.softgpu.machine import Machine
from tests.support.training import build, whole

SHORT = "train.steps=2 train.compile=false train.local_batch_size=1 train.grad_accum=2 optimizer.lr=1e-2"
LLAMA = f"{SHORT} model.dim=64 model.n_layers=2 model.ffn_dim=96 train.seq_len=16"
BF16 = "precision.dtype=bfloat16"
FRUGAL = "train.keep_gathered=false train.defer_reduction=none"
DIRECT = "kernels.all_gather=direct kernels.reduce_scatter=direct"
EXPERTS = f"{SHORT} model=deepseek_v3_tiny model.n_layers=2 train.seq_len=16 {BF16} {FRUGAL}"
LAYOUTS = {
    1: {"one rank": f"{LLAMA} {BF16} {FRUGAL}"},
    2: {
        "BF16": f"{LLAMA} {BF16} {FRUGAL} train.activation_checkpoint=full",
        "FP8": f"{LLAMA} precision=fp8 {FRUGAL}",
        "deferred": f"{LLAMA} {BF16} train.keep_gathered=true train.defer_reduction=all model.tie_embeddings=true",
        "summed in BF16": f"{LLAMA} {BF16} {FRUGAL} precision.reduce_dtype=bfloat16",
        "replicas": f"{LLAMA} {BF16} {FRUGAL} parallelism=ddp",
        "experts": f"{EXPERTS} train.activation_checkpoint=full",
        "transformers": f"{LLAMA} {BF16} {FRUGAL} backend=transformers model.vocab_size=257",
        "Wan": f"{SHORT} model=wan2.2_tiny model.n_layers=2 flow.image_share=1 {BF16} {FRUGAL}",
    },
    4: {
        "HSDP": f"{LLAMA} {BF16} train.defer_reduction=replicas parallelism.dp_replicate=2",
        "TP": f"{LLAMA} precision=fp8 {BF16} {FRUGAL} parallelism=fsdp_tp",
    },
}
"""No more than two ranks add to any sum, so the order of the terms cannot change a bit."""


def train(line):
    """Returns the losses of two steps and of an evaluation after each, a sum of each weight, and the collectives."""
    _, engine, loader = build(line)
    figures = []
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        for batches in (loader.next_step(), loader.next_step()):
            figures += [engine.step(batches).loss, engine.evaluate(batches[:1])]
    weights = {name: whole(each).double().abs().sum().item() for name, each in engine.weights().items()}
    return {
        "figures": figures,
        "weights": weights,
        "exchanged": sorted({str(each[0][0].dtype) for each in exchanges.call_args_list}),
    }


def count_casts(line):
    """Trains with Primus's FP8 shards and then with torchao's own, and counts the casts of each."""
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor as Shard

    stock, casts, runs = Shard.fsdp_pre_all_gather, [], []

    def counted(shard, mesh):
        casts[-1] += 1
        return stock(shard, mesh)

    for context in (contextlib.nullcontext(), mock.patch.object(fp8_shards, "is_gathered_in_fp8", lambda _: False)):
        casts.append(0)
        with context, mock.patch.object(Shard, "fsdp_pre_all_gather", counted):
            runs.append(train(line))
    return {"casts": casts, "runs": runs}


def is_freed(line):
    _, engine, loader = build(line)
    engine.step(loader.next_step())
    storages = [
        weakref.ref(fp8._local_tensor._tensor.untyped_storage())
        for name, fp8 in engine._trained.items()
        if "w2" in name
    ]
    del engine
    gc.collect()
    return [each() is None for each in storages]


def benchmark(line):
    """Runs the kernel benchmark of the reduction, as it is, with a rank's rows left out, and with stale rows."""
    config, stock = resolved(f"{line} gpus_per_node=2"), reduction.DirectReduction._summed
    found = [time_collectives("reduce_scatter", config, ["direct"], torch.device("cpu"))["direct"].problem]
    with mock.patch.object(
        reduction.DirectReduction, "_summed", lambda self, rows, total: stock(self, rows[1:], total)
    ):
        timings = time_collectives("reduce_scatter", config, ["direct", "fsdp"], torch.device("cpu"))
    first, turn = {}, {}

    def stale(self, rows, total):  # it reads what an earlier round left in the buffer
        turn[self] = (turn.get(self, -1) + 1) % (3 * 3 * 2)  # each pass sends three weights of three blocks
        return stock(self, first.setdefault((self, turn[self]), rows.clone()).clone(), total)

    with mock.patch.object(reduction.DirectReduction, "_summed", stale):
        timings["stale"] = time_collectives("reduce_scatter", config, ["direct"], torch.device("cpu"))["direct"]
    return [*found, timings["direct"].problem, timings["fsdp"].problem, timings["stale"].problem]


def run_case(case):
    name, line = case
    return globals()[name](line)


@pytest.fixture(scope="module")
def results():
    found = {}

    def of(size):
        if size not in found:
            cases = {
                f"{name} {way}": ("train", f"{line} {way}")
                for name, line in LAYOUTS[size].items()
                for way in ("", DIRECT)
            }
            if size == 2:
                cases["casts"] = ("count_casts", f"{LAYOUTS[2]['FP8']} train.fuse_projections=false")
                cases["benchmark"] = ("benchmark", LAYOUTS[2]["BF16"])
                cases["freed"] = ("is_freed", f"{LAYOUTS[2]['FP8']} {DIRECT}")
            found[size] = on_ranks(size, run_case, cases)
        return found[size]

    return of


@pytest.mark.slow
@pytest.mark.parametrize(("size", "name"), [on_tier(size, size, name) for size in LAYOUTS for name in LAYOUTS[size]])
def test_direct_collectives_train_as_fsdps_own_do(results, size, name):
    own, direct = (results(size)[f"{name} {way}"] for way in ("", DIRECT))
    assert (direct["figures"], direct["weights"]) == (own["figures"], own["weights"])


@pytest.mark.slow
def test_bf16_gradients_travel_in_bf16_unless_they_were_added_up_first(results):
    exchanged = [results(2)[name]["exchanged"] for name in ("BF16 ", f"BF16 {DIRECT}", f"deferred {DIRECT}")]
    assert exchanged == [[], ["torch.bfloat16"], []]


@pytest.mark.slow
def test_a_sum_in_bf16_is_near_the_sum_in_float32_and_not_the_same(results):
    exact, rounded = (results(2)[name] for name in ("BF16 ", "summed in BF16 "))
    assert rounded["figures"] == pytest.approx(exact["figures"], rel=2e-3)
    assert rounded["weights"] != exact["weights"]


@pytest.mark.slow
def test_a_step_casts_each_fp8_weight_once_and_to_torchaos_bits(results):
    ours, torchaos = results(2)["casts"]["runs"]
    assert ours == torchaos
    weights, steps, evaluations, gathers = 2 * 7, 2, 2, 2 * 2
    assert results(2)["casts"]["casts"] == [weights * (steps + evaluations), weights * (steps * gathers + evaluations)]


@pytest.mark.slow
def test_a_reduction_that_drops_a_rank_loses_the_kernel_benchmark(results):
    right, wrong, fsdps, stale = results(2)["benchmark"]
    assert (right, fsdps) == (None, None)
    assert wrong.startswith("its gradient is off by")
    assert stale == "its gradient is off by 2 of FSDP's"


@pytest.mark.slow
def test_the_hooks_do_not_keep_a_discarded_model_alive(results):
    assert results(2)["freed"] == [True, True]


def test_weights_whose_rows_do_not_divide_among_the_ranks_are_not_gathered_in_fp8():
    """torchao would hand the all-gather shards of different sizes."""
    even, uneven = (plan(f"model=llama3_70b hw=mi355x precision=fp8 task=plan tune=false nodes={n}") for n in (2, 3))
    option = "quantize.linear.float8.enable_fsdp_float8_all_gather"
    assert [native_options(each.config)[option] for each in (even, uneven)] == [True, False]
    assert ["8,192 rows do not divide among 24 ranks" in " ".join(each.notes) for each in (even, uneven)] == [
        False,
        True,
    ]


def on_two_gpus(line):
    from torchao.float8.float8_training_tensor import hp_tensor_and_scale_to_float8

    torch.cuda.set_device(device := torch.device("cuda", dist.get_rank()))
    config = api.check(api.compose(line.split())).config
    timings = time_collectives("all_gather", config, ["direct", "copy_engines"], device)
    timings["reduction"] = time_collectives("reduce_scatter", config, ["direct"], device)["direct"]
    work = take_counts().work

    dtype = torch.float8_e4m3fnuz if config.hw.arch == "gfx942" else torch.float8_e4m3fn
    values, scale = torch.randn(1, 4096, device=device) ** 5, torch.tensor(37.3, device=device)
    ours = fp8_shards._compiled_cast()(fp8_shards.in_any_length(values), scale, dtype).view(1, -1)
    torchaos = hp_tensor_and_scale_to_float8(values, scale, dtype)._data
    return {
        "problems": {name: each.problem for name, each in timings.items()},
        "kernels": list(work),
        "has torchao's bits": torch.equal(ours.view(torch.uint8), torchaos.view(torch.uint8)),
    }


@pytest.mark.slow
@pytest.mark.softgpu
@pytest.mark.parametrize("card", ["mi355x", pytest.param("mi300x", marks=pytest.mark.exhaustive)])
def test_every_candidate_passes_its_check_on_a_gpu_with_compiled_casts_and_sums(use_machine, monkeypatch, card):
    use_machine(Machine(card, gpus=2))
    assert len(local_gpus()) == 2
    line = f"{LLAMA} {FRUGAL} hw={card} precision=fp8 train.compile=true model.dim=32 kernels.all_gather=copy_engines"
    for name, value in rank_variables(api.check(api.compose(line.split())).config, {}).items():
        monkeypatch.setenv(name, value)
    found = on_ranks(2, on_two_gpus, {"case": line}, preload="torchtitan-gpu Inductor-gpu")["case"]
    assert found["problems"] == {"direct": None, "copy_engines": None, "reduction": None}
    assert {"collective allgather_base on copy engines", "collective alltoall_base"} <= set(found["kernels"])
    assert sum(name.startswith("triton") for name in found["kernels"]) == 3, "the cast, and a first and a later sum"
    assert found["has torchao's bits"]


@pytest.mark.parametrize(
    ("line", "gathers", "reductions"),
    [
        ("", "direct fsdp", "direct fsdp"),
        ("+env.NCCL_CUMEM_ENABLE=1", "direct fsdp copy_engines", "direct fsdp"),
        ("+env.NCCL_CUMEM_ENABLE=1 nodes=2 parallelism=fsdp", "direct fsdp", "fsdp"),
        ("nodes=2 parallelism=fsdp precision.reduce_dtype=bfloat16", "direct fsdp", "direct fsdp"),
        ("parallelism=fsdp_pp", "fsdp", "fsdp"),
        ("lora.rank=8 checkpoint.init_from=null train.keep_gathered=true", "fsdp", "fsdp"),
    ],
)
def test_auto_tries_what_could_be_faster(line, gathers, reductions):
    config = resolved(f"model=llama3_8b hw=mi355x precision=bf16 task=plan tune=false {line}")
    assert (candidates(config, "all_gather"), candidates(config, "reduce_scatter")) == (
        gathers.split(),
        reductions.split(),
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("kernels.all_gather=direct", "needs weights that FSDP shards or casts"),
        ("kernels.all_gather=copy_engines gpus_per_node=2", "needs a GPU"),
        ("kernels.all_gather=copy_engines hw=mi355x nodes=2 parallelism=fsdp task=plan", "works within a node"),
        ("kernels.reduce_scatter=direct gpus_per_node=4 parallelism=fsdp_pp", "cannot go with parallelism.pp"),
        ("kernels.reduce_scatter=direct backend=megatron", "backend=megatron has no kernels.reduce_scatter=direct"),
        ("precision.reduce_dtype=bfloat16", "needs gradients in BF16. Add precision.dtype=bfloat16, or leave it out"),
    ],
)
def test_what_cannot_work_is_refused(line, cause):
    with pytest.raises(Refusal, match=cause):
        plan(line)


def test_the_plan_has_room_for_the_fp8_shards_that_a_step_keeps():
    line = f"model=llama3_70b hw=mi355x precision=fp8 task=plan tune=false {FRUGAL}"
    with_shards = plan(line).memory.parts["gathered"]
    with mock.patch("primus.backends.torchtitan.memory.keeps_fp8_shards", return_value=False):
        without = plan(line).memory.parts["gathered"]
    assert with_shards - without == pytest.approx(80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) / 8 / 2**30)
