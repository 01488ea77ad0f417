"""Models on the Hub are downloaded once, before a job is queued, and are then used without the network."""

import errno
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, file_download, hf_hub_download
from safetensors.numpy import save_file

from primus import api
from primus.config.convert import updated
from primus.data.tokenizer import find_files, needs_network
from primus.errors import Refusal, Stopped
from primus.families.wan import Wan
from primus.io import hub as hub_access
from primus.runs.folder import RunFolder, StopRequest, config_yaml
from primus.weights import downloads
from primus.weights.adapter import MODEL_FILES
from primus.weights.base import Base
from primus.weights.snapshots import Files
from primus.weights.source import pretrained_files
from primus.worker.startup.downloads import download_together
from tests.support.command import primus, succeed
from tests.support.hub import COMMIT, serving
from tests.support.tokenizers import write_tokenizer

SECRET = "hf_notARealToken"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
SETTINGS = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SETTINGS |= {"intermediate_size": 96, "vocab_size": 272, "auto_map": {"AutoModelForCausalLM": "modeling.Model"}}
WEIGHTS = Files("model", "acme/lm", COMMIT, MODEL_FILES, (".",))
RUN = "model=acme/lm hw=cpu"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves acme/lm, and points this process's huggingface_hub at it with an empty cache."""
    model = tmp_path / "hub/acme/lm"
    write(model, {"config.json": SETTINGS, "generation_config.json": {}, "pytorch_model.bin": "unwanted"})
    write(model, {"model.safetensors.index.json": {"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}}})
    write(model, {"modeling.py": "from .layers import Block\n", "layers.py": ""})
    for name, shard in zip("ab", SHARDS, strict=True):
        save_file({name: np.zeros(4, np.float32)}, model / shard)
    write_tokenizer(model)
    hub_access.refresh.cache_clear()
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path / "hub") as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path / "hf/hub")}).items():
            monkeypatch.setattr(constants, name, value)
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hf", "HF_TOKEN": SECRET}.items():
            monkeypatch.setenv(name, str(value))
        yield hub


@pytest.fixture(params=["HF_HUB_OFFLINE", "unreachable"])
def cut_off(request, hub, monkeypatch):
    offline = request.param == "HF_HUB_OFFLINE"
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True) if offline else hub.close()


@pytest.fixture
def pauses(monkeypatch):
    """Collects the seconds of each wait, and lets the waits pass at once."""
    slept, now = [], time.monotonic
    monkeypatch.setattr(time, "sleep", slept.append)
    monkeypatch.setattr(time, "monotonic", lambda: now() + sum(slept))
    return slept


@pytest.fixture
def queued(hub, tmp_path, monkeypatch):
    """Stands in for Slurm. Returns, for each job, the tensor files that any cache held when it was submitted."""
    sbatch = f"echo $(find {tmp_path} -type l -name '*.safetensors' -printf '%f\\n' | sort) >> {tmp_path}/jobs"
    squeue = 'for job in 7 7_0 7_1; do echo "$job|PENDING|None|$(cat script)"; done'
    for name, script in {"sbatch": f"{sbatch}\necho $1 > script; echo Submitted batch job 7", "squeue": squeue}.items():
        write(tmp_path / "bin", {name: f"#!/bin/sh\n{script}\n"})
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (tmp_path / "jobs").touch()
    return lambda: [line.split() for line in (tmp_path / "jobs").read_text().splitlines()]


def config_of(line):
    return api.check(api.compose(line.split())).config


def cache_as_another_program_would(*names, revision="main"):
    return {Path(hf_hub_download("acme/lm", name, revision=revision)).parent for name in names}.pop()


@pytest.mark.parametrize("revision", ["main", COMMIT])
def test_a_cached_model_is_planned_and_loaded_without_the_network(revision, hub, cut_off):
    names = [file.name for file in (hub.root / "acme/lm").iterdir()]
    snapshot = cache_as_another_program_would(*names, revision=revision)
    cut_off()
    config = config_of(f"{RUN} checkpoint.revision={revision}")
    assert pretrained_files(config).folder() == snapshot
    assert Base.of(config, "acme/lm", COMMIT).folder(config) == snapshot
    assert find_files("acme/lm")["tokenizer.json"] == snapshot / "tokenizer.json"


