"""What a container is given, and what is refused before one starts."""

import csv
import os
import resource
import shlex
from pathlib import Path

import pytest

from primus.hardware.match import lacks_its_gpu
from primus.launchers.containers.mounts import Mount, fewest, run_mounts
from tests.support.command import ROOT, primus, succeed
from tests.support.configs import request
from tests.support.containers import StandIn, require_clients, values


@pytest.fixture(autouse=True)
def no_engine(tmp_path, monkeypatch):
    """Hides the engines, since a dry run must work without one, and the shell's own caches and certificates."""
    for name in [name for name in os.environ if name.startswith(("HF_", "SSL_", "REQUESTS_", "TORCH", "TRITON"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def shown(line):
    return succeed(f"{line} dry_run=true format=json").json["container_command"]


def command(line):
    return shlex.split(shown(line).replace("\\\n", ""))


def mounted(line):
    """Returns each mounted path, and whether it may be written."""
    fields = csv.reader(values(command(line), "--mount"))
    return {Path(each[2].removeprefix("destination=")): "readonly" not in each for each in fields}


def test_docker_gets_the_flags_that_rocm_needs_and_is_not_privileged(tmp_path, monkeypatch):
    monkeypatch.setattr("primus.launchers.containers.process.DEVICES", tmp_path)
    words = command("model=llama3_8b hw=mi300x container=docker")
    assert values(words, "--device") == ["/dev/kfd", "/dev/dri"]
    for pair in ("--group-add video", "--ipc host", "--network host", "--security-opt seccomp=unconfined"):
        assert pair in " ".join(words)
    assert values(words, "--cap-add") == ["SYS_PTRACE"]
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert values(words, "--ulimit") == ["memlock=-1", f"nofile={min(most, 2**20)}"]
    assert "--privileged" not in words
    (tmp_path / "infiniband").mkdir()
    assert "/dev/infiniband" in values(command("hw=mi300x container=docker"), "--device")


@pytest.mark.parametrize(
    ("engine", "amd", "nvidia"),
    [
        ("docker", "/dev/kfd", "--gpus all"),
        ("podman", "/dev/kfd", "--device nvidia.com/gpu=all"),
        ("apptainer container.image=a.sif", "--rocm", "--nv"),
    ],
)
def test_each_vendor_gets_its_own_devices_and_a_task_without_gpus_gets_none(engine, amd, nvidia):
    Path("a.txt").write_text("some text")
    tokenises = "hw=mi355x task=preprocess data=text data.path=a.txt"
    for line, wanted in {"hw=mi355x": [amd], "hw=h100": [nvidia], "hw=cpu": [], tokenises: []}.items():
        assert [flag for flag in (amd, nvidia) if flag in shown(f"{line} container={engine}")] == wanted


def test_files_belong_to_the_user_whichever_way_the_engine_maps_accounts(monkeypatch):
    for name, value in {"getuid": 1234, "geteuid": 1234, "getgid": 99, "getgroups": [99, 110]}.items():
        monkeypatch.setattr(os, name, lambda value=value: value)
    docker, podman = command("hw=cpu container=docker"), command("hw=mi300x container=podman")
    assert (values(docker, "--user"), values(docker, "--group-add")) == (["1234:99"], ["110"])
    # podman-run(1): rootless, root inside is the user; and keep-groups allows no other --group-add.
    assert (values(podman, "--user"), values(podman, "--group-add")) == (["0:0"], ["keep-groups"])


def test_only_the_code_the_run_its_inputs_and_the_caches_are_mounted(tmp_path):
    for name in ("books/a.txt", "books/b.txt", "held/out.txt", "held/private.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    inputs = "data=text data.path=books/*.txt data.eval_path=held/out.txt data.cache_dir=tokens"
    assert mounted(f"hw=cpu container=docker {inputs} run.dir=run container.mounts=[held:/x:ro,/y]") == {
        ROOT / "primus": False,
        tmp_path / "books": False,
        tmp_path / "held" / "out.txt": False,
        Path("/x"): False,
        Path("/y"): True,
        tmp_path / "run": True,
        tmp_path / "tokens": True,
        tmp_path / "cache" / "primus": True,
        tmp_path / "cache" / "huggingface": True,
    }
    assert sorted(path.name for path in tmp_path.iterdir()) == ["books", "held"]


def test_links_are_followed_as_in_a_hugging_face_snapshot(tmp_path):
    for name in ("hub/blobs", "hub/snapshots/main"):
        Path(name).mkdir(parents=True)
    Path("hub/blobs/123").write_text("text")
    Path("hub/snapshots/main/a.txt").symlink_to("../../blobs/123")
    Path("latest").symlink_to("hub/snapshots/main")
    found = mounted("hw=cpu container=docker data=text data.path=latest")
    assert {tmp_path / name for name in ("latest", "hub/snapshots/main", "hub/blobs")} <= found.keys()
    assert tmp_path / "hub" not in found


def test_a_video_manifest_brings_the_folders_of_its_clips(tmp_path):
    for name in ("lists", "clips", "unrelated"):
        Path(name).mkdir()
    Path("clips/a.mp4").touch()
    Path("lists/all.csv").write_text("video,caption\n../clips/a.mp4,a cat\n")
    config = request(f"model=wan2.1_tiny data=video data.path={tmp_path}/lists/all.csv").config
    assert fewest(run_mounts(config)) == [Mount.at(tmp_path / "clips"), Mount.at(tmp_path / "lists")]


@pytest.mark.parametrize("engine", ["docker", "apptainer container.image=a.sif"])
def test_the_shells_settings_go_in_by_name_and_its_paths_stay_out(engine, monkeypatch):
    wanted = {"HF_TOKEN": "s3cret1", "WANDB_API_KEY": "s3cret2", "NCCL_DEBUG": "s3cret3", "MINE": "s3cret4"}
    wanted["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
    wanted["https_proxy"] = "http://me:s3cret@proxy.invalid"
    for name, value in (wanted | dict.fromkeys(["LD_LIBRARY_PATH", "CUDA_HOME", "GITHUB_TOKEN"], "/s3cret")).items():
        monkeypatch.setenv(name, value)
    done = succeed(f"hw=mi300x container={engine} container.pass_env=MINE dry_run=true format=json")
    assert "s3cret" not in done.text
    assert all(name in done.json["command"] for name in wanted)
    assert not any(name in done.json["command"] for name in ("LD_LIBRARY_PATH", "CUDA_HOME", "GITHUB_TOKEN"))


def test_docker_is_kept_to_the_gpus_that_slurm_gave_the_job(monkeypatch):
    for name, value in {"SLURM_STEP_GPUS": "4,5", "ROCR_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "0,1"}.items():
        monkeypatch.setenv(name, value)
    variables = values(command("hw=mi300x gpus_per_node=2 container=docker"), "--env")
    assert [each for each in variables if "VISIBLE" in each] == ["ROCR_VISIBLE_DEVICES=4,5"]


def test_on_slurm_the_container_runs_the_copy_of_the_code(tmp_path):
    done = succeed("hw=mi300x launcher=slurm nodes=2 container=podman run.dir=run dry_run=true format=json")
    assert f"{tmp_path}/run/slurm/1/code/primus/worker/__main__.py" in done.json["container_command"]
    assert str(ROOT / "primus") not in done.json["container_command"]
    assert "Every node must already have localhost/primus:latest" in done.stderr


def test_a_host_with_amds_driver_and_no_rocm_leaves_the_check_to_the_image(tmp_path, monkeypatch):
    monkeypatch.setattr("primus.hardware.match.local_gpus", lambda: ())
    monkeypatch.setattr("primus.hardware.match.AMD_DRIVER", tmp_path)
    assert not lacks_its_gpu(request("hw=mi300x container=docker").config)
    assert lacks_its_gpu(request("hw=mi300x").config)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("container=docker", "needs docker, and it is not on the PATH"),
        ("container=docker container.image=Rocm//Primus", "lower case with no stray slash"),
        ("container=docker container.image=--privileged", "not an image's name"),
        ("container=podman container.image=a.sif", "Use container=apptainer"),
        ("container=apptainer", "needs container.image=FILE.sif"),
        ("container=apptainer container.image=primus:v1", "docker://primus:v1"),
        ("container=docker container.mounts=absent", "absent, which does not exist"),
        ("container=docker container.mounts=.:relative", "PATH:/INSIDE"),
        ("container=docker container.mounts=/usr", "would hide the image's own"),
        ("container=docker container.mounts=[.:/x,..:/x]", "would be mounted at /x"),
        ("container=docker container.pass_env=A=1", "+env.NAME=value"),
        ("container=docker 'container.options=--memory 1g'", "one word"),
        ("container=docker container.options=--name=mine", "could not follow the rank"),
        ("container=docker container.options=--env=HF_TOKEN=s3cret", "container.pass_env"),
    ],
)
def test_a_container_that_cannot_work_is_refused_with_the_fix(overrides, expected, tmp_path):
    done = primus(f"hw=cpu {overrides}")
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert expected in done.stderr
    assert "s3cret" not in done.text


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("Cannot connect to the Docker daemon", "sudo systemctl start docker"),
        ("permission denied while trying to connect", "docker group"),
        (None, "Build it with `mad build container=docker`"),
    ],
)
def test_a_stopped_daemon_or_a_missing_image_is_a_plain_message(
    said, expected, tmp_path, tmp_path_factory, monkeypatch
):
    require_clients("docker")
    engine = StandIn(tmp_path_factory, monkeypatch)
    if said:
        engine.break_verb("info", said)
    done = primus("hw=cpu container=docker")
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert expected in done.stderr


def test_a_librarys_variable_goes_in_with_the_file_that_it_names_or_a_note_names_it(tmp_path, monkeypatch):
    Path("gemm.txt").touch()
    Path("graph.xml").touch()
    shell = {
        "HIPBLASLT_TUNING_OVERRIDE_FILE": f"{tmp_path}/gemm.txt",
        "MIOPEN_USER_DB_PATH": f"{tmp_path}/miopen",
        "PYTORCH_TUNABLEOP_FILENAME": "tuned/ops%d.csv",
        "NCCL_DEBUG_FILE": "/dev/stdout",
        "IONIC_LOCKFREE": "all",
        "TENSILE_SOLUTION_SELECTION_METHOD": "2",
        "NCCL_TOPO_FILE": f"{tmp_path}/absent.xml",
        "ROCBLAS_TENSILE_LIBPATH": str(tmp_path),
        "HIP_PATH": "/opt/rocm",
    }
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    line = "hw=mi300x container=docker +env.NCCL_GRAPH_FILE=graph.xml"
    passed = set(values(command(line), "--env"))
    assert passed & shell.keys() == {*list(shell)[:6]} - {"PYTORCH_TUNABLEOP_FILENAME"}
    assert {f"PYTORCH_TUNABLEOP_FILENAME={tmp_path}/tuned/ops%d.csv", f"NCCL_GRAPH_FILE={tmp_path}/graph.xml"} <= passed
    writable = {"gemm.txt": False, "graph.xml": False, "miopen": True, "tuned": True}
    assert {name: mounted(line).get(tmp_path / name) for name in writable} == writable
    assert Path("/dev") not in mounted(line)
    said = succeed(f"{line} dry_run=true").text
    assert "does not get NCCL_TOPO_FILE, ROCBLAS_TENSILE_LIBPATH" in said
    assert "NVTE_CK_IS_V3_ATOMIC_FP32=1" in said.partition("whatever the image sets")[0]
    assert "ROCBLAS_TENSILE_LIBPATH" in values(command(f"{line} container.mounts={tmp_path}"), "--env")
