"""The lines in AMD's documentation, with `primus mad` for `madengine`. No rank starts here."""

import json
import shlex
from pathlib import Path

import pytest

from tests.support.command import primus, succeed
from tests.support.configs import request
from tests.support.containers import require_clients, values

CONFIGS = {
    "llama3.1_8B-BF16-pretrain": ("llama3_8b", "bf16"),
    "llama3.1_8B-FP8-pretrain": ("llama3_8b", "fp8"),
    "llama3.1_70B-BF16-pretrain": ("llama3_70b", "bf16"),
    "llama3.1_70B-FP8-pretrain": ("llama3_70b", "fp8"),
    "deepseek_v3_16b-pretrain": ("deepseek_v3_16b", "bf16"),
}
DOCUMENTED = {
    f"primus_train/torchtitan_{gpu}_{config}": (model, gpu.lower(), precision)
    for gpu in ("MI300X", "MI355X")
    for config, (model, precision) in CONFIGS.items()
}
LLAMA = "primus_train/torchtitan_MI300X_llama3.1_8B-BF16-pretrain"


def found(tags):
    return {recipe["name"] for recipe in succeed(f"mad discover --json {tags}").json}


def dry_run(context, more=""):
    line = ["mad", "run", "--tags", LLAMA, "-c", context, "--dry-run", "format=json", *more.split()]
    return succeed(line).json[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", DOCUMENTED)
def test_each_documented_line_works_for_each_documented_recipe(name, engine):
    model, hw, precision = DOCUMENTED[name]
    for tag in ("primus", hw.upper(), "torchtitan"):
        assert name in succeed(f"mad discover --tags {tag}").stdout
    (listed,) = succeed(f"mad discover --json --tags {name}").json
    assert listed["name"] == name
    assert request(listed["overrides"]).config.recipe == f"torchtitan/{model}/{hw}_{precision}"

    succeed(f"""mad build --tags {name} --additional-context '{{"gpu_vendor": "AMD", "guest_os": "UBUNTU"}}'""")
    image = json.loads(Path("build_manifest.json").read_text())["built_models"][name]["docker_image"]

    context = '{"docker_env_vars": {"MAD_SECRET_HFTOKEN": "s3cret", "HSA_NO_SCRATCH_RECLAIM": "1"}}'
    done = succeed(f"mad run --tags {name} --live-output --additional-context '{context}' --dry-run format=json")
    words = shlex.split(done.json[0]["command"])
    assert done.json[0]["config"]["recipe"] == f"torchtitan/{model}/{hw}_{precision}"
    architecture = {"mi300x": "gfx942", "mi355x": "gfx950"}[hw]
    assert {image, "HF_TOKEN", "HSA_NO_SCRATCH_RECLAIM=1", f"MAD_SYSTEM_GPU_ARCHITECTURE={architecture}"} <= set(words)
    assert "s3cret" not in done.text


def test_tags_are_a_union_in_any_case_and_plus_is_an_intersection():
    first, second = found("--tags MI300X"), found("--tags llama3.1_8B-FP8-pretrain")
    assert found("--tags mi300x+LLAMA3.1_8b-fp8-pretrain") == first & second != set()
    for spelling in (" ", ",", " --tags "):
        assert found(f"--tags mi300x{spelling}llama3.1_8B-FP8-pretrain") == first | second
    assert len(found("--tags torchtitan+MI355X+deepseek_v3_16b-BF16-pretrain,deepseek_v3_16b-pretrain+mi355x")) == 1


def test_a_new_recipe_is_one_file(tmp_path):
    (folder := tmp_path / "recipe" / "torchtitan" / "qwen3_30b_a3b").mkdir(parents=True)
    for name in ("h200_fp8_rowwise", "common"):
        (folder / f"{name}.yaml").touch()
    new = found(f"--config-dir {tmp_path}") - found("")
    assert new == {"primus_train/torchtitan_H200_qwen3_30B_A3B-FP8_ROWWISE-pretrain"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "discover, build or run"),
        ("discover --tags MI30X", "Did you mean MI300X"),
        ("discover --tags MI300X+MI355X", "No recipe has all of"),
        ("run", "needs --tags"),
        ("run -t primus --timeout -5", "not a time"),
        ("run -t primus trian.steps=2", "train.steps"),
        ("run -t primus launcher.partition=gpu", "Add launcher=slurm"),
        ("run -m absent.json", "`mad build` writes it"),
        ("run -t primus -f absent.json", "Cannot read"),
        ("""run -t primus --additional-contex '{"A": "s3cret"}'""", "Did you mean --additional-context?"),
        ("""run -t primus -c {"docker_env_vars": {"HF_TOKEN": "s3cret"}}""", "Quote it whole"),
        ("""run -t primus -c '{"docker_env_var": {}}'""", "Did you mean docker_env_vars?"),
        ("""run -t primus -c '{"MAD_SECRET_HFTOKEN": "s3cret"}'""", 'inside "docker_env_vars"'),
        ("""run -t primus -c '{"nodes": 2}'""", 'inside "slurm"'),
        ("""run -t primus -c '{"slurm": {"node": 2}}'""", "Did you mean nodes?"),
        ("""run -t primus -c '{"slurm": {"nodes": 1.5}}'""", "whole number"),
        ("""run -t primus -c '{"slurm": "yes"}'""", "must be a mapping"),
        ("""run -t primus -c '{"docker_env_vars": {"MAD_CONTAINER_IMAGE": "x"}}'""", "top level"),
        ("""run -t primus -c '{"docker_gpus": "4-2"}'""", "by number"),
        ("""run -t primus -c '{"docker_gpus": "0", "slurm": {}}'""", "Slurm chooses"),
        ("""run -t primus -c '{"distributed": {"launcher": "vllm"}}'""", "must be one whose job Primus does"),
        ("""run -t primus -c '{"distributed": {"nnodes": 3}, "slurm": {"nodes": 2}}'""", "slurm.nodes differ"),
        ("""run -t primus -c '{"deploy": "k8s"}'""", "no Kubernetes"),
        ("""build -t MI300X -c '{"gpu_vendor": "NVIDIA"}'""", "is for AMD GPUs"),
        ("""build -t primus -c '{"guest_os": "CENTOS"}'""", "BASE_DOCKER"),
        ("""build -t primus -c '{"docker_build_arg": {"HF_TOKEN": "s3cret"}}'""", "history keeps"),
        ("build -t primus --registry example.com/Team", "lower case"),
    ],
)
def test_bad_arguments_exit_4_with_the_fix_and_no_secret(line, expected, tmp_path):
    done = primus(f"mad {line.replace('-t primus', f'-t {LLAMA}')}")
    assert (done.status, list(tmp_path.iterdir())) == (4, [])
    assert expected in done.stderr
    assert "s3cret" not in done.text


