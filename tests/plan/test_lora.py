"""What the planner says of a language model's LoRA, against arithmetic and PyTorch's memory tracker."""

import re
from collections import Counter

import pytest

from primus import api
from primus.families.adapter_sizes import adapter_parameters
from primus.jobs.claim import claim_folder
from primus.plugins import backend_of, family_of
from primus.tasks.train import describe_training
from tests.plan import tracker
from tests.support.configs import plan as plan_of
from tests.support.configs import resolved
from tests.support.ranks import on_ranks

LLAMA_8B = ["model=llama3_8b", "hw=mi300x", "recipe=none", "gpus_per_node=1", "train.seq_len=4096", "lora.rank=16"]
DEEP = "model.dim=256 model.n_layers=6 model.ffn_dim=896 train.seq_len=256 train.local_batch_size=2 lora.rank=8"
SETTINGS = [
    "train.activation_checkpoint=none",
    "train.activation_checkpoint=full precision=bf16",
    "train.activation_checkpoint=projections",
    "train.activation_checkpoint=full model.vocab_size=8192",
    "train.activation_checkpoint=full gpus_per_node=8 train.keep_gathered=false",
    "train.activation_checkpoint=gemms gpus_per_node=8 train.keep_gathered=true",
    "train.activation_checkpoint=none gpus_per_node=8 train.keep_gathered=false precision=fp8",
]
LINES = [f"{DEEP} backend={backend} {each}" for backend in ("torchtitan", "transformers") for each in SETTINGS]
MOE = "model=qwen3_tiny model.moe.n_experts=16 model.moe.top_k=2 model.moe.ffn_dim=256 model.dim=256 model.n_layers=3"
MOE += " train.seq_len=256 train.local_batch_size=2 lora.rank=8 train.even_routing=true"
MOE += " gpus_per_node=8 train.keep_gathered=false"
LINES += [
    f"{MOE} backend=torchtitan parallelism.ep=8 train.activation_checkpoint=none",
    f"{MOE} backend=transformers parallelism.ep=2 train.activation_checkpoint=full precision=fp8",
]


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_llama_8bs_lora_is_planned_in_24_gib_with_its_weights_in_bf16(backend):
    plan = api.plan([*LLAMA_8B, f"backend={backend}", "hw.memory_gib=24", "train.activation_checkpoint=full"])
    adapters = 41_943_040  # as peft counts rank 16 on all its linear layers
    assert plan.fits and adapter_parameters(plan.config.model, plan.config.lora) == adapters
    assert plan.memory.parts["weights"] * 2**30 == pytest.approx(2 * 8_030_261_248 + 4 * adapters)
    assert plan.memory.parts["optimizer"] * 2**30 == pytest.approx(8 * adapters)


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
@pytest.mark.parametrize(("memory_gib", "shards"), [(288, 1), (80, 8)])
def test_llama_70bs_fp8_weights_are_whole_where_they_fit_and_are_else_gathered_in_fp8(backend, memory_gib, shards):
    line = f"model=llama3_70b hw=mi355x precision=fp8 lora.rank=16 backend={backend} hw.memory_gib={memory_gib}"
    plan = api.plan([*line.split(), "train.local_batch_size=1", "train.grad_accum=1"])
    linear, others, adapters = 68_451_041_280, 2_102_665_216, 207_093_760
    assert plan.fits and plan.memory.parts["weights"] * 2**30 == (linear + 2 * others) / shards + 4 * adapters / 8
    gathers = [each for each in backend_of(plan.config).collectives(plan.config) if each.op == "all_gather"]
    sent = sum(each.bytes * each.calls for each in gathers if "block" in each.carries)
    assert sent == pytest.approx(2 * adapters if shards == 1 else 2 * (linear + 2 * adapters), rel=1e-3)
    assert ("FP8 weights whole on each rank" in describe_training(plan.config)) == (shards == 1)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("precision=fp8_delayed", "has no delayed scales. Use precision=fp8"),
        ("precision=mxfp4", "has no MX formats. Use precision=fp8"),
        ("precision=fp8 precision.all_gather=false", "has no effect on a LoRA"),
        ("precision=fp8 kernels.fp8_linear=torchao", "cannot take kernels.fp8_linear=torchao"),
        ("precision=fp8 +backend.overrides.training.enable_cpu_offload=true", "cannot take backend.overrides"),
    ],
)
def test_a_lora_refuses_the_fp8_settings_that_it_would_ignore(more, cause):
    with pytest.raises(api.Refusal, match=cause):
        resolved(f"lora.rank=4 {more}")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("lora.targets=experts", "has no routed experts for lora.targets=experts. Use lora.targets=all"),
        ("model=wan2.1_tiny lora.targets=experts", "has no routed experts"),
        ("lora.routed_experts=false", "is for a LoRA with lora.targets=all, of a model that has routed experts"),
        (
            "model=deepseek_v3_tiny lora.targets=experts lora.routed_experts=false",
            "is for a LoRA with lora.targets=all",
        ),
        ("model=deepseek_v3_16b hw=mi355x kernels.dispatch=deepep", "does not serve a LoRA"),
    ],
)
def test_a_lora_is_refused_where_its_settings_for_experts_cannot_work(line, cause):
    with pytest.raises(api.Refusal, match=cause):
        resolved(f"lora.rank=4 {line}")


