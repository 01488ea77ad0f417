"""Megatron's weights and checkpoints, judged by TorchTitan, by `transformers` and by an unbroken run."""

import pytest
import torch

from tests.backends.megatron.ranks import run_cases
from tests.support.configs import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SHARED = f"{SMALL} optimizer.lr=0.01 optimizer.warmup_steps=2 train.global_batch_size=8 train.local_batch_size=2"
QWEN_MOE = "model=qwen3_tiny model.moe.n_experts=4 model.moe.top_k=2 model.moe.ffn_dim=32 model.moe.normalize=true"
DEEPSEEK = "model=deepseek_v3_tiny model.moe.bias_rate=0.02"
SOFTMAX = f"{DEEPSEEK} model.moe.score=softmax model.moe.normalize=false"
GROUPS = "model.moe.n_groups=4 model.moe.top_groups=2 model.moe.top_k=4 model.moe.scale=2.5"
# Each model, the layout that saves it, and another that resumes it.
MODELS = {
    "llama": ("model=llama3_tiny model.rope_original_len=16", "parallelism=fsdp", "parallelism.tp=2"),
    "llama_tied": ("model=llama3_tiny model.tie_embeddings=true", "parallelism=ddp", "parallelism.pp=2"),
    "qwen_tied": ("model=qwen3_tiny model.tie_embeddings=true", "parallelism.pp=2", "parallelism=fsdp"),
    "qwen_moe": (f"{QWEN_MOE} model.moe.aux_scope=sample", "parallelism.tp=2", "parallelism.ep=2"),
    "deepseek": (DEEPSEEK, "parallelism=fsdp_ep", "parallelism=fsdp"),
    "deepseek_yarn": (
        f"{DEEPSEEK} {GROUPS} model.rope_original_len=16 model.mla.yarn_mscale=0.7 model.mla.q_rank=32",
        "parallelism=ddp",
        "parallelism=fsdp_ep",
    ),
}
# `transformers` has no bias for these, so they are compared with TorchTitan alone.
SOFTMAX_BIAS = {"qwen_bias": f"{QWEN_MOE} model.moe.bias_rate=0.02", "deepseek_bias": f"{SOFTMAX} {GROUPS}"}
EXACT_RESUMES = {
    "fsdp": "model=llama3_tiny precision=bf16",
    "ddp": "model=llama3_tiny precision=bf16 parallelism=ddp +backend.overrides.hidden_dropout=0.1",
    "ep": f"{DEEPSEEK} train.even_routing=true",
}
TOKENS = torch.arange(64).view(2, 32) * 37 % 512


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def runs(root):
    cases, megatron = {}, f"{SHARED} backend=megatron checkpoint.every=3"
    every = MODELS | {name: (model, "parallelism=fsdp", None) for name, model in SOFTMAX_BIAS.items()}
    for name, (model, saving, resuming) in every.items():
        path = str(root / name)
        cases[name] = ["loop", f"{megatron} {model} {saving}", path]
        cases[f"{name} export"] = ["export", path]
        for backend in ("megatron", "torchtitan"):
            line = f"{SHARED} {model} backend={backend} parallelism=fsdp seed=1 checkpoint.init_from={path}-export"
            cases[f"{name} {backend}"] = ["loop", line, f"{path}-{backend}"]
        if resuming:
            cases[f"{name} logits"] = ["logits", f"{megatron} {model} parallelism=ddp", path, TOKENS.tolist()]
            cases[f"{name} resumed"] = ["resume_copy", f"{megatron} {model} {resuming}", path, f"{path}-resumed", 3]
    for name, line in EXACT_RESUMES.items():
        path = str(root / f"exact-{name}")
        cases[f"unbroken {name}"] = ["loop", f"{megatron} {line}", path]
        cases[f"broken {name}"] = ["resume_copy", f"{megatron} {line}", path, f"{path}-resumed", 3]

    # A run's own folder as the source: Megatron's for both backends, and TorchTitan's for Megatron.
    later = f"{SHARED} {DEEPSEEK} parallelism=fsdp seed=1 checkpoint.every=5 checkpoint.init_from="
    for backend in ("torchtitan", "megatron"):
        cases[f"{backend} from run"] = ["loop", f"{later}{root / 'deepseek'} backend={backend}", f"{root}/{backend}"]
        again = f"{later}{root / 'torchtitan'} backend={backend}"
        cases[f"{backend} from torchtitan"] = ["loop", again, f"{root}/{backend}-again"]
    softmax = f"{SHARED} {SOFTMAX_BIAS['qwen_bias']} parallelism=fsdp seed=1 checkpoint.init_from={root}/qwen_bias"
    for backend in ("torchtitan", "megatron"):
        cases[f"{backend} with its bias"] = ["loop", f"{softmax} backend={backend}", f"{root}/{backend}-bias"]
    return run_cases(2, cases)


def figures(metrics, names=("loss", "grad_norm", "lr")):
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5]
    return [line[name] for line in metrics for name in names]


@pytest.mark.parametrize("model", [*MODELS, *SOFTMAX_BIAS])
def test_from_the_same_export_both_backends_take_the_same_five_steps(runs, model):
    assert figures(runs[f"{model} megatron"]) == pytest.approx(figures(runs[f"{model} torchtitan"]), rel=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_transformers_computes_our_logits_from_the_export(runs, root, model):
    from transformers import AutoModelForCausalLM

    ours = torch.tensor(runs[f"{model} logits"])
    theirs, report = AutoModelForCausalLM.from_pretrained(root / f"{model}-export", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    torch.testing.assert_close(theirs(TOKENS).logits, ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model", MODELS)
def test_a_run_goes_on_under_another_layout(runs, model):
    assert runs[f"{model} resumed"][3]["time"] > runs[model][4]["time"] > runs[f"{model} resumed"][2]["time"]
    assert figures(runs[f"{model} resumed"]) == pytest.approx(figures(runs[model]), rel=1e-5)


@pytest.mark.parametrize("layout", EXACT_RESUMES)
def test_a_resume_is_bit_identical_in_bf16_and_with_random_numbers_too(runs, layout):
    assert runs[f"broken {layout}"][3]["time"] > runs[f"unbroken {layout}"][4]["time"]
    assert figures(runs[f"broken {layout}"]) == figures(runs[f"unbroken {layout}"])


@pytest.mark.parametrize("backend", ["megatron", "torchtitan"])
def test_either_backend_starts_from_a_megatron_run_as_from_its_export(runs, root, backend):
    assert figures(runs[f"{backend} from run"]) == figures(runs[f"deepseek {backend}"])
    assert not list((root / backend).glob(".converted*"))


def test_a_bias_that_no_export_can_hold_passes_between_the_backends(runs):
    converted, loaded = (figures(runs[f"{backend} with its bias"]) for backend in ("torchtitan", "megatron"))
    assert converted == pytest.approx(loaded, rel=1e-4)
    assert converted != pytest.approx(figures(runs["qwen_bias torchtitan"]), rel=1e-3)


def test_megatron_starts_from_a_torchtitan_run_as_torchtitan_does(runs):
    expected = figures(runs["torchtitan from torchtitan"])
    assert figures(runs["megatron from torchtitan"]) == pytest.approx(expected, rel=1e-4)