@pytest.mark.parametrize(
    ("cached", "lacking"), [([], "model.safetensors"), (["model.safetensors.index.json", SHARDS[0]], SHARDS[1])]
)
def test_a_snapshot_that_lacks_weights_is_never_taken_as_whole(cached, lacking, cut_off):
    cache_as_another_program_would("config.json", *cached)
    cut_off()
    with pytest.raises(Refusal, match=f"cannot be reached.*{COMMIT} lacks {lacking}"):
        WEIGHTS.folder()


def test_a_models_code_is_whole_only_with_the_modules_that_it_imports(hub):
    code = Files("model", "acme/lm", None, ("config.json", "*.py"))
    snapshot = cache_as_another_program_would("config.json", "modeling.py")
    assert code.cached() is None
    assert code.folder() == snapshot and (snapshot / "layers.py").exists()


def test_a_video_pipeline_is_whole_only_with_each_transformer_and_encoder(hub, cut_off):
    tensors = ["transformer", "transformer_2", "vae"]
    files = [f"{part}/{name}" for part in tensors for name in ("config.json", "diffusion_pytorch_model.safetensors")]
    files += ["text_encoder/config.json", "text_encoder/model.safetensors", "model_index.json"]
    write(
        hub.root / "acme/wan",
        dict.fromkeys([*files, "tokenizer/tokenizer_config.json", "tokenizer/spiece.model"], "{}"),
    )
    named = {"checkpoint.init_from": "acme/wan", "model.video.encoders": "acme/wan", "model.video.boundary": 0.875}
    config = updated(api.compose(["model=wan2.2_tiny", "hw=cpu"]).config, named)
    weights, encoders = pretrained_files(config), Wan().encoder_files(config)
    snapshot = weights.folder()
    assert encoders.cached() is None and encoders.folder() == snapshot
    cut_off()
    assert weights.folder() == encoders.folder() == snapshot
    (snapshot / "transformer_2/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(Refusal, match="lacks transformer_2/diffusion_pytorch_model"):
        weights.folder()


@pytest.mark.parametrize("how", ["", "task=preprocess", "-m seed=1,2", "+env.HF_HOME=shared"])
def test_weights_are_downloaded_once_before_a_job_is_queued(how, hub, queued, tmp_path):
    (tmp_path / "shared").mkdir()
    succeed(f"{RUN} launcher=slurm {how} run.dir=run")
    assert queued() == [SHARDS]
    assert [hub.count(f"GET /acme/lm/resolve/{COMMIT}/{name}") for name in (*SHARDS, "pytorch_model.bin")] == [1, 1, 0]
    assert any(tmp_path.glob(f"{'shared' if 'HF_HOME' in how else 'hf'}/hub/*/snapshots/*/{SHARDS[0]}"))


@pytest.mark.parametrize("cached", [[], ["config.json", "model.safetensors.index.json", *SHARDS]])
def test_a_models_processor_is_downloaded_with_it_for_the_export(hub, cached):
    write(hub.root / "acme/lm", {"preprocessor_config.json": {}, "onnx/config.json": {}, "trainer_state.json": {}})
    for name in cached:
        cache_as_another_program_would(name)
    succeed(f"{RUN} task=preprocess")
    names = {file.name for file in WEIGHTS.cached().iterdir()}
    assert names & {"preprocessor_config.json", "onnx", "trainer_state.json"} == {"preprocessor_config.json"}


def test_a_false_tie_that_only_the_download_shows_is_refused_before_a_job_is_queued(hub, queued):
    tables = {"model.embed_tokens.weight": np.zeros((2, 2), np.float32), "lm_head.weight": np.eye(2, dtype=np.float32)}
    save_file(tables, hub.root / "acme/lm/model.safetensors")
    write(hub.root / "acme/lm", {"config.json": SETTINGS | {"tie_word_embeddings": True}})
    done = primus(f"{RUN} launcher=slurm run.dir=run")
    assert (done.status, "model.tie_embeddings=false" in done.stderr, queued()) == (2, True, [])
    assert not config_of(RUN).model.tie_embeddings


def test_preprocessing_here_downloads_the_weights_and_a_plan_or_a_dry_run_does_not(hub):
    succeed(f"{RUN} task=plan")
    succeed(f"{RUN} dry_run=true")
    succeed(f"{RUN} task=preprocess dry_run=true")
    assert hub.count(".safetensors") == 0
    succeed(f"{RUN} task=preprocess")
    assert WEIGHTS.cached() and not needs_network("acme/lm")


@pytest.mark.parametrize("where", ["+env.HF_HOME=on-the-nodes", "\"launcher.setup='export HF_HOME=$TMPDIR'\""])
def test_a_cache_on_the_nodes_own_disks_is_left_to_them(where, queued):
    succeed(f"{RUN} launcher=slurm {where} run.dir=run")
    assert queued() == [[]]


def test_a_login_node_without_the_hub_leaves_it_to_the_nodes_unless_they_are_offline_too(hub, queued):
    succeed(f"{RUN} task=plan")
    hub.close()
    assert "lacks model.safetensors" in primus(f"{RUN} launcher=slurm +env.HF_HUB_OFFLINE=1 run.dir=a").text
    assert queued() == [] and not Path("a").exists()
    assert "the job's nodes will download" in succeed(f"{RUN} launcher=slurm run.dir=b").text


def test_a_resume_needs_only_the_base_of_a_lora_and_an_adapter_needs_its_own(hub, monkeypatch, tmp_path):
    config = config_of(f"{RUN} run.dir=run")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": "acme/below"}
    write(tmp_path / "adapter", {"adapter_config.json": settings, "adapter_model.safetensors": ""})

    def needed(config):
        return [each.source for each in downloads.needed_from_the_hub(config)]

    assert needed(config) == ["acme/lm"]
    assert needed(updated(config, {"checkpoint.init_from": str(tmp_path / "adapter")})) == ["acme/below"]
    monkeypatch.setattr(RunFolder, "saved_steps", lambda _: [5])
    assert needed(config) == []
    monkeypatch.setattr(downloads, "base_of_run", lambda _: Base("acme/base", COMMIT, None, ""))
    assert needed(config) == ["acme/base"]


def test_of_the_ranks_that_share_an_empty_cache_one_asks_the_hub(hub, monkeypatch, tmp_path):
    config = updated(config_of(f"{RUN} run.dir=run"), {"nodes": 2, "gpus_per_node": 4})
    monkeypatch.setenv("PRIMUS_ATTEMPT", "first")
    (folder := RunFolder(tmp_path / "run")).logs.mkdir(parents=True)

    def start(rank):
        download_together(config, folder, rank)
        return pretrained_files(config).folder(), sorted(find_files("acme/lm"))

    def requests_of(ranks, cache):
        hub.requests.clear()
        with hub_access.using_cache(tmp_path / cache), ThreadPoolExecutor(ranks) as threads:
            found = list(threads.map(start, range(ranks)))
        assert found == [found[0]] * ranks and "tokenizer_config.json" in found[0][1]
        return sorted(request for request in hub.requests if "acme" in request)

    of_eight = requests_of(8, "of-eight")
    assert of_eight == requests_of(1, "of-one") and hub.count("/api/models/") == 1
    assert requests_of(8, "of-eight") == []


def test_a_node_that_has_the_files_waits_for_the_others_until_it_is_told_to_stop(hub, monkeypatch, tmp_path):
    config = updated(config_of(f"{RUN} run.dir=run"), {"nodes": 3, "gpus_per_node": 1})
    monkeypatch.setenv("PRIMUS_ATTEMPT", "first")
    (folder := RunFolder(tmp_path / "run")).logs.mkdir(parents=True)
    folder.request_stop(StopRequest("cancelled"))
    for rank in (0, 1):  # the third is still downloading
        with pytest.raises(Stopped, match="while a node was downloading"):
            download_together(config, folder, rank)


@pytest.mark.parametrize(
    ("request_", "status", "headers", "seconds"),
    [
        ("/api/models/", 429, lambda: {"Retry-After": "40"}, 40),
        ("/api/models/", 429, lambda: {"RateLimit": '"api";r=0;t=200'}, 200),
        ("/api/models/", 503, lambda: {"Retry-After": formatdate(time.time() + 102, usegmt=True)}, 100),
        (f"GET /acme/lm/resolve/{COMMIT}/{SHARDS[1]}", 502, dict, 1),
    ],
)
def test_a_busy_hub_is_waited_for_as_long_as_it_asks(request_, status, headers, seconds, hub, pauses):
    hub.fail(request_, status, headers())
    assert (WEIGHTS.folder() / SHARDS[1]).is_file()
    assert seconds <= sum(pauses) <= 1.15 * seconds


def test_a_config_and_a_tokenizer_wait_too(hub, pauses):
    for fetch in (lambda: config_of(f"{RUN} task=plan"), lambda: find_files("acme/lm")):
        hub.fail("HEAD", 429, {"Retry-After": "30"}, times=2)
        pauses.clear()
        fetch()
        assert 60 <= sum(pauses) <= 66


@pytest.mark.parametrize(("after", "waits"), [("250", 3), ("86400", 0)])
def test_a_hub_that_stays_busy_is_given_up_on_and_the_network_is_not_blamed(after, waits, hub, pauses):
    hub.fail("/api/models/", 429, {"Retry-After": after}, times=99)
    with pytest.raises(Refusal, match=rf"limiting requests \(HTTP 429\).*Try again in {int(after):,} s") as refusal:
        WEIGHTS.folder()
    assert len(pauses) == waits and "network" not in str(refusal.value)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device. Free some space"),
        (OSError(errno.EROFS, "Read-only file system", "blobs"), "at blobs: Read-only file system. Make that folder"),
        (PermissionError(errno.EACCES, "Permission denied", "blobs"), "at blobs: Permission denied"),
        (RuntimeError("Data processing error: IO Error: Disk quota exceeded (os error 122)"), "Disk quota exceeded"),
    ],
)
def test_a_failed_write_names_its_cause(error, cause, hub, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(file_download, "http_get", fail)
    for fetch in (WEIGHTS.folder, lambda: find_files("acme/lm")):
        with pytest.raises(Refusal, match=f"cannot be stored.*{cause}.*export HF_HOME"):
            fetch()


# In a process of its own, since `datasets` reads its variables once, when it is imported.
STREAM = """
import json, sys, time
from pathlib import Path
from primus.config.convert import resolved
from primus.data.hub import open_split
from primus.runs.folder import RunFolder
from primus.worker.startup.shared_data import prepare_together
time.sleep = lambda seconds: None
folder, rank = RunFolder(Path("run")), int(sys.argv[1])
config = resolved(folder.read_config())
prepare_together(config, folder, rank)
print(json.dumps(list(open_split(config.data, "train").documents(rank, 0, 1))))
"""


@pytest.mark.slow
def test_rank_0_opens_a_dataset_for_all_and_a_stream_outlasts_a_busy_hub(hub, tmp_path):
    texts = [[f"{shard} {row}" for row in range(3)] for shard in range(2)]
    for shard, rows in enumerate(texts):
        write(hub.root / "acme/text", {f"train-{shard}.jsonl": "\n".join(json.dumps({"text": row}) for row in rows)})
    config = config_of("hw=cpu gpus_per_node=2 data=hub data.path=acme/text dry_run=true")
    write(tmp_path / "run", {"config.yaml": config_yaml(config)})
    variables = os.environ | {"PRIMUS_ATTEMPT": "first", "USE_TORCH": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}

    def read(rank):
        hub.requests.clear()
        return json.loads(subprocess.check_output([sys.executable, "-c", STREAM, str(rank)], env=variables))

    hub.fail("/tree/", 429, {"Retry-After": "1"})
    assert read(0) == texts[0]
    hub.fail("train-1.jsonl", 500, {}, times=8)  # more than the library's own five retries
    assert read(1) == texts[1]
    assert {request.rpartition("/")[2] for request in hub.requests if "acme" in request} == {"train-1.jsonl"}
    assert not any(SECRET.encode() in file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file())


def test_the_shards_that_an_index_names_are_downloaded_whatever_their_names(hub):
    model, shards = hub.root / "acme/lm", {"a": "layers-0.safetensors", "b": "outside.safetensors"}
    write(model, {"model.safetensors.index.json": {"weight_map": shards}, "consolidated.safetensors": "unwanted"})
    for old, new in zip(SHARDS, shards.values(), strict=True):
        (model / old).rename(model / new)
    assert {file.name for file in WEIGHTS.folder().glob("*.safetensors")} == set(shards.values())
