"""Whole jobs in an imitation of AMD's image, which `make .image/.installed` builds.

It has the image's variables and its kind of torchao, and as in a rank's container, the user is not root and
cannot write in site-packages.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

from primus.weights.shards import tensor_files
from tests.support.command import ROOT, losses, metrics, processes_of, result, wait_until, words, write_prose
from tests.support.configs import SMALL
from tests.support.containers import require
from tests.support.unprivileged import NOBODY

pytestmark = [pytest.mark.image, pytest.mark.thorough, pytest.mark.slow]
IMAGE, SMOLLM2 = ROOT / ".image", "HuggingFaceTB/SmolLM2-135M"
# From AMD's Dockerfile.primus-v26.9, but for those that name a path in it.
VARIABLES = (
    "HSA_ENABLE_SCRATCH_ASYNC_RECLAIM=0 HSA_NO_SCRATCH_RECLAIM=1 NVTE_FLASH_ATTN=0 NVTE_FUSED_ATTN=1 "
    "NVTE_FUSED_ATTN_CK=1 NVTE_FUSED_ATTN_AOTRITON=0 NVTE_CK_IS_V3_ATOMIC_FP32=0 NVTE_CK_USES_BWD_V3=1 "
    "NVTE_CK_USES_FWD_V3=1 NVTE_CK_HOW_V3_BF16_CVT=2 NVTE_CK_JIT=1 NVTE_USE_CAST_TRANSPOSE_TRITON=1 "
    "NVTE_USE_ROCM=1 NVTE_FRAMEWORK=pytorch CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT=2 GPU_ARCHS=native HIP_PLATFORM=amd "
    "PYTORCH_ROCM_ARCH=gfx942;gfx950 TORCH_DIST_USE_NCCL2=0 GPU_USE_DEVICE_QUEUE=1 NVTE_USE_HIPBLASLT=1"
)


class Container:
    def __init__(self, home):
        self.home = home

    def start(self, *arguments):
        variables = dict(each.split("=") for each in VARIABLES.split())
        variables |= dict.fromkeys(("HOME", "TMPDIR"), str(self.home))
        variables |= {"PYTHONPATH": str(ROOT)}
        variables |= {"PATH": f"{IMAGE}/bin:/usr/bin:/bin", "USER": "user", "OMP_NUM_THREADS": "1"}
        confine = ["unshare", "--mount", sys.executable, ROOT / "tests/support/unprivileged.py", ROOT, sys.base_prefix]
        command = [*confine, "--", IMAGE / "bin/python", *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.home, env=variables, **options)

    def python(self, *arguments):
        process = self.start(*arguments)
        said = process.communicate()[0]
        assert process.returncode == 0, said[-6000:]
        return said

    def primus(self, line):
        return self.python(ROOT / "launch.py", *words(line))


@pytest.fixture(scope="module")
def container():
    require((IMAGE / ".installed").exists() and os.geteuid() == 0, "needs root, and `make .image/.installed`")
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        yield Container(Path(home))


def test_the_imitation_has_what_breaks_runs_in_the_real_one(container):
    code = (
        "import importlib.metadata as m, json, os, sysconfig, torchao.quantization as q\n"
        "from primus.worker.startup.torch_api import PRIVATE_API, exists\n"
        "gone = [name for names in PRIVATE_API.values() for name in names if not exists(name)]\n"
        "versions = [m.version(name) for name in ('torch', 'torchao', 'transformers', 'datasets')]\n"
        "read_only = bool(os.statvfs(sysconfig.get_path('purelib')).f_flag & os.ST_RDONLY)\n"
        "print(json.dumps([os.getuid(), read_only, hasattr(q, 'FqnToConfig'), gone, *versions]))"
    )
    found = json.loads(container.python("-c", code).splitlines()[-1])
    assert found == [NOBODY, True, False, [], "2.14.1", "0.15.0+imitation", "5.10.0", "5.0.1"]


def test_megatron_completes_a_run(container):
    container.primus(f"hw=cpu backend=megatron {SMALL} precision=bf16 gpus_per_node=2 run.dir=megatron")
    assert (result(container.home / "megatron")["status"], len(losses(container.home / "megatron"))) == ("completed", 5)


def test_a_branch_with_muon_and_bf16_moments_repeats_its_parent(container):
    optimizer = "optimizer.algorithm=muon optimizer.state_dtype=bfloat16 health.on_spike=skip"
    container.primus(f"hw=cpu {SMALL} {optimizer} checkpoint.keep_every=2 gpus_per_node=2 run.dir=parent")
    container.primus("branch parent --step 2 --to branch")
    assert losses(container.home / "branch") == losses(container.home / "parent")[2:]


def test_a_named_mixtral_trains_with_the_images_transformers(container):
    container.python(
        "-c", "import pathlib, tests.support.tiny_models as t; t.write_model(pathlib.Path('moe'), 'mixtral')"
    )
    short = "train.seq_len=32 train.steps=2 checkpoint.every=2"
    container.primus(f"hw=cpu model=./moe {short} precision=fp8 gpus_per_node=2 run.dir=mixtral")
    assert result(container.home / "mixtral")["engine"]["self_check"]["passed"]


def test_exports_replace_their_bases_with_the_images_transformers(container):
    container.python("-m", "tests.weights.exporting", "mixtral", "qwen3_5", "llama4", "gemma3", "nemotron_h")
    for kind, errors in json.loads((container.home / "export-errors.json").read_text()).items():
        assert max(errors[form] for form in ("whole", "merged", "adapter")) < 2e-5, kind
        names = [set(tensor_files(container.home / f"exports-{kind}" / each, "model")) for each in ("moved", "whole")]
        assert names[0] == names[1]


def test_documents_that_pass_a_window_or_a_threshold_train_as_they_would_alone(container):
    for found in json.loads(container.python("-m", "tests.backends.transformers.thresholds", ".").splitlines()[-1]):
        assert found["passed"]
        assert found["ours"] == pytest.approx(found["library"], rel=2e-5)


def test_a_lora_trains_on_chats_and_answers_with_the_images_peft_and_torchao(container):
    write = "c.write_chat_model(Path('chat'), 'qwen2'); c.write_chats(Path('chats.jsonl'), 8)"
    container.python("-c", f"from pathlib import Path; import tests.support.chats as c; {write}")
    answering = "generate.every=2 generate.max_tokens=4"
    container.primus(f"hw=cpu model=./chat data=chat data.path=chats.jsonl lora.rank=4 {answering} run.dir=lora")
    assert result(container.home / "lora")["engine"]["self_check"]["passed"]
    assert (container.home / "lora/generations.jsonl").exists()


def test_the_installer_keeps_the_kernels_for_hybrid_models_as_the_images_own_builds(container):
    code = "import json, sys, runpy; print(json.dumps(runpy.run_path(sys.argv[1])['gpu_builds']()))"
    kept = json.loads(container.python("-c", code, ROOT / "docker/install.py").splitlines()[-1])
    versions = [kept.get(name) for name in ("mamba-ssm", "causal-conv1d", "flash-linear-attention", "fla-core")]
    assert versions == ["2.3.1", "1.5.0.post8", "0.5.2", "0.5.2"]


def test_recurrent_layers_keep_documents_apart_with_the_images_transformers(container):
    found = json.loads(container.python("-m", "tests.backends.transformers.recurrent_cases").splitlines()[-1])
    assert {"qwen3_5_text", "nemotron_h", "lfm2"} <= found.keys()
    assert {kind: errors for kind, errors in found.items() if not max(errors) < 1e-4} == {}


def test_every_adapter_of_a_hybrid_model_trains_with_those_kernels_installed(container):
    write = "h.write_hybrid(Path('granite'), 'granitemoehybrid')"
    container.python("-c", f"from pathlib import Path; import tests.support.hybrid_models as h; {write}")
    short = "train.seq_len=32 train.steps=2 checkpoint.every=2"
    container.primus(f"hw=cpu model=./granite lora.rank=4 precision=bf16 {short} gpus_per_node=1 run.dir=hybrid")
    assert result(container.home / "hybrid")["engine"]["self_check"]["passed"]
    container.primus("export hybrid --to hybrid-adapter")
    adapter = load_file(container.home / "hybrid-adapter/adapter_model.safetensors")
    assert "base_model.model.model.layers.0.mamba.out_proj.lora_B.weight" in adapter
    assert [name for name, each in adapter.items() if not each.any()] == []


def test_wan_trains_on_real_clips_and_is_exported(container):
    container.python(ROOT / "examples/moving_squares.py", "squares", "--steps=2")
    data = "data=video data.path=squares/clips model.video.encoders=squares/encoders"
    container.primus(f"hw=cpu model=wan2.2_tiny {data} precision=fp8 train.steps=2 run.dir=wan")
    container.primus("export wan --to pipeline")
    assert result(container.home / "wan")["status"] == "completed"
    assert (container.home / "pipeline/model_index.json").exists()


@pytest.mark.network
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("layers", "ranks"), [(2, 1), pytest.param(30, 2, marks=pytest.mark.exhaustive)])
def test_smollm2_is_fine_tuned_compiled_in_fp8_and_killed_resumed_and_exported(container, layers, ranks):
    """CI takes the model's first two layers, on one rank."""
    import transformers

    home, steps = container.home, 5
    for left_over in ("base", "run", "tuned"):
        shutil.rmtree(home / left_over, ignore_errors=True)
    transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, num_hidden_layers=layers).save_pretrained(home / "base")
    transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(home / "base")
    for file in (home / "base").iterdir():
        file.chmod(0o644)  # the container's user is another
    book, folder = write_prose(home / "book.txt", 40_000), home / "run"
    line = (
        f"hw=cpu gpus_per_node={ranks} model=smollm2_135m checkpoint.init_from={home}/base data=text data.path={book} "
        "train.compile=true precision=fp8 train.loss=fused train.seq_len=64 train.local_batch_size=1 "
        f"train.steps={steps} model.n_layers={layers} checkpoint.every=2 run.dir={folder}"
    )
    launcher = container.start(ROOT / "launch.py", *words(line))
    saved = folder / "checkpoints"
    wait_until(lambda: launcher.poll() is not None or (len(metrics(folder)) >= 3 and any(saved.glob("step-*"))), 900)
    launcher.kill()
    assert (said := launcher.communicate()[0]) and launcher.returncode == -signal.SIGKILL, said
    wait_until(lambda: not processes_of(folder))
    before = metrics(folder)

    container.primus(f"resume {folder}")
    after, final = metrics(folder), result(folder)
    assert (final["status"], [each["step"] for each in after]) == ("completed", [1, 2, 3, 4, 5])
    assert after[1]["attempt"] == before[0]["attempt"] != after[-1]["attempt"]
    assert losses(folder)[: len(before)] == [each["loss"] for each in before]
    assert [trial["passed"] for kind in ("fp8", "compile") for trial in final["trials"][kind]] == [True, True]
    assert (final["trials"]["compiled"], final["engine"]["fp8_layers"]) == (True, layers * 7)

    container.primus(f"export {folder} --to tuned")
    score = (
        "import transformers as t\n"
        "ids = t.AutoTokenizer.from_pretrained('tuned')(open('book.txt').read(), return_tensors='pt').input_ids\n"
        "ids = ids[0, : 16 * 64].view(16, 64)\n"
        "load = t.AutoModelForCausalLM.from_pretrained\n"
        "print('\\n', *(load(name, dtype='float32')(ids, labels=ids).loss.item() for name in ('base', 'tuned')))"
    )
    base, tuned = map(float, container.python("-c", score).splitlines()[-1].split())
    print(losses(folder), base, tuned, final["trials"])
    assert tuned < base, "it has learnt some of this book"
    assert base < 5 or layers < 30, "the whole model knows English"