@pytest.mark.parametrize(("precision", "item"), [("", 2), ("precision=fp8 precision.experts=true", 1)])
def test_gpt_oss_120bs_lora_fits_one_node_with_an_eighth_of_the_experts_on_each_gpu(precision, item):
    plan = api.plan(["model=gpt_oss_120b", "hw=mi355x", "lora.rank=16", *precision.split()])
    experts, attention = 36 * 128 * 2880 * (5760 + 2880), 36 * 2880 * 2 * (4096 + 512)
    adapters = 36 * 16 * (128 * (2880 + 5760 + 2880 + 2880) + 4 * 2880 + 2 * (4096 + 512))
    assert plan.fits and adapter_parameters(plan.config.model, plan.config.lora) == adapters
    held = item * (experts / 8 + attention) + 2 * 2 * 201_088 * 2880 + 4 * adapters / 8
    assert plan.memory.parts["weights"] * 2**30 == pytest.approx(held, rel=0.005)
    gathers = [each for each in backend_of(plan.config).collectives(plan.config) if each.op == "all_gather"]
    assert [each.carries for each in gathers] == ["block adapters"]


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_a_stored_lora_from_before_experts_were_adapted_goes_on_without_them(tmp_path, precision):
    line = f"model=deepseek_v3_tiny lora.rank=4 lora.targets=all precision={precision} run.dir={tmp_path}/run"
    folder, lock = claim_folder(plan_of(line))
    lock.close()
    file = folder.path / "config.yaml"
    file.write_text(re.sub(r" *routed_experts: true\n", "", file.read_text()))
    again = resolved(line)
    assert (again.lora.adapts_experts, again.precision.experts) == (False, precision == "fp32")


def test_a_lora_recomputes_only_what_it_must():
    policies = [api.plan([*LLAMA_8B, f"hw.memory_gib={gib}"]).config.train.activation_checkpoint for gib in (22, 192)]
    assert policies == ["full", "none"]


def test_frozen_weights_cost_four_flops_where_trained_ones_cost_six():
    lora, full = (family_of(each.config).flops(each.config) for each in map(api.plan, (LLAMA_8B, LLAMA_8B[:-1])))
    multiplied = 8_030_261_248 - 128_256 * 4096
    assert full["flops_per_token"] - lora["flops_per_token"] == 2 * multiplied - 6 * 41_943_040


@pytest.mark.slow
@pytest.mark.thorough
def test_the_planned_tensors_and_collectives_are_those_of_a_real_step():
    found = on_ranks(1, tracker.track_in_fake_group, dict(zip(LINES, LINES, strict=True)))
    ratios = {line: backend_of(run := resolved(line)).tensors(run).alive / found[line]["peak"] for line in LINES}
    assert ratios == pytest.approx(dict.fromkeys(LINES, 1), abs=0.1)
    for line in LINES:
        sent, planned = Counter(), Counter()
        for op, _, elements in found[line]["messages"]:
            sent[op] += elements * (elements > 1)
        for each in backend_of(config := resolved(line)).collectives(config):
            planned[each.op] += each.elements * each.calls
        if config.model.n_moe_layers:  # the plan leaves out the sum of the experts' loads, a number for each expert
            assert sent.pop("all_reduce") <= 2 * config.model.n_layers * config.model.moe.n_experts
        assert +sent == pytest.approx(planned, rel=0.01), line
