"""A launch on GPUs is tuned unasked, keeps what the user gave, and a stored run keeps what it began with."""

import dataclasses

import pytest
import yaml

from primus import api
from primus.config.compose import recompose
from primus.jobs.claim import claim_folder
from primus.jobs.sweep import check_points
from primus.plan.speed import relative_speed
from primus.runs.folder import RunFolder
from primus.runs.result import read_result, write_result
from primus.runs.sweep import write_points
from primus.training.checkpointing_policies import layer_policies
from tests.support.command import succeed
from tests.support.configs import plan, resolved

LLAMA = "model=llama3_70b hw=mi355x precision=fp8"
RECIPE = (6, 2, "full", 0)
EXPERTS = "model=qwen3_30b_a3b hw=mi300x train.global_batch_size=64 task=plan"


def picks(config):
    train = config["train"] if isinstance(config, dict) else vars(config.train)
    return tuple(train[name] for name in ("local_batch_size", "grad_accum", "activation_checkpoint", "lighter_layers"))


def store(folder, line, changes=None, *, given=None):
    """Records a finished run on GPUs, which nothing here could run."""
    planned = plan(f"{line} dry_run=true run.dir={folder}").changed({"dry_run": False, **(changes or {})})
    run, lock = claim_folder(planned)
    lock.close()
    ending = {"status": "completed", "steps_done": planned.config.train.steps, "given": given or sorted(planned.given)}
    write_result(run, dataclasses.replace(read_result(run), **ending))
    return planned.config


def resumed(folder, line=""):
    return succeed(f"resume {folder} dry_run=true format=json {line}").json["config"]


@pytest.mark.parametrize(
    "line",
    [
        LLAMA,
        f"{LLAMA} nodes=2 parallelism=auto",
        f"{LLAMA} train.local_batch_size=auto",
        "model=llama3_70b hw=mi300x",
        "model=llama3_70b hw=mi355x lora.rank=16",
        "model=llama3_70b hw=mi355x nodes=4 parallelism.pp=2",
        "model=llama3_70b hw=mi355x backend=megatron",
        "model=qwen3_32b hw=mi355x backend=transformers",
        "model=wan2.1_t2v_1.3b hw=mi355x",
    ],
)
def test_tuning_unasked_keeps_the_global_batch_and_the_layout_and_is_never_slower(line):
    plain, untuned = resolved(f"{line} task=plan"), resolved(f"{line} task=plan tune=false")
    assert (plain.tune, untuned.tune) == (True, False)
    assert (plain.global_batch_size, plain.parallelism) == (untuned.global_batch_size, untuned.parallelism)
    assert relative_speed(plain) >= relative_speed(untuned)


def test_the_launch_and_the_plan_say_what_was_tuned_and_a_measurement_takes_the_same_settings():
    tuned = resolved(f"{LLAMA} task=plan")
    assert picks(resolved(f"{LLAMA} task=plan tune=false")) == RECIPE != picks(tuned)
    assert picks(resolved(f"{LLAMA} task=measure dry_run=true")) == picks(tuned)
    for how in ("task=plan", "dry_run=true"):
        said = " ".join(succeed(f"{LLAMA} {how}").text.split())
        assert f"train.local_batch_size 6 -> {tuned.train.local_batch_size}" in said and "tune=false" in said
    changes = succeed(f"{LLAMA} task=plan format=json").json["tuned"]["changes"]
    assert changes["train.activation_checkpoint"] == {"untuned": "full", "tuned": tuned.train.activation_checkpoint}


@pytest.mark.parametrize("precision", ["fp8", "fp8_delayed"])
def test_the_headline_command_recomputes_hardly_any_gemm(precision):
    config = resolved(f"{LLAMA} precision={precision} task=plan")
    assert config.train.local_batch_size == 1
    assert sum(policy in ("gemms", "none") for policy in layer_policies(config)) >= 60


