"""What a CPU cannot show of a training step: its waits, its collectives, its reads of new memory, its compiling."""

import json
import os

import pytest
import torch
import torch.distributed as dist

from primus import api
from primus.data.base import open_loader
from primus.plugins import backend_of
from tests.softgpu.steps import DEEPSEEK, JOB, LLAMA, USUAL_WAITS, WAN, check_step
from tests.support.chats import write_chat_model, write_chats
from tests.support.command import succeed
from tests.support.ranks import on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.software_only, pytest.mark.slow]
TWO = "gpus_per_node=2"


@pytest.mark.parametrize(
    "line",
    [
        f"{LLAMA} {TWO} train.grad_accum=3",
        f"{LLAMA} {TWO} precision=fp8",
        pytest.param(
            f"{LLAMA} {TWO} precision=fp8_delayed kernels.fused=inductor train.grad_accum=2",
            marks=pytest.mark.one_card(name="mi300x"),
        ),
        f"{LLAMA} {TWO} backend=transformers train.grad_accum=2",
        f"{LLAMA} {TWO} backend=megatron train.grad_accum=2",
        f"{LLAMA} optimizer.algorithm=muon",
        f"{WAN} {TWO}",
    ],
    ids=["accumulation", "fp8", "fp8_delayed", "transformers", "megatron", "muon", "wan"],
)
def test_a_step_waits_only_for_its_results_and_reduces_by_plain_sums(counted, line):
    """Megatron reads its gradient norm before the update, and without Transformer Engine each rank's own first."""
    counts = counted(line)
    check_step(counts, USUAL_WAITS + 2 * ("megatron" in line))
    reductions = {name.split()[2] for name in counts.work if name.startswith("collective") and name.count(" ") == 2}
    assert "SUM" in reductions
    assert reductions <= {"SUM", "MAX"}


@pytest.mark.parametrize("ep", [1, 2])
def test_a_layer_of_experts_waits_for_rocms_grouped_gemms_and_under_ep_for_its_exchange(counted, ep):
    """ROCm's `_grouped_mm` reads its offsets on the host. Three matrices have three GEMMs each."""
    counts = counted(f"{DEEPSEEK} {TWO} parallelism.ep={ep} kernels.grouped_mm=torch")
    experts_load = 1
    check_step(counts, USUAL_WAITS + experts_load + 3 * 3 + (ep > 1))


@pytest.mark.parametrize("layout", ["parallelism.ep=2", "parallelism.cp=2 parallelism.ep=1"])
def test_an_auxiliary_loss_adds_no_wait(counted, layout):
    balanced = "model.moe.aux_loss=0.01 model.moe.aux_scope=layer"
    counts = counted(f"{DEEPSEEK} {TWO} {layout} {balanced} kernels.grouped_mm=torch")
    check_step(counts, USUAL_WAITS + 1 + 3 * 3 + ("ep=2" in layout))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    model, data = write_chat_model(folder / "model", "llama"), write_chats(folder / "chats.jsonl", 40)
    return f"{JOB} model={model} data=chat data.path={data} train.seq_len=128 kernels.attention=varlen"


def test_packed_chats_wait_once_more_for_their_trained_tokens(counted, chats):
    check_step(counted(f"{chats} lora.rank=8"), USUAL_WAITS + 1)


def two_steps_on_new_memory(line):
    """Returns the losses and gradient norms where new memory holds NaNs, and where it holds zeros."""
    store, rank = dist.PrefixStore(line, dist.distributed_c10d._get_default_store()), dist.get_rank()
    dist.destroy_process_group()
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=2)
    torch.cuda.set_device(rank)
    config, found = api.check(api.compose(line.split())).config, []
    for byte in (0xFF, 0):
        torch.ops.softgpu.fill_new_memory_with(byte)
        engine = backend_of(config).build(config, torch.device("cuda", rank))
        loader = open_loader(config, engine.data_rank)
        found.append([(step.loss, step.grad_norm) for step in (engine.step(loader.next_step()) for _ in range(2))])
    return found


@pytest.mark.parametrize(
    "line",
    [
        f"{LLAMA} model.vocab_size=32771 model.dim=64 train.seq_len=80",  # uneven shards, and a loss in chunks
        f"{LLAMA} precision=fp8 parallelism.tp=2",
        f"{DEEPSEEK} kernels.grouped_mm=torch parallelism.ep=2",  # whose padding no GEMM writes
        f"{DEEPSEEK} kernels.grouped_mm=torch backend=transformers parallelism=fsdp",
        f"{DEEPSEEK} backend=megatron",
        WAN,
    ],
    ids=["uneven", "fp8 and tp", "experts", "transformers", "megatron", "wan"],
)
@pytest.mark.one_card(name="mi300x")
def test_no_result_depends_on_what_new_memory_holds(line):
    line += f" {TWO}"
    preload = f"{api.check(api.compose(line.split())).config.backend.name}-gpu"
    with_nans, with_zeros = on_ranks(2, two_steps_on_new_memory, {"steps": line}, preload=preload)["steps"]
    assert with_nans == with_zeros


@pytest.mark.one_card(name="mi300x")
def test_a_run_on_another_node_reuses_the_first_ones_graphs_and_no_later_step_compiles(tmp_path):
    (tmp_path / "watch.py").write_text(
        "import json, os\n"
        "from torch._dynamo.utils import counters\n"
        "from primus.training.step import TorchEngine\n"
        "stock = TorchEngine.step\n"
        "def step(engine, batches):\n"
        "    result = stock(engine, batches)\n"
        "    with open(os.environ['TORCHINDUCTOR_CACHE_DIR'] + '.jsonl', 'a') as lines:\n"
        "        print(json.dumps({name: counters['inductor'][f'fxgraph_cache_{name}'] for name in ('hit', 'miss')}),"
        " file=lines)\n"
        "    return result\n"
        "TorchEngine.step = step\n"
    )
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(tmp_path)])
    watched = f"\"+env.PYTHONPATH='{path}'\" +backend.overrides.experimental.custom_import=watch"
    line, seen = f"{LLAMA} train.compile=true {watched} +env.XDG_CACHE_HOME={tmp_path}", {}
    for node in ("first", "second"):
        succeed(f"{line} +env.TORCHINDUCTOR_CACHE_DIR={tmp_path / node} run.dir={tmp_path / f'{node}-run'}")
        seen[node] = [json.loads(each) for each in (tmp_path / f"{node}.jsonl").read_text().splitlines()]
    assert seen["first"][0]["miss"] >= 3  # a block's two passes, and the loss
    assert seen["first"] == [seen["first"][0]] * 3
    assert seen["second"] == [{"hit": sum(seen["first"][0].values()), "miss": 0}] * 3
