"""What a Hydra user types first."""

import datetime
import os
import subprocess
import sys

import pytest
import yaml

from primus import api
from primus.cli.verbs import VERBS
from primus.config.completion import candidates
from primus.config.compose import recompose
from primus.config.groups import Catalog
from tests.support.command import ROOT, primus, succeed

FILES = {
    "experiment/base": """
# @package _global_
defaults:
  - override /model: llama3_8b
  - override /hw: mi300x
train: {local_batch_size: 2, steps: 7}
optimizer: {lr: 1e-5}
launcher: {time: 1:30:00}
""",
    "experiment/ablations/wide": "defaults: [/experiment/base, _self_]\ntrain.steps: 8\nrun.name: 1.10\n",
    "experiment/as_a_choice": "defaults:\n  - override /experiment: base\nseed: 2\n",
    "experiment/no_defaults": "defaults: null\nseed: 3\n",
    "experiment/muon": "optimizer: {algorithm: muon, momentum: 0.9}\n",
    "experiment/idle": "dpo: {beta: 0.5}\n",
    "experiment/typo": "train: {stpes: 3}\n",
    "experiment/circle": "defaults: [circle]\n",
    "experiment/folders": "hydra:\n  run: {dir: 'one/${seed}'}\n  sweep: {dir: many}\n  job: {chdir: false}\n",
    "experiment/as_typed": "generate: {prompt: 'cost ${seed}'}\nlauncher: {setup: ['echo ${oc.env:X} ${PATH}']}\n",
    "mine": "defaults:\n  - config\n  - experiment: base\n  - _self_\nseed: 5\ntrain: {steps: 6, gc_every: 9}\n",
    "model/mine": """
# @package _global_
defaults: [llama3_tiny, _self_]
train:
  compile: ${oc.env:X,false}
optimizer:
  warmup_steps: ${train.steps}
launcher:
  setup: ['export A=${HOME} B=\\${C}']
hydra: {run: {dir: 'of/${model.name}'}}
""",
    "hydra/launcher/cluster": "defaults: [submitit_slurm]\npartition: big\ntimeout_min: 30\ngres: null\n"
    "setup: ['export A=${oc.env:NOT_SET_HERE,a} B=${B}']\n",
    "experiment/searched": """
defaults:
  - override /hydra/sweeper: optuna
  - override /model: qwen3_tiny.yaml
  - optional local: default
  - debug: null
hydra:
  mode: MULTIRUN
  sweeper:
    direction: minimize
    n_trials: 7
    params:
      optimizer.lr: tag(log, interval(1e-4, 1e-2))
      seed: 1, 2
""",
    "debug/default": "train: {steps: 1}\n",
}


@pytest.fixture(scope="module")
def conf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conf")
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.yaml").write_text(text.lstrip())
    return folder


@pytest.fixture
def composed(conf):
    return lambda *words, **options: api.compose(words, config_dirs=[conf], **options).config


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "site.yaml"))
    return (tmp_path / "site.yaml").write_text


def test_an_experiment_beats_the_recipe_and_the_site_and_loses_to_the_command_line(composed, site):
    site("hw: h100\nseed: 3\ntrain: {steps: 99}\n")
    config = composed("optimizer.lr=2e-5", "+experiment=base")
    assert (config.hw.name, config.recipe, config.seed) == ("mi300x", "torchtitan/llama3_8b/mi300x_bf16", 3)
    assert (config.train.local_batch_size, config.train.steps, config.optimizer.lr) == (2, 7, 2e-5)
    assert (config.experiment, config.launcher.time) == ("base", "1:30:00")
    assert composed("+experiment=base", "hw=mi355x").hw.name == "mi355x"


def test_experiments_build_on_each_other_combine_and_sweep(composed, conf):
    wide = composed("+experiment=ablations/wide")
    assert (wide.model.name, wide.train.steps, wide.run.name) == ("llama3_8b", 8, "1.10")
    assert composed(f"+experiment={conf}/experiment/base.yaml").train.steps == 7
    assert composed("+experiment=as_a_choice").train.steps == 7
    assert composed("+experiment=no_defaults").seed == 3
    both = composed("+experiment=[base,muon]")
    assert (both.train.steps, both.optimizer.algorithm) == (7, "muon")
    points = api.compose_sweep(["+experiment=base,ablations/wide"], config_dirs=[conf])
    assert [each.config.train.steps for each in points] == [7, 8]