def test_a_key_of_the_site_file_or_of_an_experiment_is_left_alone(tmp_path, monkeypatch):
    (site := tmp_path / "site.yaml").write_text("train: {activation_checkpoint: full}")
    (mine := tmp_path / "mine.yaml").write_text("train: {local_batch_size: 6}")
    assert picks(api.plan([*LLAMA.split(), f"+experiment={mine}"]).config)[:2] == (6, 2)
    monkeypatch.setenv("PRIMUS_SITE", str(site))
    assert picks(api.plan(LLAMA.split()).config)[2:] == ("full", 0)


@pytest.mark.parametrize(
    "line",
    [
        "hw=cpu task=plan",
        f"{LLAMA} task=plan hw.memory_gib=null",
        f"{LLAMA} task=plan +backend.overrides.training.enable_cpu_offload=true",
        "model=llama3_8b hw=mi355x task=plan backend=toy",
        f"{LLAMA} task=preflight dry_run=true",
    ],
)
def test_what_cannot_be_tuned_runs_untuned(line):
    assert resolved(line) == resolved(f"{line} tune=false")


def test_a_batch_is_not_split_anew_where_the_experts_are_balanced_in_each_pass():
    def has_open_batch(line):
        return "local_batch_size" in resolved(f"{EXPERTS} {line}").plan.untuned

    assert not has_open_batch("model.moe.aux_loss=0.01")
    assert has_open_batch("model.moe.aux_loss=0.01 model.moe.aux_scope=sample")
    assert has_open_batch("model.moe.aux_loss=0.01 tune=true")
    assert has_open_batch("model.moe.aux_loss=0")


def test_amds_sweep_and_mad_run_the_recipes_exactly():
    points = api.compose_sweep(["sweep=amd", "hw=mi355x", "task=plan"])
    assert RECIPE in [picks(api.check(each).config) for each in points]
    assert {each.config.tune for each in points} == {False}
    assert "tune=false" in succeed("mad discover --tags MI355X+llama3_70b+fp8").text


def test_a_stored_run_keeps_its_settings_even_if_the_planner_would_pick_others(tmp_path):
    timed = {"train.local_batch_size": 2, "train.grad_accum": 6, "train.activation_checkpoint": "attention"}
    store(tmp_path, LLAMA, timed | {"train.lighter_layers": 0})
    again = resolved(f"{LLAMA} dry_run=true run.dir={tmp_path}")
    assert picks(again) == picks(resumed(tmp_path)) == (2, 6, "attention", 0)
    assert picks(resumed(tmp_path, "tune=false")) == RECIPE
    assert picks(resumed(tmp_path, "train.activation_checkpoint=full")) == (2, 6, "full", 0)


def test_a_resume_on_other_gpus_is_tuned_again_but_for_what_was_given_at_first(tmp_path):
    began = store(tmp_path, f"{LLAMA} train.local_batch_size=4 train.grad_accum=3")
    wider = picks(resumed(tmp_path, "nodes=3"))
    assert wider[:2] == (4, 1) and wider[2:] != picks(began)[2:]


def test_a_resume_decides_again_only_what_no_start_was_given(tmp_path):
    line = "model=llama3_8b hw=mi355x train.grad_accum=4"
    store(tmp_path / "apart", f"{line} precision=mxfp4 train.fuse_projections=false")
    assert not resumed(tmp_path / "apart", "precision=fp8")["train"]["fuse_projections"]
    assert store(tmp_path / "open", f"{line} precision=bf16 tune=false").train.fuse_projections
    for change in ("precision=fp8", "precision.scaling=tensorwise"):
        assert not resumed(tmp_path / "open", change)["train"]["fuse_projections"]
    for number, policy in enumerate(["", "train.activation_checkpoint=auto"]):
        store(tmp_path / str(number), f"{line} {policy} train.keep_gathered=true train.defer_reduction=all")
        train = resumed(tmp_path / str(number), "checkpoint.every=7 hw.memory_gib=100")["train"]
        assert (train["keep_gathered"], train["defer_reduction"]) == (True, "all")


