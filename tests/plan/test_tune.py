"""Memory is spent on speed: `train.activation_checkpoint=auto`, `tune=true`, and the search for a layout."""

import pytest
import yaml

from primus.errors import Refusal
from primus.plan.speed import speed_of
from primus.plugins import backend_of
from primus.training.checkpointing_policies import layer_policies
from tests.support.command import losses, succeed
from tests.support.configs import SMALL, plan

AUTO, LLAMA = "train.activation_checkpoint=auto", "model=llama3_70b hw=mi355x task=plan tune=false"


def speed(found):
    return speed_of(found.config).per_second_per_device


def resumed(folder, line):
    return succeed(f"resume {folder} train.steps=4 dry_run=true format=json {line}").json["config"]["train"]


def test_lighter_layers_are_spread_over_the_model():
    config = plan("model.n_layers=6 train.activation_checkpoint=projections train.lighter_layers=2").config
    assert layer_policies(config) == ("projections", "projections", "gemms") * 2


@pytest.mark.parametrize(
    "line",
    [
        f"{LLAMA} train.local_batch_size=2",
        "model=wan2.1_t2v_14b hw=mi300x task=plan tune=false",
        f"{LLAMA} nodes=2 parallelism.pp=4",
    ],
)
def test_auto_fills_the_memory_so_that_one_more_lighter_layer_would_not_fit(line):
    picked = plan(f"{line} {AUTO}")
    train, room = picked.config.train, 0.92 * picked.memory.capacity_gib
    more = f"train.activation_checkpoint={train.activation_checkpoint} train.lighter_layers={train.lighter_layers + 1}"
    assert picked.memory_gib <= room < plan(f"{line} {more}").memory_gib
    assert speed(picked) > speed(plan(f"{line} train.activation_checkpoint=full"))


def test_a_run_that_has_room_in_no_way_is_not_slowed_down_for_nothing():
    """A pipeline holds as many microbatches whatever its local batch, and a smaller one only widens its bubble."""
    line = "model=llama3_70b hw=mi355x task=plan nodes=2 parallelism.pp=2 hw.memory_gib=250"
    tuned, untuned = plan(line), plan(f"{line} tune=false")
    assert not tuned.fits
    assert tuned.config.train.local_batch_size == untuned.config.train.local_batch_size == 6


def test_auto_recomputes_nothing_where_there_is_room_and_picks_among_megatrons_own_modes():
    assert set(layer_policies(plan(f"model=llama3_8b hw=mi355x task=plan {AUTO}").config)) == {"none"}
    train = plan(f"{LLAMA} backend=megatron train.local_batch_size=1 {AUTO}").config.train
    assert (train.activation_checkpoint, train.lighter_layers) == ("selective", 0)


@pytest.mark.parametrize("hw", ["mi355x", "mi325x"])
def test_tuning_keeps_the_global_batch_and_gains_what_the_untuned_plan_says(hw):
    line = f"model=llama3_70b hw={hw} task=plan"
    recipe, tuned = plan(f"{line} tune=false"), plan(line)
    assert tuned.config.global_batch_size == recipe.config.global_batch_size == 48
    assert tuned.config.train.local_batch_size < recipe.config.train.local_batch_size
    assert tuned.memory.within(0.92)
    gain = speed(tuned) / speed(recipe)
    assert succeed(f"{line} tune=false format=json").json["tuning"]["relative_speed"] == pytest.approx(gain)
    assert f"an estimated {gain - 1:.0%} faster" in succeed(f"{line} task=train dry_run=true tune=false").text
    assert succeed(f"{line} format=json").json["tuning"] is None


def test_tuning_leaves_alone_what_is_given():
    train = plan(f"{LLAMA} tune=true train.local_batch_size=3 train.keep_gathered=false").config.train
    assert (train.local_batch_size, train.keep_gathered) == (3, False)
    assert train.activation_checkpoint != "full"
    assert set(layer_policies(plan(f"{LLAMA} tune=true train.activation_checkpoint=full").config)) == {"full"}


def test_tuning_makes_room_for_a_batch_that_does_not_fit_in_one_pass():
    line = "model=llama3_70b hw=mi300x task=plan train.global_batch_size=512"
    assert plan(line).fits
    assert not plan(f"{line} train.grad_accum=1").fits


@pytest.mark.parametrize(
    ("line", "calls"),
    [
        ("model=llama3_8b hw=mi355x", (32, 32, 0)),
        ("model=llama3_8b hw=mi355x train.defer_reduction=none train.keep_gathered=false", (256, 128, 0)),
        ("model=llama3_70b hw=mi355x nodes=2 parallelism=hsdp", (640, 320, 80)),
    ],
)
def test_accumulation_gathers_and_reduces_once_a_step_where_there_is_room(line, calls):
    line += " kernels.reduce_scatter=fsdp train.local_batch_size=1 train.grad_accum=4"
    config = plan(f"{line} task=plan tune=false").config
    sent = {each.op: each.calls for each in backend_of(config).collectives(config) if "block" in each.carries}
    assert tuple(sent.get(op, 0) for op in ("all_gather", "reduce_scatter", "all_reduce")) == calls