def test_the_command_line_takes_back_what_an_experiment_set(conf):
    line = ["+experiment=[base,muon]", "optimizer.algorithm=adamw", "train.tokens=1M", "~train.local_batch_size"]
    config = api.plan(line, config_dirs=[conf]).config
    assert (config.train.local_batch_size, config.train.steps) == (1, 16)  # 1M / (8 x 8192), rounded up


@pytest.mark.network
@pytest.mark.parametrize("name", Catalog().options("experiment"))
def test_a_shipped_experiment_plans(name):
    words = {"chat_lora": [f"data.path={ROOT}/examples/chats.jsonl"], "llama3_8b_c4": ["hw=mi355x"]}.get(name, [])
    plan = api.plan([f"+experiment={name}", *words])
    assert (plan.fits, plan.config.run.name) == (True, name)


def test_an_experiment_beats_the_primary_config_and_a_printed_config_can_be_read_back(composed, tmp_path):
    config = composed(config_name="mine")
    assert (config.seed, config.train.gc_every, config.train.steps) == (5, 9, 7)
    printed = succeed("model=deepseek_v3_16b hw=mi355x precision=fp8 +env.A=010 --cfg job").stdout
    (tmp_path / "saved.yaml").write_text(printed)
    assert succeed(f"-cd {tmp_path} -cn saved --cfg job --resolve").stdout == printed
    (tmp_path / "earlier.yaml").write_text(printed.replace("\nprecision:\n", "\nprecision:\n  autocast: true\n"))
    assert succeed(f"-cd {tmp_path} -cn earlier --cfg job").stdout == printed  # a retired key is dropped
    other = api.plan(["precision=bf16", "hw=mi300x"], config_dirs=[tmp_path], config_name="saved").config
    assert (other.precision.scaling, other.hw.memory_gib, other.train.local_batch_size) == (None, 192, 11)


def test_an_experiment_holds_an_optuna_sweepers_settings(conf):
    done = succeed(f"-m -cd {conf} +experiment=searched hw=cpu seed=5 dry_run=true format=json")
    assert "7 trials over\n  optimizer.lr=log interval(0.0001, 0.01)\n\n" in done.stderr
    assert (done.json[0]["config"]["model"]["name"], done.json[0]["config"]["seed"]) == ("qwen3_tiny", 5)


def test_an_experiments_folder_for_each_run_does_not_keep_it_from_being_swept():
    assert len(succeed("-m +experiment=llama3_8b_c4 seed=1,2 hw=mi355x task=plan format=json").json) == 2


def test_cfg_prints_one_package_and_info_says_where_values_come_from(conf):
    printed = succeed(f"-cd {conf} +experiment=base --cfg job -p train").stdout
    assert printed.startswith("# @package train\nsteps: 7\n")
    assert succeed("hw=cpu --cfg job --package train.seq_len train.seq_len=48").stdout == "48\n"
    rows = [line.split() for line in succeed(f"-cd {conf} +experiment=base seed=4 --info").stdout.splitlines()]
    assert [str(conf)] in rows and ["seed", "4", "command", "line"] in rows
    assert ["train.steps", "7", f"{conf}/experiment/base.yaml"] in rows
    assert [row for row in rows if row and row[0].endswith("recipe/torchtitan/llama3_8b/mi300x_bf16.yaml")]


