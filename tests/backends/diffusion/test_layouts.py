"""A Wan step computes what stock diffusers computes, whatever the layout."""

import functools

import pytest
import torch
import torch.distributed as dist

from primus.data.base import open_loader
from primus.plugins import backend_of
from tests.plan.tracker import StepTracker
from tests.support.configs import resolved
from tests.support.ranks import on_ranks
from tests.support.training import whole

pytestmark = pytest.mark.slow
SHARED = "train.steps=5 train.global_batch_size=8 train.local_batch_size=2 eval.every=1 eval.samples=5"
# Each clip has 9 tokens, which neither 2 nor 4 ranks can share evenly.
MODELS = {
    "t2v": "model=wan2.1_tiny data.frames=9 data.height=16 data.width=48",
    "ti2v": "model=wan2.2_tiny data.frames=9 data.height=32 data.width=96",
    "experts": "model=wan2.1_tiny data.frames=9 data.height=16 data.width=48 model.video.boundary=0.75",
    "lora": "model=wan2.2_tiny data.frames=9 data.height=32 data.width=96 lora.rank=4 lora.alpha=8",
}
LAYOUTS = {
    "fsdp": (2, ""),
    "ddp": (2, "parallelism=ddp"),
    "ulysses": (2, "parallelism.cp=2"),
    "ulysses, full checkpointing": (2, "parallelism.cp=2 train.activation_checkpoint=full"),
    "ulysses, two policies": (2, "parallelism.cp=2 train.activation_checkpoint=projections train.lighter_layers=1"),
    "fsdp, selective checkpointing": (2, "train.activation_checkpoint=selective kernels.attention=sdpa_flash"),
    "hsdp": (4, "parallelism=hsdp"),
    "fsdp+ulysses": (4, "parallelism.cp=2"),
    "replicas+ulysses": (4, "parallelism.cp=2 parallelism.dp_replicate=2"),
    "ulysses of 4": (4, "parallelism.cp=4"),
}
PAIRS = [(model, layout) for model in MODELS for layout in LAYOUTS]
OTHERS = {
    "bf16": "parallelism.cp=2 precision=bf16",
    "fp8": "precision=fp8",
    "fp8_rowwise": "precision=fp8_rowwise",
}
LONG = "data.frames=17 data.height=256 data.width=256 train.steps=1 train.global_batch_size=4 eval.every=0"
MEASURED = {
    "plain": f"model=wan2.1_tiny {LONG}",
    "ulysses": f"model=wan2.1_tiny {LONG} parallelism.cp=2 train.activation_checkpoint=full model.n_layers=4",
    "images": f"model=wan2.2_tiny {LONG} flow.image_share=1",
    "lora": f"model=wan2.1_tiny {LONG} lora.rank=4",
    "bf16 sent": "model=wan2.1_tiny train.steps=1 eval.every=0 precision=bf16",
    "weights": "model=wan2.1_tiny model.dim=512 model.ffn_dim=2048 model.n_layers=6 train.steps=1 eval.every=0 "
    "train.global_batch_size=4 train.activation_checkpoint=selective",
}
WITH_A_POLICY = {
    policy: f"model=wan2.1_tiny {LONG} model.n_layers=4 train.activation_checkpoint={policy}"
    for policy in ("full", "attention", "projections", "gemms", "none")
}


def train(line):
    config = resolved(f"{SHARED} {line} gpus_per_node={dist.get_world_size()}")
    engine = backend_of(config).build(config, torch.device("cpu"))
    loader = open_loader(config, engine.data_rank)
    if config.train.steps == 1:
        return measure(config, engine, loader)
    before = {name: whole(each).clone() for name, each in engine.weights().items()}
    timesteps = []
    embedder = engine._transformers["transformer"].condition_embedder.timesteps_proj
    embedder.register_forward_pre_hook(lambda _, inputs: timesteps.append(str(inputs[0].dtype)))
    in_float32 = set()
    for name, module in engine._transformers["transformer"].named_modules(prefix="top"):
        module.register_forward_pre_hook(functools.partial(note_float32_weights, in_float32, name))
    steps = [engine.step(loader.next_step()) for _ in range(config.train.steps)]
    return {
        "loss": [step.loss for step in steps],
        "grad_norm": [step.grad_norm for step in steps],
        "eval_loss": engine.evaluate(loader.held_out()),
        "changed": {name: not torch.equal(whole(each), before[name]) for name, each in engine.weights().items()},
        "timesteps": sorted(set(timesteps)),
        "in float32": sorted(in_float32),
        "facts": engine.facts,
    }


def note_float32_weights(found, prefix, module, _):
    if not torch.compiler.is_compiling():
        own = module.named_parameters(prefix, recurse=False)
        found.update(name.removeprefix("top.") for name, weight in own if weight.dtype == torch.float32)


