"""Whole jobs on the GPU's paths. `make test-gpu` runs them on hardware, and `make test-softgpu` on a software GPU."""

import os
import subprocess
import sys

import pytest

from primus.hardware.detect import local_gpus
from primus.hardware.match import precisions_of
from primus.kernels.catalog import is_installed
from primus.plan.memory import GPU_RUNTIME_GIB
from primus.tasks.preflight.probes import probe_rdma
from tests.support.command import losses, metrics, result, succeed

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
SHORT = "gpus_per_node=1 train.steps=4 train.compile=false optimizer.lr=1e-3 train.local_batch_size=2"
LLAMA = f"{SHORT} model.n_layers=2"
MODELS = {
    "llama": LLAMA,
    "deepseek": f"{SHORT} model=deepseek_v3_tiny model.n_layers=2 model.moe.n_dense_layers=0",
    "transformers": f"{LLAMA} backend=transformers",
    "wan": f"{SHORT} model=wan2.2_tiny flow.image_share=1",
}


def further(*values):
    """Marks a model that CI leaves out of a test. Each model compiles for half a minute on a software GPU."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folders = {}

    def run(line):
        if line not in folders:
            folders[line] = tmp_path_factory.mktemp("run")
            succeed(f"{line} run.dir={folders[line]}")
        return folders[line]

    return run


@pytest.mark.parametrize("model", MODELS)
def test_bf16_with_the_chosen_kernels_is_near_float32(run, model):
    chosen = run(MODELS[model])
    assert losses(chosen) == pytest.approx(losses(run(f"{MODELS[model]} precision=fp32")), rel=0.02)
    print(result(chosen)["kernels"])
    assert result(chosen)["kernels"]["attention"]["trials"]["sdpa"]["problem"] is None


@pytest.mark.parametrize(
    "model",
    [
        further("llama"),
        pytest.param("deepseek", marks=pytest.mark.one_card(name="mi300x")),
        pytest.param("transformers", marks=pytest.mark.one_card(name="mi300x")),
        further("wan"),
    ],
)
def test_compiled_fp8_is_near_bf16(run, model):
    if "fp8" not in precisions_of(local_gpus()[0]):
        pytest.skip("this GPU has no FP8")
    compiled = "train.compile=true train.activation_checkpoint=selective kernels.attention=sdpa"
    fp8 = run(f"{MODELS[model]} precision=fp8 {compiled}")
    assert result(fp8)["engine"]["fp8_layers"] > 0
    assert losses(fp8) == pytest.approx(losses(run(MODELS[model])), rel=0.05)
    assert [check["passed"] for kind in ("fp8", "compile") for check in result(fp8)["trials"][kind]] == [True, True]


@pytest.mark.parametrize(
    ("model", "line"),
    [
        ("llama", "precision=fp8_delayed kernels.fused=triton precision.output=true"),
        further("llama", "precision=fp8 kernels.fused=triton train.activation_checkpoint=attention"),
        further("llama", "precision=fp8_delayed kernels.fused=inductor"),
        further("deepseek", "precision=fp8_delayed kernels.fused=triton"),
        further("transformers", "precision=fp8_delayed"),
    ],
)
def test_the_compiled_fused_block_and_delayed_scaling_are_near_bf16(run, model, line):
    if "fp8" not in precisions_of(local_gpus()[0]):
        pytest.skip("this GPU has no FP8")
    fp8 = run(f"{MODELS[model]} {line} train.compile=true kernels.attention=sdpa")
    assert losses(fp8) == pytest.approx(losses(run(MODELS[model])), rel=0.01)
    assert [check["passed"] for kind in ("fp8", "compile") for check in result(fp8)["trials"][kind]] == [True, True]
    assert ("feed_forward.w13" in result(fp8)["engine"].get("fp8_layer_names", ())) == (model == "llama")


@pytest.mark.parametrize("model", ["llama", "wan", further("deepseek"), further("transformers")])
@pytest.mark.one_card(name="mi355x")
def test_two_compiled_policies_are_near_eager_blocks(run, model):
    policies = "train.compile=true train.activation_checkpoint=projections train.lighter_layers=1"
    assert losses(run(f"{MODELS[model]} {policies}")) == pytest.approx(losses(run(MODELS[model])), rel=0.02)
    assert result(run(f"{MODELS[model]} {policies}"))["trials"]["compiled"]


@pytest.mark.parametrize(
    ("kind", "attention"),
    [
        ("gemma2", "auto"),  # which checks FlexAttention too
        ("gpt_oss", "auto"),
        further("mixtral", "auto"),
        further("gemma2", "flex"),
        further("mixtral", "flex"),
        further("gpt_oss", "flex"),
    ],
)
@pytest.mark.one_card(name="mi300x")
def test_experts_windows_caps_and_sinks_pass_the_self_check_and_are_near_float32(run, tmp_path, kind, attention):
    from tests.support.tiny_models import write_model

    head_dim = 16 if attention == "flex" else 64  # FlexAttention's kernels take seconds to compile for wide heads
    line = f"{SHORT} model={write_model(tmp_path, kind, hidden_size=256, head_dim=head_dim)} train.seq_len=256"
    fast = run(f"{line} train.compile=true kernels.attention={attention}")
    assert result(fast)["engine"]["self_check"]["passed"]
    assert losses(fast) == pytest.approx(losses(run(f"{line} precision=fp32")), rel=0.02)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    from tests.support.chats import write_chat_model

    folder = tmp_path_factory.mktemp("chats")
    model = write_chat_model(folder / "model", "llama", hidden_size=256, num_attention_heads=4)
    return (
        f"gpus_per_node=1 model={model} train.seq_len=256 train.steps=6 train.local_batch_size=2 optimizer.lr=1e-3",
        folder,
    )


@pytest.mark.parametrize(
    ("backend", "data", "precision"),
    [
        ("torchtitan", "chat", "fp8"),
        ("transformers", "chat", "fp8"),
        ("transformers", "preference", "bf16"),
        further("torchtitan", "preference", "bf16"),
    ],
)
@pytest.mark.one_card(name="mi355x")
def test_a_compiled_lora_on_packed_conversations_is_near_float32_and_answers(run, chats, backend, data, precision):
    from tests.support.chats import write_chats

    shared, folder = chats
    path = write_chats(folder / f"{data}.jsonl", 40, pairs=data == "preference")
    line = f"{shared} backend={backend} data={data} data.path={path} lora.rank=8"
    answering = "generate.every=6 generate.max_tokens=4"
    fast = run(f"{line} precision={precision} train.activation_checkpoint=projections {answering}")
    assert result(fast)["kernels"]["attention"]["trials"]["varlen"]["problem"] is None
    assert result(fast)["trials"]["compiled"]
    assert losses(fast) == pytest.approx(losses(run(f"{line} precision=fp32 train.compile=false")), rel=0.05)
    assert (fast / "generations.jsonl").read_text().count("\n") == 4


def test_a_second_save_through_the_same_pinned_memory_resumes_as_an_undisturbed_run(run, tmp_path):
    line = f"{LLAMA} checkpoint.every=2 optimizer.warmup_steps=0 optimizer.min_lr_factor=1 train.steps=8"
    succeed(f"{line} train.steps=4 run.dir={tmp_path}")
    succeed(f"resume {tmp_path} train.steps=8")
    assert losses(tmp_path) == pytest.approx(losses(run(line)), rel=1e-3)


@pytest.mark.parametrize(
    "backend", ["torchtitan", pytest.param("megatron", marks=pytest.mark.hardware("Transformer Engine's kernels"))]
)
def test_mxfp8_passes_its_check_and_is_near_bf16(run, amd_libraries, backend):
    if "mxfp8" not in precisions_of(local_gpus()[0]):
        pytest.skip("this GPU has no MXFP8")
    line = LLAMA if backend == "torchtitan" else f"{LLAMA} backend=megatron"
    mx = run(f"{line} precision=mxfp8")
    assert result(mx)["trials"]["fp8"][0]["passed"]
    assert losses(mx) == pytest.approx(losses(run(line)), rel=0.05)


@pytest.mark.one_card(name="mi355x")
def test_experts_take_turbos_fp8_gemm(run, amd_libraries):
    if not is_installed("turbo"):
        pytest.skip("needs Primus-Turbo")
    line = f"{MODELS['deepseek']} precision=fp8 train.compile=true train.activation_checkpoint=selective"
    line += " kernels.attention=turbo kernels.fp8_linear=turbo"
    assert losses(run(line)) == pytest.approx(losses(run(MODELS["deepseek"])), rel=0.05)
    assert "moe.experts" in result(run(line))["engine"]["fp8_layer_names"]
    assert result(run(line))["kernels"]["grouped_mm"]["trials"]["turbo_fp8"]["problem"] is None


@pytest.mark.one_card(name="mi355x")
def test_compiled_experts_on_two_gpus_stay_finite_and_near_eager_ones(run):
    """AMD's NaN gradients came from a race, which one start-up check can miss."""
    if len(local_gpus()) < 2:
        pytest.skip("needs two GPUs")
    line = f"{MODELS['deepseek']} gpus_per_node=2 parallelism.ep=2 train.steps=30 train.seq_len=32"
    assert losses(run(f"{line} train.compile=true")) == pytest.approx(losses(run(line)), rel=0.02)


