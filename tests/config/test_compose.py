"""Where a value comes from, and that text arrives as typed."""

import pytest
import yaml

from primus import api
from primus.config.compose import recompose
from primus.config.convert import shareable, updated
from primus.config.groups import Catalog
from primus.config.overrides import expand
from primus.errors import Refusal
from primus.runs.folder import RunFolder
from tests.support.command import primus, succeed
from tests.support.configs import request, resolved

TEXTS = [
    "café",
    "it's",
    "~/x",
    "node[01-04]",
    "^docker0,lo",
    "true",
    "1.10",
    "2025_01_02",
    "${x}",
    "a=b; $c | d",
    "1:30:00",
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_arrives_as_typed_with_or_without_quotes_and_survives_saving(text, tmp_path):
    config = request([f"run.name={text}", f'+env.A="{text}"']).config
    RunFolder(tmp_path).write_config(config)
    saved = RunFolder(tmp_path).read_config()
    assert (saved.run.name, saved.env) == (text, {"A": text})


def test_commas_sweep_only_outside_quotes_and_brackets():
    points = expand(["run.name=a,'b,c',n[1,3],it's", "seed=range(2)"], Catalog(), multirun=True)
    assert [point[0].value for point in points[::2]] == ["a", "b,c", "n[1,3]", "it's"]
    assert [point[1].value for point in points[:2]] == [0, 1]


def test_an_enormous_sweep_is_refused_before_it_is_listed():
    with pytest.raises(Refusal, match="more than 10,000 points"):
        expand(["seed=range(1000000000)"], Catalog(), multirun=True)


def test_a_list_of_paths_and_a_reference_to_another_key():
    config = request(["data.path=[a b.txt, 'c,d']", "train.steps=7", "optimizer.warmup_steps=${train.steps}"]).config
    assert config.data.path == ("a b.txt", "c,d")
    assert config.optimizer.warmup_steps == 7


def shown(line):
    return yaml.safe_load(succeed(f"{line} --cfg job").stdout)


def test_the_site_beats_the_recipe_and_the_command_line_beats_the_site(tmp_path, monkeypatch):
    site = tmp_path / "site.yaml"
    site.write_text("hw: mi300x\ntrain:\n  local_batch_size: 3\n  steps: 9\nenv:\n  A: on\n  B: 010\nwandb:\n")
    monkeypatch.setenv("PRIMUS_SITE", str(site))
    config = shown("model=llama3_8b train.steps=11")
    assert config["recipe"] == "torchtitan/llama3_8b/mi300x_bf16"
    assert (config["train"]["local_batch_size"], config["train"]["steps"]) == (3, 11)
    assert config["env"] == {"A": "on", "B": "010"}
    assert shown("hw=h100")["hw"]["name"] == "h100"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("train:\n  stpes: 3\n", "Did you mean train.steps"),
        ("experiment: tiny_moe\n", "Give +experiment=tiny_moe on the command line"),
        ("a: [\n", "line 2"),
        ("- a\n", "key: value"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_site_file_is_named(content, expected, tmp_path, monkeypatch):
    if content:
        (tmp_path / "site.yaml").write_text(content)
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "site.yaml"))
    done = primus("--cfg job")
    assert done.status == 2
    assert expected in done.stderr
    assert "site.yaml" in done.stderr


def test_a_users_folder_adds_options_and_replaces_shipped_ones(tmp_path):
    for name, content in {
        "model/mine": "# @package _global_\ndefaults: [llama3_8b, _self_]\nmodel: {n_layers: 3}\n",
        "parallelism/fsdp_tp": "tp: 4\n",
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / f"{name}.yaml").write_text(content)
    config = shown(f"--config-dir {tmp_path} model=mine parallelism=fsdp_tp")
    assert (config["model"]["dim"], config["model"]["n_layers"], config["parallelism"]["tp"]) == (4096, 3, 4)


def test_precision_follows_the_hardware_unless_chosen():
    chosen = [request(line).config.precision.name for line in ("hw=cpu", "hw=mi300x", "hw=cpu precision=bf16")]
    assert chosen == ["fp32", "bf16", "bf16"]


DEEPSEEK = "model=deepseek_v3_16b hw=mi300x precision=fp8 dry_run=true"


def test_benchmark_settings_apply_to_mock_data_alone():
    benchmark = request(DEEPSEEK).config
    assert (benchmark.train.steps, benchmark.train.even_routing, benchmark.optimizer.warmup_steps) == (15, True, 200)
    for real in ("data=hub", "checkpoint.init_from=some/model"):
        config = request(f"{DEEPSEEK} {real}").config
        assert (config.train.steps, config.train.even_routing, config.optimizer.warmup_steps) == (1000, False, None)
        assert config.train.local_batch_size == benchmark.train.local_batch_size
    assert request("model=llama3_8b hw=mi300x").config.optimizer.lr == 8e-4
    assert request("model=llama3_8b hw=mi300x data=hub").config.optimizer.lr == 3e-4


@pytest.mark.parametrize("precision", ["fp8_delayed", "mxfp4"])
def test_a_precision_without_a_recipe_takes_that_of_fp8(precision):
    config = request(f"model=llama3_70b hw=mi355x precision={precision}").config
    assert (config.recipe, config.precision.name) == ("torchtitan/llama3_70b/mi355x_fp8", precision)
    assert (config.train.local_batch_size, config.train.grad_accum) == (6, 2)
    assert request(f"model=llama3_70b hw=mi355x precision={precision} recipe=none").config.recipe is None
    assert request(f"model=qwen3_8b hw=mi355x precision={precision}").config.recipe is None


def test_a_recipe_can_be_left_out_and_leaves_the_layout_to_the_user():
    assert request(f"{DEEPSEEK} recipe=none").config.train.local_batch_size == 1
    assert resolved(DEEPSEEK).parallelism.ep == 8
    assert resolved(f"{DEEPSEEK} parallelism=fsdp").parallelism.ep == 1


def test_a_sites_keys_apply_to_the_runs_in_which_they_have_an_effect(tmp_path, monkeypatch):
    site = "data.tokenizer: bytes\nflow.shift: 4\ncollectives.sizes: 1M\nhw.busbw_reference: [[16, 200], [1024, 380]]\n"
    (tmp_path / "site.yaml").write_text(site)
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "site.yaml"))
    video, text = (succeed(f"model={name} dry_run=true format=json") for name in ("wan2.1_tiny", "llama3_tiny"))
    assert video.json["config"]["flow"]["shift"] == 4
    assert text.json["config"]["hw"]["busbw_reference"] == [[16, 200], [1024, 380]]


def test_a_site_file_that_changes_what_is_trained_applies_with_a_warning(tmp_path, monkeypatch):
    (tmp_path / "site.yaml").write_text("lora.rank: 4\nseed: 3\n")
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "site.yaml"))
    lora, whole = (api.plan(["hw=cpu", *words]) for words in ([], ["~lora.rank"]))
    assert (lora.config.lora.rank, whole.config.lora.rank, whole.notes) == (4, 0, ())
    assert "trains: lora.rank=4. To leave that out of this run, add '~lora.rank'" in lora.notes[0]


def test_a_stored_run_with_a_secret_in_it_opens_and_its_shareable_copy_lacks_the_secret(tmp_path):
    RunFolder(tmp_path).write_config(updated(request().config, {"env.DB_PASS": "s3cret", "env.MODE": "fast"}))
    resumed = recompose(RunFolder(tmp_path).read_config(), ["train.steps=5"]).config
    assert (resumed.env["DB_PASS"], shareable(resumed).env) == ("s3cret", {"MODE": "fast"})