def test_a_resume_that_is_given_only_the_accumulation_derives_the_local_batch(tmp_path, monkeypatch):
    began = store(tmp_path, LLAMA)
    monkeypatch.setattr(RunFolder, "saved_steps", lambda _: [10])
    monkeypatch.setattr("primus.plan.continuation.trained_config", RunFolder.read_config)

    def picked(line):
        return picks(api.check(recompose(began, [*line.split(), "dry_run=true"])).config)

    assert picked("train.grad_accum=12") == picks(began) != RECIPE
    assert picked("train.grad_accum=4")[:2] == (3, 4)
    assert picked("train.grad_accum=5")[:2] == (6, 2)


def test_a_run_with_no_key_left_to_tune_keeps_its_fused_projections_when_its_command_is_repeated(tmp_path):
    line = f"{LLAMA} train.grad_accum=2 train.lighter_layers=0 train.keep_gathered=false train.defer_reduction=none"
    assert store(tmp_path, line).train.fuse_projections
    assert resolved(f"{line} dry_run=true run.dir={tmp_path}").train.fuse_projections


def test_a_plan_names_an_fp8_output_layer_and_the_price_of_a_larger_batch():
    tuned, recipe = (succeed(f"{LLAMA} task=plan {line}").stdout for line in ("precision.output=true", "tune=false"))
    assert "FP8 output layer" in tuned and "With more recomputation, the largest local batch" in tuned
    assert "FP8 output layer" not in recipe and "The largest local batch" in recipe


def test_a_run_that_was_tuned_before_the_open_keys_were_stored_keeps_its_settings(tmp_path):
    began = store(tmp_path, f"{LLAMA} tune=true", {"plan.untuned": {}, "plan.auto_checkpoint": True})
    assert "untuned" not in yaml.safe_load((tmp_path / "config.yaml").read_text())["plan"]
    again = resolved(f"{LLAMA} tune=true dry_run=true run.dir={tmp_path}")
    assert picks(resumed(tmp_path)) == picks(again) == picks(began)


def test_a_run_from_before_the_key_existed_resumes_untuned(tmp_path):
    store(tmp_path, f"{LLAMA} tune=false")
    (file := tmp_path / "config.yaml").write_text(file.read_text().replace("\ntune: false", ""))
    assert "tune" not in yaml.safe_load(file.read_text())
    assert picks(resumed(tmp_path)) == RECIPE


def test_a_stored_config_as_an_experiment_gives_the_tuned_settings_as_they_are(tmp_path):
    began = store(tmp_path, LLAMA, {"train.lighter_layers": 1})
    assert picks(api.plan([f"+experiment={tmp_path}/config.yaml", "run.dir=null"]).config) == picks(began)


def test_a_sweep_from_before_tuning_was_the_default_stays_untuned(tmp_path):
    line = [*LLAMA.split(), f"run.dir={tmp_path}", "dry_run=true"]
    for number in range(2):
        as_it_was = f"{LLAMA} seed={number} tune=false train.fuse_projections=false"
        store(tmp_path / str(number), as_it_was, given=["model", "hw", "precision", "seed"])
    write_points(tmp_path, [[*LLAMA.split(), "seed=0"], [*LLAMA.split(), "seed=1", "train.steps=50"]])
    points = check_points(tmp_path, api.compose_sweep([*line, "seed=0,1,2"])).points
    assert [(each.folder.path.name, picks(each.plan.config)) for each in points] == [(name, RECIPE) for name in "012"]
    assert picks(resumed(tmp_path / "0")) == picks(resolved(f"{LLAMA} dry_run=true run.dir={tmp_path}/0")) == RECIPE


def test_a_sweeps_point_that_is_typed_another_way_finds_its_tuned_run(tmp_path):
    config = store(tmp_path / "0", LLAMA, {"train.activation_checkpoint": "full", "train.lighter_layers": 7})
    write_points(tmp_path, [[*LLAMA.split(), "train.steps=50"]])
    requests = api.compose_sweep([*LLAMA.split(), f"run.dir={tmp_path}", "dry_run=true", "tune=false,true"])
    untuned, tuned = check_points(tmp_path, requests).points
    assert (untuned.folder.path.name, picks(untuned.plan.config)) == ("1", RECIPE)
    assert (tuned.folder.path.name, picks(tuned.plan.config)) == ("0", picks(config))