@pytest.mark.parametrize("library", ["aiter", "flash", "turbo"])
def test_a_job_may_take_its_attention_from_a_library(run, amd_libraries, library):
    """AITER's kernels then come from a cache of Primus's own."""
    if not is_installed(library):
        pytest.skip(f"needs {library}")
    folder = run(f"{LLAMA} kernels.attention={library}")
    assert result(folder)["kernels"]["attention"]["chosen"] == library
    assert losses(folder) == pytest.approx(losses(run(LLAMA)), rel=0.02)


def test_latent_attentions_memory_is_not_quadratic(hollow_if_software):
    code = (
        "import torch; from primus.kernels.attention import attention_kernel\n"
        "q, k, v = (torch.randn(1, 8192, 4, n, device='cuda').bfloat16().requires_grad_() for n in (192, 192, 128))\n"
        "attention_kernel('sdpa')(q, k, v, causal=True).sum().backward()\n"
        "print(torch.cuda.max_memory_allocated())"
    )
    scores = 4 * 8192**2 * 2
    assert int(subprocess.check_output([sys.executable, "-c", code])) < scores


@pytest.mark.hardware("an RDMA adapter")
def test_the_verbs_library_opens_the_adapters_that_the_kernel_lists():
    if not (found := probe_rdma(os.environ)).has_adapters:
        pytest.skip("needs an RDMA adapter")
    assert (found.fallback, found.doubt) == (None, None)


