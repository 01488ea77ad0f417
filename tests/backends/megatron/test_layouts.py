"""Every accepted kind of layout computes what one rank computes."""

import functools

import pytest

from tests.backends.megatron.ranks import run_cases
from tests.support.configs import SMALL

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
SHARED = f"backend=megatron {SMALL} train.global_batch_size=8 train.local_batch_size=2 eval.every=1 eval.samples=6"
MODELS = {
    "llama": "model=llama3_tiny model.n_layers=3 model.vocab_size=510",
    "qwen_tied": "model=qwen3_tiny model.tie_embeddings=true",
    "qwen_moe": "model=qwen3_tiny model.moe.n_experts=4 model.moe.top_k=2 model.moe.ffn_dim=32",
    "deepseek": "model=deepseek_v3_tiny model.mla.q_rank=32 model.moe.n_experts=4",
}
DDP, TP, PP, EP = "parallelism=ddp", "parallelism.tp=2", "parallelism.pp=2", "parallelism.ep=2"
# The ranks, the overrides, and the models to try.
LAYOUTS = {
    "fsdp": (2, "", ["llama", "qwen_tied", "deepseek"]),
    "ddp": (2, DDP, ["llama", "qwen_tied", "deepseek"]),
    "tp": (2, TP, ["llama", "qwen_tied", "deepseek"]),
    "pp": (2, PP, ["llama", "qwen_tied", "deepseek"]),
    "ep": (2, EP, ["qwen_moe", "deepseek"]),
    "tp+ep": (2, f"{TP} {EP}", ["deepseek"]),
    "uneven fsdp": (4, "", ["llama"]),
    "hsdp": (4, "parallelism.dp_replicate=2", ["llama"]),
    "fsdp+tp": (4, TP, ["qwen_moe"]),
    "dp+pp": (4, PP, ["qwen_tied"]),
    "tp+pp": (4, f"{TP} {PP}", ["llama"]),
    "dp+tp+ep": (4, f"{TP} {EP}", ["qwen_moe"]),
    "pp+ep": (4, f"{PP} {EP}", ["deepseek"]),
}
PAIRS = [(model, layout) for layout, (*_, models) in LAYOUTS.items() for model in models]
# Settings that must not change the result: the model, its layout, and the setting.
VARIANTS = {
    "plain loss under tp": ("llama", "tp", "train.loss=plain"),
    "full recomputation": ("deepseek", "ep", "train.activation_checkpoint=full"),
    "some layers recomputed under fsdp": (
        "llama",
        "fsdp",
        "train.activation_checkpoint=full +backend.overrides.recompute_num_layers=2",
    ),
    "selective recomputation": ("deepseek", "fsdp", "train.activation_checkpoint=selective"),
    "no accumulation": ("llama", "ddp", "train.local_batch_size=4"),
    "no overlap": ("llama", "ddp", "+backend.overrides.overlap_grad_reduce=false"),
    "small buckets": ("llama", "ddp", "+backend.overrides.bucket_size=10000"),
    "larger microbatches": ("llama", "pp", "+backend.overrides.micro_batch_size=2"),
    "another attention kernel": ("llama", "ddp", "kernels.attention=sdpa_math"),
}
BF16 = [("llama", "fsdp"), ("deepseek", "ep"), ("qwen_tied", "pp")]
SUMMED_IN_BF16 = ["fsdp", "ddp", "hsdp"]


def line(model, layout=None, extra=""):
    group = "" if layout and DDP in LAYOUTS[layout][1] else "parallelism=fsdp"
    return f"{SHARED} {MODELS[model]} {group} {LAYOUTS[layout][1] if layout else ''} {extra}"


@functools.cache
def results(ranks):
    if ranks == 1:
        cases = {model: ["steps", line(model, extra="train.loss=plain")] for model in MODELS}
        cases["uneven"] = ["step_with_uneven_labels", line("llama", extra="train.local_batch_size=8 train.loss=plain")]
        cases["aux loss"] = ["steps", line("qwen_moe", extra="+backend.overrides.moe_aux_loss_coeff=1.0")]
        cases["even"] = ["steps", line("qwen_moe", extra="train.even_routing=true")]
        return run_cases(1, cases)
    cases = {f"{model} {name}": ["steps", line(model, name)] for model, name in PAIRS if LAYOUTS[name][0] == ranks}
    for layout in (each for each in SUMMED_IN_BF16 if LAYOUTS[each][0] == ranks):
        for dtype in ("float32", "bfloat16"):
            extra = f"precision=bf16 precision.reduce_dtype={dtype} train.steps=1"
            cases[f"{layout} summed in {dtype}"] = ["steps", line("llama", layout, extra)]
    if ranks == 2:
        cases |= {name: ["steps", line(*variant)] for name, variant in VARIANTS.items()}
        cases |= {f"bf16 {model}": ["steps", line(model, layout, "precision=bf16")] for model, layout in BF16}
        cases["uneven"] = ["step_with_uneven_labels", line("llama", "ddp")]
        cases["fusions"] = ["steps_with_fused_functions", line("deepseek", "ep", "train.compile=true")]
        cases["compiled loss"] = ["steps_with_fused_functions", line("llama", "tp", "train.loss=compiled")]
    return run_cases(ranks, cases)