def test_interpolations_resolve_in_files_names_and_paths_after_every_override(composed, site, monkeypatch):
    monkeypatch.setenv("USER", "someone")
    monkeypatch.delenv("X", raising=False)
    site("wandb: {entity: '${oc.env:USER}'}\nseed: ${oc.decode:${oc.env:X,41}}\n")
    before = datetime.date.today()
    config = composed("hw=cpu", "model=mine", "train.steps=12", "run.dir=runs/${oc.env:USER}/${now:%Y-%m-%d}")
    assert config.run.dir in {f"runs/someone/{day}" for day in (before, datetime.date.today())}
    assert (config.train.compile, config.optimizer.warmup_steps) == (False, 12)
    assert (config.wandb.entity, config.seed) == ("someone", 41)
    names = ["run.name=${model}-${hydra:runtime.choices.hw}-${seed}", "data.path=[/a/${seed},b]"]
    config = composed("hw=${oc.env:X,cpu}", "train.compile=${oc.env:X,true}", "+env.A=${oc.env:USER}/${B:-c}", *names)
    assert (config.run.name, config.data.path) == ("llama3_tiny-cpu-41", ("/a/41", "b"))
    assert (config.train.compile, config.env) == (True, {"A": "someone/${B:-c}"})


def test_a_sweeps_runs_share_one_timestamp_and_a_resume_resolves_only_what_is_typed():
    points = api.compose_sweep(["hw=cpu", "seed=1,2,3", "run.dir=runs/${now:%f}"])
    assert len({each.config.run.dir for each in points}) == 1
    saved = api.compose(["hw=cpu", "seed=4", r"run.name=\${seed}"]).config
    resumed = recompose(saved, ["wandb.group=seed${seed}"]).config
    assert (resumed.run.name, resumed.wandb.group) == ("${seed}", "seed4")


def test_prompts_and_shell_lines_stay_as_typed(composed):
    config = composed("hw=cpu", "+experiment=as_typed", "generate.system=${oc.env:HOME} ${")
    assert (config.generate.prompt, config.generate.system) == ("cost ${seed}", "${oc.env:HOME} ${")
    assert config.launcher.setup == ("echo ${oc.env:X} ${PATH}",)
    assert composed("hw=cpu", "model=mine").launcher.setup == ("export A=${HOME} B=${C}",)


@pytest.mark.parametrize(
    "word",
    [
        "run.name=${oc.env:MY_TOKEN}",
        "+env.PLAIN=${oc.env:MY_TOKEN,none}",
        "seed=${oc.decode:${oc.env:MY_TOKEN}}",
        "model=${oc.env:MY_TOKEN}",
        "run.name=${oc.env:${oc.env:WHICH}}",
    ],
)
def test_no_secret_is_resolved_or_shown(word, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "opensesame")
    monkeypatch.setenv("WHICH", "MY_TOKEN")
    done = primus(["hw=cpu", word, "--cfg", "job"])
    assert (done.status, "MY_TOKEN looks like a secret" in done.stderr, "opensesame" in done.text) == (2, True, False)


def test_submitits_keys_reach_the_batch_script(tmp_path):
    theirs = {"partition": "p", "timeout_min": 90, "mem_gb": 64, "nodes": 2, "gpus_per_node": 4, "tasks_per_node": 1}
    theirs |= {"comment": "hi", "signal_delay_s": 60, "name": "job", "additional_parameters.mail-type": "END"}
    words = ["hydra/launcher=submitit_slurm", *(f"hydra.launcher.{name}={value}" for name, value in theirs.items())]
    common = ["hw=mi300x", "dry_run=true", "format=json"]
    script = succeed([*common, *words, f"hydra.run.dir={tmp_path}"]).json["command"]
    options = "partition=p time=90 mem=64G nodes=2 gpus-per-node=4 comment=hi signal=USR2@60 job-name=job mail-type=END"
    assert [each for each in options.split() if f"#SBATCH --{each}\n" not in script] == []
    assert str(tmp_path) in script