LAYOUTS = {
    "llama": ("dp_shard", "dp_replicate", "tp", "pp", "cp"),
    "deepseek": ("ep",),
    "ring": ("cp",),
    "transformers": ("dp_shard", "cp"),
    "megatron": ("dp_replicate", "tp", "pp"),
    "wan": ("dp_shard", "cp"),
}


@pytest.mark.parametrize(("model", "degree"), [(model, each) for model in LAYOUTS for each in LAYOUTS[model]])
@pytest.mark.one_card(name="mi355x")
def test_a_layout_of_two_gpus_has_the_losses_and_gradient_norms_of_one(run, model, degree):
    if len(local_gpus()) < 2:
        pytest.skip("needs two GPUs")
    line = LLAMA if model == "ring" else MODELS.get(model) or f"{LLAMA} backend={model}"
    method = "kernels.context=ring" * (model == "ring")
    shares_batch = degree in ("dp_shard", "dp_replicate", "ep")
    split = run(f"{line} gpus_per_node=2 parallelism.{degree}=2 {method} train.local_batch_size={2 - shares_batch}")
    for figure in ("loss", "grad_norm"):
        ours, alone = ([step[figure] for step in metrics(each)] for each in (split, run(line)))
        assert ours == pytest.approx(alone, rel=0.02), figure


@pytest.mark.hardware("TunableOp, the profiler's record of kernels, and the caching allocator's history")
def test_tuning_binding_and_profiling_leave_the_losses_alone(run):
    tuned = run(f"{LLAMA} kernels.tunable_op=true kernels.bind_numa=true profile.steps=4")
    assert losses(tuned) == pytest.approx(losses(run(LLAMA)), rel=0.02)
    assert sorted(path.name for path in (tuned / "profile").iterdir()) == [
        "step-4-rank0.memory.pickle",
        "step-4-rank0.trace.json.gz",
    ]


@pytest.mark.one_card(name="mi300x")
def test_llama_8bs_lora_fits_in_24_gib(run, hollow_if_software):
    line = "model=llama3_8b recipe=none gpus_per_node=1 lora.rank=16 train.seq_len=4096 train.steps=5"
    final = result(run(f"{line} train.global_batch_size=1 train.activation_checkpoint=full"))
    print(f"planned {final['plan']['peak_memory_gib']:.1f} GiB, measured {final['peak_memory_gib']:.1f}")
    assert final["peak_memory_gib"] + GPU_RUNTIME_GIB < 24


def test_the_planned_memory_is_within_a_fifth_of_the_measured(run, hollow_if_software):
    final = result(
        run("model=qwen3_0.6b recipe=none gpus_per_node=1 train.steps=5 train.local_batch_size=2 train.compile=false")
    )
    print(f"planned {final['plan']['peak_memory_gib']:.1f} GiB, measured {final['peak_memory_gib']:.1f}")
    assert final["plan"]["peak_memory_gib"] == pytest.approx(final["peak_memory_gib"], rel=0.2)