def assert_same_training(actual, expected):
    assert len(actual["loss"]) == 5
    assert actual["first_weights"] == expected["first_weights"]
    assert actual["gradients"] == {name: pytest.approx(each, rel=1e-4) for name, each in expected["gradients"].items()}
    for figure in ("loss", "grad_norm", "eval_loss"):
        assert actual[figure] == pytest.approx(expected[figure], rel=1e-4), figure
    assert actual["biases"] == {name: pytest.approx(bias, abs=1e-7) for name, bias in expected["biases"].items()}


@pytest.mark.parametrize(("model", "layout"), PAIRS)
def test_a_layout_matches_one_rank_in_first_weights_loss_and_every_gradient(model, layout):
    assert_same_training(results(LAYOUTS[layout][0])[f"{model} {layout}"], results(1)[model])


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_setting_for_speed_or_memory_leaves_the_numbers_alone(variant):
    assert_same_training(results(2)[variant], results(1)[VARIANTS[variant][0]])


def test_the_fused_functions_of_train_compile_leave_the_numbers_alone():
    assert_same_training(results(2)["fusions"], results(1)["deepseek"])


def test_megatrons_compiled_loss_is_the_plain_one_with_its_gradient_rounded_to_bf16():
    actual, expected = results(2)["compiled loss"], results(1)["llama"]
    assert actual["loss"][0] == pytest.approx(expected["loss"][0], rel=1e-6)
    assert actual["grad_norm"] == pytest.approx(expected["grad_norm"], rel=2**-8)


def test_fsdp_shards_where_it_can_and_the_distributed_optimizer_does_elsewhere():
    found = {name: results(2)[f"deepseek {name}"]["facts"]["data_parallel"] for name in ("fsdp", "ddp", "ep")}
    assert found == {"fsdp": "fsdp2", "ddp": "distributed_optimizer", "ep": "distributed_optimizer"}


@pytest.mark.parametrize("model", [model for model, _ in BF16])
def test_bf16_stays_near_float32_and_keeps_its_state_in_float32(model):
    actual, expected = results(2)[f"bf16 {model}"], results(1)[model]
    assert actual["loss"] != pytest.approx(expected["loss"], rel=1e-6)
    assert actual["loss"] == pytest.approx(expected["loss"], rel=2**-7)  # a unit in BF16's last place
    assert actual["first_weights"] == expected["first_weights"]
    assert actual["dtypes"] == ["torch.float32"]


@pytest.mark.parametrize("layout", SUMMED_IN_BF16)
def test_gradients_that_are_summed_in_bf16_are_rounded_and_no_more(layout):
    exact, rounded = (results(LAYOUTS[layout][0])[f"{layout} summed in {each}"] for each in ("float32", "bfloat16"))
    assert rounded["gradients"] != exact["gradients"]
    assert rounded["gradients"] == {name: pytest.approx(each, rel=2**-7) for name, each in exact["gradients"].items()}
    assert rounded["dtypes"] == ["torch.float32"]


def test_every_label_weighs_the_same_however_they_fall_on_ranks_and_microbatches():
    assert results(2)["uneven"] == pytest.approx(results(1)["uneven"], rel=1e-5)


@pytest.mark.parametrize("model", ["qwen_moe", "deepseek"])
def test_the_expert_bias_is_updated_for_softmax_and_for_sigmoid(model):
    biases = results(1)[model]["biases"]
    assert biases
    assert all(any(bias) for bias in biases.values())


def test_a_native_option_reaches_megatron():
    """An auxiliary loss adds to the router's gradient, and not to the loss that is reported."""
    plain, balanced = results(1)["qwen_moe"], results(1)["aux loss"]
    router = "model.layers.0.mlp.gate.weight"
    assert balanced["loss"][0] == pytest.approx(plain["loss"][0], rel=1e-6)
    assert balanced["gradients"][router][0] > 2 * plain["gradients"][router][0]


def test_even_routing_sends_tokens_elsewhere():
    expert = "model.layers.0.mlp.experts.0.down_proj.weight"
    assert results(1)["even"]["gradients"][expert] != pytest.approx(results(1)["qwen_moe"]["gradients"][expert], 1e-2)