def test_the_flag_beats_the_file_key_by_key_and_an_override_beats_both():
    slurm = {"partition": "mi300", "nodes": 2, "gpus_per_node": 4, "time": "1:30:00", "nodelist": "n[1-4]"}
    Path("context.json").write_text(json.dumps({"slurm": slurm}))
    script = dry_run("{'slurm': {'nodes': 4}}", "-f context.json launcher.partition=other")["command"]
    for expected in ("--nodes=4", "--gpus-per-node=4", "--partition=other", "--time=1:30:00", "--nodelist='n[1-4]'"):
        assert expected in script


def test_a_context_with_the_keys_of_madengines_multi_node_examples_is_carried_out():
    slurm = {"nodes": 2, "output_dir": "./results", "exclusive": True, "network_interface": "ib0", "mem": "256G"}
    context = {
        "_comment": "Two nodes",
        "slurm": slurm | {"gpus_per_node": 4, "modules": ["rocm/7.2", "a;b"], "enable_node_check": True},
        "distributed": {"launcher": "torchrun", "backend": "nccl", "port": 29500, "nnodes": 2, "nproc_per_node": 4},
        "env_vars": {"_comment_nccl": "why", "NCCL_DEBUG": "WARN", "MY_API_KEY": "s3cret"},
        "pre_scripts": [],
        "debug": False,
    }
    done = succeed(["mad", "run", "--tags", LLAMA, "-c", json.dumps(context), "--dry-run", "format=json"])
    (shown,) = done.json
    for expected in ("--nodes=2", "--gpus-per-node=4", "--exclusive", "--mem=256G", "\nmodule load 'a;b'\n"):
        assert expected in shown["command"]
    wanted = {"NCCL_DEBUG": "WARN", "NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0"}
    assert wanted.items() <= shown["environment"].items()
    assert Path(shown["config"]["run"]["dir"]).parent == Path("results").absolute()
    assert "no use for the context's slurm.enable_node_check, distributed.port:" in done.stderr
    assert "s3cret" not in done.text


