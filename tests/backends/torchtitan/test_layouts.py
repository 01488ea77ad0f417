"""Every accepted kind of layout computes what one rank computes."""

import functools

import pytest

from tests.support.configs import SMALL
from tests.support.ranks import on_ranks, on_tier
from tests.support.training import train

SHARED = f"{SMALL} train.steps=3 train.global_batch_size=8 train.local_batch_size=2 eval.every=1 eval.samples=6"
MODELS = {
    "llama": "model=llama3_tiny model.vocab_size=509",
    "llama_tied": "model=llama3_tiny model.tie_embeddings=true",
    "qwen": "model=qwen3_tiny",
    "qwen_tied": "model=qwen3_tiny model.tie_embeddings=true",
    "qwen_moe": "model=qwen3_tiny model.moe.n_experts=4 model.moe.top_k=2 model.moe.ffn_dim=32",
    "deepseek": "model=deepseek_v3_tiny model.mla.q_rank=32",
}
TP, PP, EP = "parallelism.tp=2", "parallelism.pp=2", "parallelism.ep=2"
TRACED = "train.compile=true +backend.overrides.compile.backend=aot_eager"
HSDP = "parallelism.dp_replicate=2"
LAYOUTS = {
    "fsdp": (2, ""),
    "ddp": (2, "parallelism.dp_shard=1 parallelism.dp_replicate=2"),
    "tp": (2, TP),
    "pp": (2, PP),
    "ep": (2, EP),
    "cp+ep": (2, f"parallelism.cp=2 {EP}"),
    "hsdp": (4, HSDP),
    "tp+cp": (4, f"{TP} parallelism.cp=2"),
    "pp+cp": (4, f"{PP} parallelism.cp=2"),
    "fsdp+tp": (4, TP),
    "fsdp+pp": (4, PP),
    "tp+pp": (4, f"{TP} {PP}"),
    "fsdp+ep": (4, EP),
    "hsdp+ep": (4, f"{HSDP} {EP}"),
    "pp+ep": (4, f"{PP} {EP}"),
    "fsdp+tp+ep": (4, f"{TP} {EP}"),
    "hsdp+tp": (8, f"{HSDP} {TP}"),
    "hsdp+pp": (8, f"{HSDP} {PP}"),
    "fsdp+tp+pp": (8, f"{TP} {PP}"),
    "hsdp+tp+ep": (8, f"{HSDP} {TP} {EP}"),
    "hsdp+pp+ep": (8, f"{HSDP} {PP} {EP}"),
    "fsdp+tp+pp+ep": (8, f"{TP} {PP} {EP}"),
}
ON_EIGHT_IN_CI = {("llama", "hsdp+pp"), ("deepseek", "hsdp+tp+ep"), ("deepseek", "fsdp+tp+pp+ep")}


def applies(model, layout):
    ranks, has_experts = LAYOUTS[layout][0], model in ("qwen_moe", "deepseek")
    if "ep" in layout:
        return has_experts
    if "tied" in model:
        return "pp" not in layout and ranks < 8
    return model != "qwen_moe" or ranks < 8


def is_further(model, layout):
    """Returns whether CI leaves the pair out. It runs every model on two ranks, and fewer on four and on eight."""
    ranks = LAYOUTS[layout][0]
    if ranks == 4:
        return model != ("deepseek" if "ep" in layout else "llama") and (model, layout) != ("qwen_tied", "fsdp+tp")
    return ranks == 8 and (model, layout) not in ON_EIGHT_IN_CI


def on_its_tier(model, layout):
    if is_further(model, layout):
        return pytest.param(model, layout, marks=pytest.mark.exhaustive)
    return on_tier(LAYOUTS[layout][0], model, layout)