@pytest.mark.slow
def test_the_search_fills_a_pipeline_with_the_whole_global_batch():
    line = "model=deepseek_v3_671b hw=mi355x nodes=128 train.global_batch_size=15360 task=plan tune=false"
    picked = plan(f"{line} parallelism=auto")
    assert picked.config.parallelism.pp > 1 and picked.config.train.grad_accum == 1
    assert picked.config.train.local_batch_size * picked.config.parallelism.dp == 15360
    assert speed(picked) > 1.8 * speed(plan(f"{line} parallelism.pp=16 parallelism.ep=8"))


def test_a_huge_batch_that_nobody_chose_gets_a_warning():
    line = f"{LLAMA} nodes=128 parallelism=hsdp train.local_batch_size=12"
    assert "A step has 101M tokens" in " ".join(plan(line).notes)
    assert not plan(f"{line} train.global_batch_size=12288").notes


@pytest.mark.parametrize(
    ("line", "fused"),
    [
        ("", True),
        ("precision=fp8", False),
        ("precision=fp8 tune=true", True),
        ("precision=fp8 kernels.fused=triton", True),
        ("precision=fp8_delayed", True),
        ("precision=fp8 tune=true kernels.fused=inductor", False),
        ("precision=fp8_rowwise", False),
        ("parallelism.tp=2", False),
        ("train.compile=false", False),
    ],
)
def test_projections_are_fused_unasked_where_no_scale_is_shared_or_the_fused_operators_need_it(line, fused):
    assert plan(f"{LLAMA} {line}").config.train.fuse_projections == fused


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{AUTO} train.lighter_layers=3", "picks train.lighter_layers too"),
        ("train.activation_checkpoint=selective train.lighter_layers=3", "needs a checkpointing policy to start from"),
        (
            "train.activation_checkpoint=none train.lighter_layers=3 parallelism=auto",
            "needs a checkpointing policy to start from",
        ),
        ("train.lighter_layers=81", "more than llama3_70b's 80 layers"),
        ("hw.memory_gib=null tune=true", "tune=true needs to know the memory"),
        ("tune=true +backend.overrides.training.enable_cpu_offload=true", "does not follow backend.overrides.training"),
        ("backend=megatron train.activation_checkpoint=gemms", "has no train.activation_checkpoint=gemms"),
        ("backend=megatron train.defer_reduction=all", "has no train.defer_reduction"),
        ("backend=megatron train.fuse_projections=true", "backend=megatron has no such key"),
        ("parallelism.tp=2 train.fuse_projections=true", "parallelism.tp"),
    ],
)
def test_what_cannot_be_tuned_is_refused(line, message):
    with pytest.raises(Refusal, match=message):
        plan(f"{LLAMA} {line}")


@pytest.mark.thorough
def test_a_resume_keeps_what_was_picked_while_it_fits_and_picks_again_when_it_does_not(tmp_path):
    def picks(line):
        train = resumed(tmp_path, line)
        return train["activation_checkpoint"], train["lighter_layers"], train["local_batch_size"]

    line = f"{SMALL} train.seq_len=1024 model.n_layers=4 train.local_batch_size=16 train.steps=2 checkpoint.every=2"
    room = plan(f"{line} train.activation_checkpoint=gemms train.lighter_layers=2").memory_gib / 0.92 + 1e-4
    succeed(f"{line} {AUTO} hw.memory_gib={room} run.dir={tmp_path}")
    assert len(losses(tmp_path)) == 2
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["lighter_layers"] == 2
    assert picks("") == picks("hw.memory_gib=20") == ("gemms", 2, 16)
    assert picks(f"hw.memory_gib={room * 0.85}")[0] != "gemms"
    assert picks("tune=true train.local_batch_size=4")[2] == 4
    assert picks("train.activation_checkpoint=none") == ("none", 0, 16)


@pytest.mark.thorough
def test_a_resume_keeps_a_given_checkpointing_policy_and_given_fused_projections(tmp_path):
    given = "tune=true train.activation_checkpoint=full train.fuse_projections=true"
    succeed(f"{SMALL} {given} precision=bf16 train.steps=2 checkpoint.every=2 run.dir={tmp_path}")
    wider = resumed(tmp_path, "gpus_per_node=2")
    assert (wider["activation_checkpoint"], wider["fuse_projections"]) == ("full", True)
    assert resumed(tmp_path, "precision.scaling=tensorwise")["fuse_projections"]


@pytest.mark.thorough
def test_a_resume_does_not_turn_on_fusing_or_deferring(tmp_path):
    succeed(f"{SMALL} train.steps=2 checkpoint.every=2 run.dir={tmp_path}")
    line = f"{SMALL} train.compile=true gpus_per_node=2 train.local_batch_size=2 train.grad_accum=2 dry_run=true"
    fresh, continued = (plan(each).config.train for each in (line, f"{line} run.dir={tmp_path}"))
    assert (fresh.fuse_projections, fresh.defer_reduction) == (True, "all")
    assert (continued.grad_accum, continued.fuse_projections, continued.defer_reduction) == (2, False, "none")