def test_mounts_gpus_and_an_image_of_the_users_reach_the_engine():
    context = {"docker_mounts": {"/data": "/mnt/a b"}, "docker_gpus": "0,2-4", "MAD_CONTAINER_IMAGE": "team/own:1"}
    context["docker_env_vars"] = {"ODD": "'$x', [y]", "MY_API_KEY": "s3cret", "NUMBER": 3}
    words = shlex.split(dry_run(json.dumps(context))["command"])
    assert "type=bind,source=/mnt/a b,destination=/data" in values(words, "--mount")
    wanted = {"HIP_VISIBLE_DEVICES=0,2,3,4", "WORLD_SIZE=4", "ODD='$x', [y]", "MY_API_KEY", "NUMBER=3"}
    assert wanted <= set(values(words, "--env"))
    assert "team/own:1" in words


def test_a_recipe_for_another_gpu_is_refused_before_anything_is_built(engine, on_mi300x, tmp_path):
    done = primus("mad run --tags torchtitan_MI355X_llama3.1_8B-FP8-pretrain")
    assert (done.status, engine.calls("build"), list(tmp_path.iterdir())) == (4, [], [])
    assert "it is for MI355X, and this machine has 8 x Instinct MI300X" in done.stderr


@pytest.mark.slow
def test_recipes_share_one_build_and_the_manifest_holds_no_secret(engine):
    context = '{"docker_env_vars": {"MAD_SECRETS_HFTOKEN": "s3cret"}, "docker_build_arg": {"BASE_DOCKER": "own:1"}}'
    done = succeed(["mad", "build", "--tags", "llama3_8b", "-c", context, "--live-output", "--clean-docker-cache"])
    (build,) = engine.calls("build")
    assert (values(build, "--build-arg"), "--no-cache" in build) == (["BASE_DOCKER=own:1"], True)
    assert "ARG BASE_DOCKER=docker.io/rocm/primus:v26.9" in done.stdout
    text = Path("build_manifest.json").read_text()
    (image,) = json.loads(text)["built_images"].values()
    assert (image["base_docker"], image["docker_image"]) == ("own:1", values(build, "--tag")[0])
    assert json.loads(text)["built_models"].keys() == found("--tags llama3_8b")
    assert "s3cret" not in text + done.text

    again = succeed(f"mad run -m build_manifest.json -t {LLAMA} --dry-run").stdout
    assert image["docker_image"] in again
    assert "docker build" not in again
    assert "docker save" in succeed(f"mad run -m build_manifest.json -t {LLAMA} --dry-run launcher=slurm").stdout


def test_a_cluster_gets_the_image_from_a_registry_or_as_a_file(engine):
    require_clients("apptainer")
    succeed(f"mad build -t {LLAMA} launcher=slurm --registry registry.invalid/team/")
    assert engine.calls("push")[0][-1].startswith("registry.invalid/team/primus:")
    assert not engine.calls("save")
    settings = succeed(f"mad build -t {LLAMA} container=apptainer format=json").json["settings"]
    assert sorted(path.suffix for path in Path("outputs/images").iterdir()) == [".log", ".sif"]
    assert Path(settings["container.image"]).is_file()


@pytest.mark.parametrize("verb", ["build", "run"])
def test_a_dry_run_builds_and_writes_nothing(verb, engine, tmp_path):
    assert "docker build --file" in succeed(f"mad {verb} --tags {LLAMA} --dry-run").stdout
    assert (engine.calls("build"), list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize("verb", ["build", "run"])
def test_a_stopped_daemon_exits_1(verb, engine, on_mi300x):
    engine.break_verb("info", "Cannot connect to the Docker daemon")
    done = primus(f"mad {verb} --tags {LLAMA}")
    assert done.status == 1
    assert "daemon does not answer" in done.stderr
