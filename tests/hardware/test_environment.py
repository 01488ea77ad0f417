"""The variables that the ranks get. The required values are those of AMD's own launcher and installation guide."""

import os
import subprocess
import sys

import pytest

from primus.runs.folder import RunFolder
from primus.worker.startup.environment import prepare_environment
from tests.support.command import ROOT, succeed
from tests.support.configs import resolved
from tests.support.hosts import rocminfo

ATOMIC = "NVTE_CK_IS_V3_ATOMIC_FP32"


def dry_run(line):
    shown = succeed(f"{line} dry_run=true format=json").json
    return shown["environment"], " ".join(shown["notes"])


@pytest.mark.parametrize(
    ("line", "name", "right", "wrong"),
    [
        ("hw=mi300x", ATOMIC, "1", "0"),
        ("hw=mi325x launcher=slurm", ATOMIC, "1", "0"),
        ("hw=mi350x", "RCCL_WARP_SPEED_AUTO", "0", "1"),
        ("hw=mi355x task=collectives", "RCCL_WARP_SPEED_AUTO", "0", "1"),
        ("hw=mi300x", "AMDGCN_USE_BUFFER_OPS", "0", "1"),
        ("hw=mi300x precision=fp8 kernels.fused=triton train.compile=false", "AMDGCN_USE_BUFFER_OPS", "0", "1"),
        ("hw=mi355x model=wan2.1_t2v_1.3b", "TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "1", "0"),
        ("hw=mi355x model=llama3_8b backend=megatron precision=mxfp8", "NVTE_ROCM_ENABLE_MXFP8", "1", "0"),
    ],
)
def test_a_required_variable_beats_the_shell_with_a_note_and_yields_only_to_env(monkeypatch, line, name, right, wrong):
    variables, notes = dry_run(line)
    assert (variables[name], name in notes) == (right, False)
    monkeypatch.setenv(name, wrong)
    variables, notes = dry_run(f"{line} +hw.env.{name}={wrong}")
    assert variables[name] == right
    assert f"{name}={right} in place of {wrong}" in notes
    variables, notes = dry_run(f"{line} +env.{name}={wrong}")
    assert variables[name] == wrong
    assert f"env.{name}={wrong} is a risk" in notes


def test_a_variable_for_speed_yields_to_the_shell_and_a_hazard_stays_with_its_hardware(monkeypatch):
    assert dry_run("hw=mi350x")[0]["PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32"] == "0"
    monkeypatch.setenv("PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32", "1")
    assert dry_run("hw=mi355x")[0]["PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32"] == "1"
    for line in ("hw=h100", "hw=cpu train.compile=true", "hw=mi300x train.compile=false"):
        assert "AMDGCN_USE_BUFFER_OPS" not in dry_run(line)[0]


def test_a_generic_amd_card_gets_amds_variables_here_and_on_a_clusters_node(host, tmp_path, monkeypatch):
    on_a_cluster = resolved("hw=generic launcher=slurm dry_run=true")
    host(rocminfo=rocminfo("gfx942", "AMD Instinct MI308X", 192, units=80))
    wanted = {ATOMIC: "1", "HSA_NO_SCRATCH_RECLAIM": "1", "AMDGCN_USE_BUFFER_OPS": "0"}
    assert wanted.items() <= dry_run("")[0].items()

    (tmp_path / "logs").mkdir()
    monkeypatch.setattr(os, "environ", dict(os.environ) | {ATOMIC: "0"})
    assert prepare_environment(on_a_cluster, RunFolder(tmp_path), rank=0).hw.arch == "gfx942"
    assert wanted.items() <= os.environ.items()
    assert f"{ATOMIC}=1 in place of 0" in RunFolder(tmp_path).events_file.read_text()


def test_ranks_that_start_together_share_one_aiter_cache_that_holds_the_images_kernels(tmp_path):
    (jit := tmp_path / "packages" / "aiter" / "jit").mkdir(parents=True)
    (jit.parent / "__init__.py").write_text("raise SystemExit('imported too early')")
    kernel = os.urandom(2**24)
    (jit / "module_fmha.so").write_bytes(kernel)
    code = (
        "import os; from primus.worker.startup.environment import provide_aiter_cache; provide_aiter_cache('gfx942');"
        "folder = os.environ['AITER_JIT_DIR']; print(folder, os.path.getsize(folder + '/module_fmha.so'))"
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "packages"), "XDG_CACHE_HOME": str(tmp_path / "cache")}

    def start(count):
        options = {"env": variables, "cwd": ROOT, "stdout": subprocess.PIPE, "text": True}
        ranks = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(count)]
        return {tuple(rank.communicate()[0].split()) for rank in ranks}

    ((folder, size),) = start(3)
    assert (folder.startswith(f"{tmp_path}/cache/primus/aiter/"), int(size)) == (True, len(kernel))
    (jit / "module_fmha.so").write_bytes(b"another image's")
    ((other, size),) = start(1)
    assert (other != folder, size) == (True, "15")


@pytest.mark.parametrize(
    ("line", "value"),
    [("llama3_70b", "0"), ("llama3_70b train.compile=false", None), ("llama3_8b", None), ("llama3_8b hw=h100", None)],
)
def test_only_a_wide_compiled_model_on_amd_has_its_norms_kernels_load_one_row_at_a_time(line, value):
    variables, _ = dry_run(f"hw=mi355x model={line}")
    assert variables.get("TORCHINDUCTOR_MIX_ORDER_REDUCTION_ALLOW_MULTI_STAGES") == value