PAIRS = [(model, layout) for layout in LAYOUTS for model in MODELS if applies(model, layout)]
# Settings that must not change the result: the model, its layout, and the setting.
VARIANTS = {
    "plain loss": ("llama", "fsdp", "train.loss=plain"),
    "plain loss under tp": ("llama", "tp", "train.loss=plain"),
    "plain loss under pp": ("llama", "pp", "train.loss=plain"),
    "plain loss under ddp": ("llama", "ddp", "train.loss=plain"),
    "no loss parallel": ("llama", "tp", "+backend.overrides.parallelism.disable_loss_parallel=true"),
    "always reshard": ("llama", "fsdp", "+backend.overrides.parallelism.fsdp_reshard_after_forward=always"),
    "gpipe": ("deepseek", "pp", "+backend.overrides.parallelism.pipeline_parallel_schedule=GPipe"),
    "full checkpointing": ("deepseek", "ep", "train.activation_checkpoint=full"),
    "selective checkpointing": ("deepseek", "ep", "train.activation_checkpoint=selective"),
    "selective checkpointing, dense": ("qwen", "tp", "train.activation_checkpoint=selective"),
    **{
        f"{policy}, {model} under {layout}": (
            model,
            layout,
            f"train.activation_checkpoint={policy} train.lighter_layers=1",
        )
        for policy in ("full", "attention", "projections", "gemms")
        for model, layout in (("llama", "tp"), ("deepseek", "ep"))
    },
    **{
        f"fused projections, {model} under {layout}": (model, layout, "train.fuse_projections=true")
        for model, layout in (("llama", "fsdp"), ("qwen", "pp"), ("deepseek", "ep"), ("llama_tied", "ddp"))
    },
    "every pass reduced and regathered": ("llama", "fsdp", "train.defer_reduction=none train.keep_gathered=false"),
    "one reduction, every pass regathered": ("deepseek", "ep", "train.defer_reduction=all train.keep_gathered=false"),
    "every pass reduced under ddp": ("llama", "ddp", "train.defer_reduction=none"),
    "no accumulation": ("deepseek", "fsdp", "train.local_batch_size=4"),
}


def line(model, layout, extra=""):
    return f"{MODELS[model]} {SHARED} parallelism=fsdp {LAYOUTS[layout][1] if layout else ''} {extra}"


@functools.cache
def on_one_rank():
    return on_ranks(1, train, {model: line(model, None, "train.loss=plain") for model in MODELS})


@functools.cache
def results(layout, further):
    models = [model for model in MODELS if applies(model, layout) and is_further(model, layout) == further]
    return on_ranks(LAYOUTS[layout][0], train, {model: line(model, layout) for model in models})


@functools.cache
def variants():
    return on_ranks(2, train, {name: line(*variant) for name, variant in VARIANTS.items()})


def assert_same_training(actual, expected):
    assert len(actual["loss"]) == 3
    assert expected["gradients"]
    assert expected["eval_loss"]
    for figure in ("loss", "grad_norm", "eval_loss", "gradients"):
        assert actual[figure] == pytest.approx(expected[figure], rel=1e-4), figure
    assert actual["biases"] == {name: pytest.approx(bias, abs=1e-7) for name, bias in expected["biases"].items()}


@pytest.mark.slow
@pytest.mark.parametrize(("model", "layout"), [on_its_tier(*pair) for pair in PAIRS])
def test_a_layout_matches_one_rank_in_loss_and_in_every_gradient(model, layout):
    assert_same_training(results(layout, is_further(model, layout))[model], on_one_rank()[model])


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_setting_for_speed_or_memory_leaves_the_numbers_alone(variant):
    assert_same_training(variants()[variant], on_one_rank()[VARIANTS[variant][0]])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen_moe", "deepseek"])
def test_the_expert_bias_is_updated(model):
    biases = on_one_rank()[model]["biases"]
    assert biases
    assert all(any(bias) for bias in biases.values())


def train_with_no_wait_in_the_compiler(line):
    """Trains, and fails if the compiler waits for a collective.

    The compiler holds the interpreter's lock as it waits, and gloo may need that lock to finish.
    """
    from torch._C import DispatchKey, _dispatch_tls_is_dispatch_key_included
    from torch._subclasses.fake_tensor import is_fake
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    stock = AsyncCollectiveTensor.trigger_wait

    def trigger_wait(self):
        under_way = not self.completed and not is_fake(self.elem)
        assert not under_way or not _dispatch_tls_is_dispatch_key_included(DispatchKey.PythonDispatcher)
        return stock(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AsyncCollectiveTensor, "trigger_wait", trigger_wait)
        return train(line)


@pytest.mark.exhaustive
def test_inductors_blocks_of_experts_match_eager_ones():
    """The next test has Inductor compile a Llama, and traces this model."""
    cases = {"deepseek": line("deepseek", "ep", "train.compile=true train.activation_checkpoint=full")}
    compiled = on_ranks(2, train_with_no_wait_in_the_compiler, cases)
    assert_same_training(compiled["deepseek"], on_one_rank()["deepseek"])


@pytest.mark.thorough
def test_compiled_blocks_match_eager_ones_and_compile_with_no_collective_under_way():
    cases = {
        "llama": line("llama", "fsdp", "train.compile=true train.activation_checkpoint=selective"),
        "deepseek": line("deepseek", "ep", f"{TRACED} train.activation_checkpoint=full"),
        **{model: line(model, "tp", TRACED) for model in ("llama_tied", "qwen_moe")},
    }
    compiled = on_ranks(2, train_with_no_wait_in_the_compiler, cases)
    for model in cases:
        assert_same_training(compiled[model], on_one_rank()[model])