def test_a_users_hydra_launcher_file_and_hydras_folder_keys_apply(composed, conf):
    launcher = composed("hw=mi300x", "hydra.launcher.partition=small", "hydra/launcher=cluster").launcher
    assert (launcher.name, launcher.partition, launcher.time) == ("slurm", "small", "30")
    assert launcher.setup == ("export A=a B=${B}",)
    assert composed("hw=cpu", "+experiment=folders", "seed=2").run.dir == "one/2"
    assert api.compose_sweep(["hw=cpu", "+experiment=folders"], config_dirs=[conf])[0].config.run.dir == "many"
    assert composed("hw=cpu", "model=mine").run.dir == "of/mine"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("+experiment=bsae", "Did you mean base?"),
        ("+experiment=typo", "typo.yaml: train.stpes is not a key. Did you mean train.steps?"),
        ("+experiment=circle", "lead back to themselves"),
        ("+experiment=idle", "dpo.beta has no effect"),
        ("+experiment=chat_lora model=llama3_tiny", "data.path is left open"),
        ("--config-name nothing", "--config-name nothing is not a file"),
        ("--cfg job -p trian", "Did you mean train?"),
        ("-p train", "Add --cfg job"),
        ("'run.name=${oc.env:NOT_SET_HERE}'", "NOT_SET_HERE is not set"),
        ("'run.name=${train.stpes}'", "Did you mean train.steps?"),
        ("'run.dir=${HOME}/runs'", "write ${oc.env:HOME}"),
        ("'run.dir=runs/${run.name}'", "refers to run.name, which is derived later"),
        ("'run.name=${train.steps}' train.tokens=1M", "refers to train.steps, which is derived later"),
        ("'run.name=x-${train}'", "a section"),
        ("'run.name=${oc.env:'", "cannot be read"),
        ("'run.name=${run.name}'", "Recursive"),
        ("hydra.launcher.partition=p", "Add launcher=slurm"),
        ("hydra.launcher.timeout=5", "Did you mean hydra.launcher.timeout_min?"),
        ("hydra/launcher=joblib", "submitit_slurm"),
        ("hydra.sweep.dir=x", "Add -m"),
        ("+debug=default", "+experiment=[NAME,debug/OPTION]"),
        ("'train.steps=${eval:2*3}'", "eval is not a resolver"),
        ("hydra.job.chdir=true", "keep your working folder"),
        ("activation_checkpoint.mode=full", "TorchTitan's name. Use train.activation_checkpoint."),
        ("training.max_norm=2", "Use optimizer.max_grad_norm."),
        ("parallelism.enable_async_tensor_parallel=true", "Use +backend.overrides.parallelism.enable_async"),
        ("tensor_model_parallel_size=2", "Megatron's name. Use parallelism.tp."),
    ],
)
def test_a_hydra_habit_that_cannot_work_is_refused_with_the_way_out(line, expected, conf):
    done = primus(f"-cd {conf} hw=cpu {line} dry_run=true")
    assert (done.status, expected in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hw=cpu tra", ["train."]),
        ("train.se", ["train.seq_len="]),
        ("model=llama3_", [f"model=llama3_{size}" for size in ("405b", "70b", "8b", "tiny")]),
        ("prec", ["precision.", "precision="]),
        ("optimizer.decay=", [f"optimizer.decay={name}" for name in ("cosine", "linear", "sqrt", "wsd")]),
        ("-cd CONF +experiment=ab", ["+experiment=ablations/wide"]),
        ("+exp", ["+experiment="]),
        ("rep", ["report"]),
        ("report ", []),
    ],
)
def test_groups_options_keys_and_values_complete(line, expected, conf):
    assert candidates(line.replace("CONF", str(conf)).split(" "), list(VERBS)) == expected


@pytest.mark.slow
def test_bash_completes_with_hydras_script_and_runs_nothing_in_a_files_name(tmp_path):
    (tmp_path / "hw").mkdir()
    for name in ("mi999", "mi$(touch ran)"):
        (tmp_path / "hw" / f"{name}.yaml").touch()
    (tmp_path / "launch.py").symlink_to(ROOT / "launch.py")
    script = (
        'eval "$(python launch.py -sc install=bash)"; COMP_LINE="python launch.py -cd . hw=mi"; COMP_CWORD=4\n'
        'COMP_POINT=${#COMP_LINE}; hydra_bash_completion; echo "${COMPREPLY[@]}"'
    )
    variables = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}  # noqa: PTH120
    offered = subprocess.check_output(["bash", "-c", script], cwd=tmp_path, env=variables, text=True).split()
    assert offered == [f"hw=mi{name}" for name in ("300x", "325x", "350x", "355x", "999")]
    assert not (tmp_path / "ran").exists()


def test_the_printed_config_is_plain_yaml_and_names_its_experiment(conf):
    assert yaml.safe_load(succeed(f"-cd {conf} +experiment=base --cfg job").stdout)["experiment"] == "base"
