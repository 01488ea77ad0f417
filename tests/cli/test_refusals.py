"""A run that cannot work is refused with the cause and the fix, and nothing is written."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.support.command import ROOT, primus, succeed

REFUSALS = {
    "train.stpes=3": "Did you mean train.steps?",
    "+train.stpes=3": "Did you mean train.steps?",
    "++train.stpes=3": "Did you mean train.steps?",
    "lr=0.1": "Did you mean optimizer.lr?",
    "modle=llama3_8b": "Did you mean model?",
    "+backend.overrides.optimizer.name=Muon": "it takes Adam or AdamW",
    "+backend.overrides.parallelism.pipeline_parallel_schedule=1B1F": "it takes 1F1B",
    "+backend.overrides.model.converters=[float8]": "it takes quantize.linear.float8",
    "backend=megatron +backend.overrides.recompute_modules=[ffn]": "it takes core_attn",
    "seed=shuffle(range(0,1000000000))": "is a sweep",
    "-m seed=shuffle(range(0,1000000000))": "more than 10,000 points",
    "-m optimizer.lr=sort(range(0.5,1e9,0.5))": "more than 10,000 points",
    "train=3": "Its keys are train.steps",
    "model=llama_70b": "Did you mean llama3_70b?",
    "callbacks=[mlflow]": "Primus has no MLflow tracker",
    "stauts": "stauts is not a verb. Did you mean status?",
    "model=../hw/cpu": "is not an option",
    "hw.name=mi300x": "Use hw=",
    "steps": "An override is key=value",
    "--nope": "--help",
    "train.steps=abc": "train.steps=abc is not valid: it must be a valid integer",
    "train.steps=0": "greater than or equal to 1",
    "train.steps=2.5": "integer",
    "train.steps=true": "integer",
    "train.steps=": "integer",
    "train.steps={a:1}": "train.steps",
    "train.steps=1,2": "Add -m",
    "optimizer.lr=-1": "greater than 0",
    "optimizer.lr=nan": "finite",
    "train.compile=maybe": "boolean",
    "train.loss=fusd": "Did you mean fused?",
    "parallelism.dp_shard=0": "-1",
    "model.dim=100": "model.n_heads=8 does not divide model.dim=100",
    "model.mla.kv_rank=8": "has no meaning for llama3_tiny",
    "model=deepseek_v3_tiny model.moe.top_k=9": "at most the 8 experts",
    "model.family=mamba": "backend=torchtitan has no mamba models",
    "model=llama3_8b hw=mi300x parallelism.tp=7": (
        "parallelism.tp=7 does not divide llama3_8b's 8 key-value heads. Use 1, 2, 4 or 8."
    ),
    "gpus_per_node=3 parallelism=fsdp_tp": "needs a multiple of 2 ranks, and the job has 3",
    "gpus_per_node=4 parallelism.dp_shard=2": "needs 2 ranks, and the job has 4",
    "gpus_per_node=8 parallelism.pp=8": "more than llama3_tiny's 4 layers",
    "gpus_per_node=2 parallelism.pp=2 train.local_batch_size=1": "each of the 2 pipeline stages",
    "gpus_per_node=2 parallelism.tp=2 train.seq_len=30": "multiple of 4",
    "gpus_per_node=2 parallelism=fsdp_ep": "has no experts",
    "model=deepseek_v3_tiny gpus_per_node=3 parallelism.ep=3": "does not divide deepseek_v3_tiny's 8 experts",
    "model=deepseek_v3_tiny gpus_per_node=2 parallelism.ep=4": "does not divide the 2 ranks",
    "model=deepseek_v3_tiny gpus_per_node=2 parallelism.tp=2 parallelism.ep=2": "without FSDP",
    "gpus_per_node=4 parallelism=ddp parallelism.tp=2": "cannot combine DDP with parallelism.tp",
    "gpus_per_node=2 parallelism.pp=2 model.tie_embeddings=true": "ties its output layer",
    "gpus_per_node=2 parallelism.cp=2 kernels.context=ring": "needs GPUs",
    "gpus_per_node=2 train.global_batch_size=7": "such as 8",
    "train.global_batch_size=8 train.local_batch_size=2 train.grad_accum=2": "Leave one of the three out",
    "hw=mi300x precision=mxfp8 dry_run=true": "run precision=mxfp8. Use fp32, bf16, fp8, fp8_delayed or fp8_rowwise",
    "precision=fp8 train.seq_len=30": "multiple of 16",
    "model=llama3_70b hw=mi355x precision=fp8": "found no GPU. Add dry_run=true",
    "nodes=2": "Add launcher=slurm",
    "data=text": "data.path",
    "data=text data.path=missing.txt": "missing.txt",
    "launcher=slurm": "launcher=slurm needs hw=",
    "launcher.partition=gpu": "Add launcher=slurm",
    "launcher=slurm hw=cpu launcher.time=2h": "not one of Slurm's times",
    "launcher=slurm hw=cpu +launcher.sbatch.nodes=2": "Use nodes",
    "launcher=slurm hw=cpu 'launcher.account=a\nb'": "line break",
    "sweep=demo": "Add -m",
    "-m sweep=dmeo": "Did you mean demo?",
    "-m seed=1,2 train.stpes=3": "Did you mean train.steps?",
    "-m model=llama3_tiny,lama3_8b": "Did you mean llama3_8b?",
    "-m parallelism.tp=3,5": "No point of this sweep can run",
    "-m run.dir=a,b": "cannot be swept",
    "status nowhere": "is not a run's folder",
    "task=preprocess": "nothing to preprocess",
    "model=deepseek_v3_tiny data=hub train.even_routing=true": "use data=mock",
    "+backend.overrides.training.max_nrom=2": "Did you mean training.max_norm?",
    "+backend.overrides.training.max_norm=big": "must be float or int",
    "+backend.overrides.training.steps=3": "Use train.steps",
    "+backend.overrides.optimizer.implementation=quick": "for-loop, foreach or fused",
    "+env.RANK=1": "set for each rank",
    "checkpoint.init_from=./nowhere": "is not a folder",
    "run.dir=/dev/null/run": "not a folder that you can write in",
    "--config-dir nowhere": "is not a folder",
    "resume nowhere": "is not a run's folder",
    "export .": "--to",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder_with_no_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("launchers.local", "hardware.match"):
        monkeypatch.setattr(f"primus.{module}.local_gpus", tuple)


@pytest.mark.parametrize("line", REFUSALS)
def test_a_refusal_names_the_cause_and_writes_nothing(line, tmp_path):
    done = primus(line)
    assert (done.status, done.stdout) == (2, "")
    assert REFUSALS[line] in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "line",
    [
        "+env.HF_TOKEN=s3cret",
        "+env.WANDB_API_KEY=s3cret --cfg job",
        "HF_TOKEN=s3cret",
        "launcher=slurm hw=cpu 'launcher.setup=export HF_TOKEN=s3cret'",
        "+env.PROXY=http://a:s3cret@b",
        "+env.GITHUB_PAT=s3cret",
        "+env.DB_PASS=s3cret",
        f"+env.ANYTHING=ghp_s3cret{'a' * 30}",
        f"-m run.name=a,github_pat_s3cret{'a' * 30}",
        "launcher=slurm hw=cpu 'launcher.setup=wandb login --relogin s3cret'",
        "launcher=slurm hw=cpu 'launcher.setup=hf auth login --token s3cret'",
        "launcher=slurm hw=cpu 'launcher.setup=docker login -u me -p s3cret registry.example'",
        "container=docker 'container.options=--env=DB_PASS=s3cret'",
    ],
)
def test_a_secret_is_refused_without_being_repeated(line):
    done = primus(line)
    assert done.status == 2
    assert "s3cret" not in done.text


def test_a_dry_run_works_without_the_gpu_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_MAX_HW_QUEUES", "4")
    monkeypatch.setenv("HSA_ENABLE_SDMA", "7")
    line = "model=llama3_70b hw=mi355x precision=fp8 dry_run=true +env.HSA_ENABLE_SDMA=0"
    shown = succeed(line).stdout
    for expected in ("dp_shard=8", "RCCL_WARP_SPEED_AUTO=0", "GPU_MAX_HW_QUEUES=4", "HSA_ENABLE_SDMA=0", "worker"):
        assert expected in shown
    assert not any(name.startswith("NCCL_IB") for name in succeed(f"{line} format=json").json["environment"])
    assert not list(tmp_path.iterdir())


def test_a_folder_with_someone_elses_config_is_not_written_over(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    assert "not a Primus run" in primus("run.dir=.").stderr
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_help_lists_every_option_in_conf():
    shown = succeed("--help").stdout
    options = [path.stem for path in (ROOT / "conf").glob("*/*.yaml")]
    assert len(options) > 30
    assert [option for option in options if option not in shown] == []


def test_composing_and_checking_a_run_never_imports_torch():
    code = (
        "import sys; from primus.cli.main import main\n"
        "assert main('model=deepseek_v3_16b hw=mi300x precision=fp8 dry_run=true'.split()) == 0\n"
        "assert not {'torch', 'wandb', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "line",
    [
        "+env.HF_HUB_DISABLE_IMPLICIT_TOKEN=1 +env.MAX_TOKEN=4096 +env.SSH_AUTH_SOCK=/run/agent +env.COMPAT=old",
        """launcher=slurm 'launcher.setup=wandb login --host https://wandb.example "$(cat ~/key)"'""",
        "launcher=slurm 'launcher.setup=wandb login; mkdir -p /scratch; hf auth login --token $HF_TOKEN'",
    ],
)
def test_what_only_sounds_like_a_secret_is_taken(line):
    assert "task: train" in succeed(f"hw=cpu {line} --cfg job").stdout


BOMB = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))
DOUBLING = "".join(f"  A{n + 1}: ${{env.A{n}}}${{env.A{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a: " + "[" * 100_000, "nested more than 20 deep"),
        (f"a0: &a0 [1]\n{BOMB}", "with its aliases expanded"),
        ("a: &a [*a]", "with its aliases expanded"),
        (f"env:\n  A0: x\n{DOUBLING}", "expand without end"),
        ("defaults: [mine]", "config file"),
    ],
    ids=["deep", "aliases", "circle", "references", "itself"],
)
def test_a_config_file_without_end_is_refused(content, expected, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text(f"# @package _global_\n{content}")
    done = primus(f"--config-dir {tmp_path} model=mine hw=cpu --cfg job")
    assert (done.status, expected in done.stderr) == (2, True), done.stderr[:500]


@pytest.mark.parametrize(
    "content", ["env:\n", "env: null\nlauncher:\n  sbatch:\n", "env: {}\nbackend:\n  overrides:\n"]
)
def test_an_empty_section_is_fine_in_the_sites_file_and_a_groups(content, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "mine.yaml").write_text(f"# @package _global_\n{content}")
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "data" / "mine.yaml"))
    assert "name: mine" in succeed(f"--config-dir {tmp_path} data=mine hw=cpu --cfg job").stdout


@pytest.mark.parametrize("locale", [{"PYTHONIOENCODING": "ascii"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}])
def test_accents_are_printed_in_an_ascii_locale(locale):
    command = [sys.executable, ROOT / "launch.py", "hw=cpu", "run.name=café", "--cfg", "job"]
    assert yaml.safe_load(subprocess.check_output(command, env=os.environ | locale))["run"]["name"] == "café"


def test_a_dry_run_says_what_it_could_not_check():
    done = succeed("hw=cpu data=hub data.tokenizer=nobody/tokenizer checkpoint.init_from=nobody/model dry_run=true")
    named = ("could not check", "allenai/c4", "data.tokenizer=nobody/tokenizer", "init_from=nobody/model")
    assert all(each in done.stderr for each in named)