def measure(config, engine, loader):
    engine.optimizer_state()
    tracker, backend = StepTracker(), backend_of(config)
    tracker.track_external(*engine._transformers.values(), *engine._optimizers)
    with tracker:
        engine.step(loader.next_step())
    return {
        "peak": tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"],
        "planned": backend.tensors(config).alive,
        "sent": sorted(each for each in tracker.messages if each[2] > 1),
        "to_send": sorted(
            (each.op, each.dtype, each.elements) for each in backend.collectives(config) for _ in range(each.calls)
        ),
    }


def tier_of(model, layout):
    if LAYOUTS[layout][0] > 2:
        return "thorough" if model == "t2v" or (model, layout) == ("lora", "fsdp+ulysses") else "exhaustive"
    if layout not in ("fsdp", "ulysses") and model in ("ti2v", "experts"):  # their blocks are wrapped as t2v's are
        return "exhaustive"
    return "slow" if model == "t2v" or layout == "fsdp" else "thorough"


@functools.cache
def results(ranks, tier="slow"):
    if ranks == 1:
        return on_ranks(1, train, {f"{model} one": line for model, line in MODELS.items()}, preload="diffusion")
    pairs = [pair for pair in PAIRS if LAYOUTS[pair[1]][0] == ranks and tier_of(*pair) == tier]
    cases = {f"{model} {layout}": f"{MODELS[model]} {LAYOUTS[layout][1]}" for model, layout in pairs}
    if tier == "slow":
        cases |= MEASURED | {name: f"{MODELS['t2v']} {line}" for name, line in OTHERS.items()}
    return on_ranks(ranks, train, cases, preload="diffusion")


def assert_same_training(actual, expected, rel=1e-4):
    for figure in ("loss", "grad_norm", "eval_loss"):
        assert actual[figure] == pytest.approx(expected[figure], rel=rel), figure


@pytest.mark.parametrize(
    ("model", "layout"), [pytest.param(*pair, marks=getattr(pytest.mark, tier_of(*pair))) for pair in PAIRS]
)
def test_a_layout_matches_one_rank_in_loss_and_gradient_norm(model, layout):
    found = results(2) if (tier := tier_of(model, layout)) == "slow" else results(LAYOUTS[layout][0], tier)
    assert_same_training(found[f"{model} {layout}"], results(1)[f"{model} one"])


@pytest.mark.thorough
def test_compiled_blocks_match_eager_ones():
    line = f"{MODELS['t2v']} parallelism.cp=2 train.compile=true train.activation_checkpoint=full"
    compiled = on_ranks(2, train, {"t2v": line}, preload="diffusion")
    assert_same_training(compiled["t2v"], results(1)["t2v one"])


@pytest.mark.parametrize("precision", ["bf16", "fp8", "fp8_rowwise"])
def test_a_lower_precision_is_near_float32_but_not_equal_and_keeps_timesteps_exact(precision):
    low, exact = results(2)[precision], results(1)["t2v one"]
    assert_same_training(low, exact, rel=3e-2)
    assert low["loss"] != pytest.approx(exact["loss"], rel=1e-5)
    assert low["timesteps"] == ["torch.float32"]
    assert low["facts"].get("fp8_layers") == (None if precision == "bf16" else 20)


def test_bf16_keeps_in_float32_what_diffusers_does_and_trains_it_on_every_rank(tmp_path):
    from primus.backends.diffusion.adapter import adapter_for
    from primus.backends.diffusion.model import on_meta

    meta = on_meta(adapter_for(resolved(MODELS["t2v"])))
    type(meta).from_config(meta.config).save_pretrained(tmp_path)
    theirs = type(meta).from_pretrained(tmp_path, torch_dtype=torch.bfloat16).named_parameters()
    assert results(2)["bf16"]["in float32"] == sorted(name for name, each in theirs if each.dtype == torch.float32)
    assert all(results(2)["bf16"]["changed"].values())


def test_lora_changes_its_own_weights_and_no_others():
    changed = results(2)["lora fsdp"]["changed"]
    assert sum(changed.values()) == 2 * 2 * 10
    assert changed == {name: ".lora_" in name for name in changed}


def test_both_experts_are_trained():
    changed = results(2)["experts fsdp"]["changed"]
    assert {name.partition(".")[0] for name in changed} == {"transformer", "transformer_2"}
    assert all(changed.values())


@pytest.mark.parametrize("case", [name for name in MEASURED if "sent" not in name])
def test_the_planned_memory_is_within_a_tenth_of_pytorchs_tracker(case):
    assert results(2)[case]["planned"] == pytest.approx(results(2)[case]["peak"], rel=0.1)


@pytest.mark.parametrize("case", ["plain", "lora", "bf16 sent"])
def test_the_planned_messages_are_those_that_a_step_sends(case):
    assert results(2)[case]["sent"] == results(2)[case]["to_send"]


@functools.cache
def with_policies():
    return on_ranks(1, train, WITH_A_POLICY, preload="diffusion")


@pytest.mark.thorough
@pytest.mark.parametrize("policy", WITH_A_POLICY)
def test_under_every_checkpointing_policy_the_planned_memory_is_within_five_percent_of_the_tracker(policy):
    assert with_policies()[policy]["planned"] == pytest.approx(with_policies()[policy]["peak"], rel=0.05)
