"""The memory model and the list of messages, held against real steps and against arithmetic."""

import functools
from collections import Counter

import pytest

from primus.backends.megatron import Megatron
from primus.backends.megatron.placement import pipeline_stages, stage_layers
from primus.families import parameters
from primus.families.decoder import flops_per_token
from tests.backends.megatron.ranks import run_cases
from tests.support.configs import plan, resolved

SHARED = "backend=megatron model.n_layers=3 train.seq_len=64 train.local_batch_size=4"
QWEN_MOE = "model=qwen3_tiny model.moe.n_experts=8 model.moe.top_k=2 model.moe.ffn_dim=64 train.even_routing=true"
FULL, SELECTIVE = "train.activation_checkpoint=full", "train.activation_checkpoint=selective"
RUNS = [
    "parallelism=ddp",
    "parallelism=ddp precision=bf16 train.loss=plain model.vocab_size=4096",
    f"parallelism=ddp model=qwen3_tiny model.tie_embeddings=true {SELECTIVE}",
    "parallelism=fsdp model.vocab_size=4096",
    f"parallelism=fsdp precision=bf16 train.grad_accum=2 {FULL}",
    f"parallelism=fsdp model.dim=256 {FULL} +backend.overrides.recompute_num_layers=2",
    f"parallelism.tp=2 {FULL}",
    "parallelism.tp=2 model=qwen3_tiny train.loss=plain",
    "parallelism.pp=2",
    f"{QWEN_MOE} parallelism.ep=2",
    "model=deepseek_v3_tiny train.even_routing=true",
]


@functools.cache
def tracked():
    return run_cases(2, {line: ["tracked", f"{SHARED} {line}"] for line in RUNS})


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("line", RUNS)
def test_the_memory_model_is_within_a_tenth_of_the_tensors_of_a_real_step(line):
    config = resolved(f"{SHARED} {line} gpus_per_node=2")
    assert Megatron().tensors(config).alive == pytest.approx(tracked()[line]["peak"], rel=0.1)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("line", [line for line in RUNS if "fsdp" in line or "tp" in line])
def test_the_planned_messages_carry_what_a_real_step_sends(line):
    planned = Counter()
    for each in Megatron().collectives(resolved(f"{SHARED} {line} gpus_per_node=2")):
        planned[each.op] += each.elements * each.calls
    for op in ("all_gather", "reduce_scatter"):
        assert planned[op] == pytest.approx(tracked()[line]["sent"][op], rel=0.02), op


@pytest.mark.parametrize("model", ["llama3_8b", "smollm2_135m", "qwen3_30b_a3b", "deepseek_v3_16b", "deepseek_v3_671b"])
def test_one_rank_holds_every_parameter_once(model):
    config = resolved(f"backend=megatron model={model} task=plan")
    (stage,) = pipeline_stages(config)
    assert stage.weights + stage.experts == parameters(config.model)


@pytest.mark.parametrize(("ranks", "bytes_per_parameter"), [(1, 18), (8, 6 + 12 / 8)])
def test_the_distributed_optimizer_takes_the_bytes_that_megatron_documents(ranks, bytes_per_parameter):
    """Megatron documents 6 + 12 / ranks, for BF16 weights with float32 gradients."""
    config = resolved(f"backend=megatron model=llama3_8b hw=mi300x task=plan parallelism=ddp gpus_per_node={ranks}")
    found = Megatron().tensors(config)
    assert found.weights + found.gradients + found.optimizer == bytes_per_parameter * 8_030_261_248


def test_the_distributed_optimizer_sends_each_weight_and_gradient_once_a_step():
    config = resolved("backend=megatron model=llama3_8b hw=mi300x task=plan")
    sent = {each.op: each.bytes * each.calls for each in Megatron().collectives(config)}
    assert sent == pytest.approx({"all_gather": 2 * 8_030_261_248, "reduce_scatter": 4 * 8_030_261_248}, rel=1e-6)


def test_the_work_of_a_step_is_the_models_flops_less_what_causality_saves():
    config = resolved("backend=megatron model=llama3_8b hw=mi300x task=plan")
    work, tokens = Megatron().work(config), config.units_per_step / 8
    assert work.matmul_flops == pytest.approx(tokens * flops_per_token(config.model, 0), rel=1e-3)
    counted = tokens * (flops_per_token(config.model, 8192) - flops_per_token(config.model, 0))
    assert work.attention_flops == pytest.approx(counted / 2 * 3.5 / 3)


@pytest.mark.parametrize(
    ("layers", "stages", "expected"), [(8, 4, [2, 2, 2, 2]), (10, 4, [2, 3, 3, 2]), (3, 2, [2, 1])]
)
def test_left_over_layers_go_to_the_stages_without_embedding_or_loss(layers, stages, expected):
    stages_layers = stage_layers(resolved(f"model.n_layers={layers}").model, stages)
    assert [len(stage) for stage in stages_layers] == expected
    assert [layer for stage in stages_layers for layer in stage] == list(range(layers))


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("hw", ["mi300x", "mi355x"])
@pytest.mark.parametrize("model", ["llama3_8b", "llama3_70b"])
def test_every_recipe_fits_one_node(model, hw, precision):
    found = plan(f"backend=megatron model={model} hw={hw} precision={precision} task=plan")
    assert found.config.recipe == f"megatron/{model}/{hw}_{precision}"
    assert found.fits


def test_70b_fits_one_node_only_when_its_weights_are_sharded():
    assert not plan("backend=megatron model=llama3_70b hw=mi355x task=plan parallelism=ddp").fits


def test_the_planner_picks_a_layout_that_megatron_accepts():
    found = plan("backend=megatron model=llama3_405b hw=mi355x nodes=8 parallelism=auto task=plan")
    assert found.fits
    assert found.config.parallelism.cp == 1
