"""What the backend refuses and notes before anything starts, and that its documents are true."""

import re
import subprocess
import sys

import pytest

from primus.backends.megatron import checks, transformer_engine
from primus.backends.megatron.overrides import known_options
from primus.backends.megatron.settings import settings_of
from primus.config.convert import updated
from primus.errors import Refusal, RunFailure
from primus.hardware.detect import Gpu
from tests.backends.megatron.ranks import run_cases
from tests.support.command import ROOT, primus
from tests.support.configs import plan, resolved

MEGATRON_LM_FLAGS = {"micro_batch_size", "use_torch_fsdp2"}
GPU = "backend=megatron hw=mi355x"


def support_table():
    section = (ROOT / "docs/reference/megatron.md").read_text().split("## What it supports")[1].split("\n## ")[0]
    rows = [line.split("|")[1:4] for line in section.splitlines() if line.startswith("| `")]
    return [
        (example, gpu.split()[0].rstrip(":,"), cpu.split()[0].rstrip(":,"))
        for examples, gpu, cpu in rows
        for example in re.findall("`([^`]+)`", examples)
    ]


def verdict(line):
    try:
        plan(f"backend=megatron gpus_per_node=4 task=plan {line}")
    except Refusal:
        return "refused"
    return "runs"


@pytest.mark.parametrize(("example", "on_gpu", "on_cpu"), support_table())
def test_the_support_table_is_true(example, on_gpu, on_cpu):
    assert (verdict(f"hw=mi355x {example}"), verdict(f"hw=cpu {example}")) == (on_gpu, on_cpu)


def test_the_support_table_has_every_value_of_the_keys_that_choose_how_to_compute():
    from primus.config.schema.machine import Attention

    listed = {example for example, *_ in support_table()}
    expected = {f"kernels.attention={name}" for name in Attention.__args__ if name != "auto"}
    expected |= {f"precision={path.stem}" for path in (ROOT / "conf/precision").iterdir()}
    expected |= {f"parallelism={path.stem}" for path in (ROOT / "conf/parallelism").iterdir()} - {"parallelism=fsdp_ep"}
    assert expected <= listed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precision=fp8", "needs Transformer Engine, and that runs on GPUs only"),
        ("precision=fp8_rowwise", "no FP8 with a scale per row"),
        ("model.vocab_size=509 gpus_per_node=2 parallelism.tp=2", "Use model.vocab_size=510"),
        ("+backend.overrides.bucket_sise=1", "Did you mean bucket_size"),
        ("+backend.overrides.hidden_size=64", "Use model= and the model.* keys"),
        ("+backend.overrides.mtp_num_layers=1", "makes another model"),
        ("+backend.overrides.overlap_grad_reduce=3", "it must be bool"),
        ("+backend.overrides.micro_batch_size=0", "1 or more"),
        ("+backend.overrides.fp8_margin=1", "Use precision=fp8"),
        ("+backend.overrides.apply_rope_fusion=true", "needs Transformer Engine"),
        ("gpus_per_node=2 parallelism.pp=2 +backend.overrides.micro_batch_size=3", "Use a multiple of 3"),
        ("gpus_per_node=2 parallelism.pp=2 +backend.overrides.use_torch_fsdp2=true", "goes with neither"),
        ("model=deepseek_v3_tiny model.moe.normalize=false", "always normalises sigmoid"),
        ("model=deepseek_v3_tiny model.moe.n_groups=4 model.moe.top_groups=2", "Use model.moe.top_k=4"),
    ],
)
def test_a_refusal_gives_the_cause_or_the_fix_and_starts_nothing(line, message, tmp_path):
    done = primus(f"backend=megatron hw=cpu {line} run.dir={tmp_path / 'run'}")
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert message in " ".join(done.text.split())


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("parallelism=fsdp_pp", "shards the optimizer's state"),
        ("+backend.overrides.bucket_size=1000", "bucket_size has no effect under FSDP"),
        ("model=llama3_70b train.activation_checkpoint=selective", "recompute_num_layers has no effect"),
        ("precision=fp8", "precision.all_gather has no effect"),
    ],
)
def test_a_setting_that_does_less_than_it_says_is_noted(line, note):
    assert any(note in each for each in plan(f"{GPU} task=plan {line}").notes)


@pytest.fixture
def gpu_machine(monkeypatch):
    gpus = (Gpu(vendor="amd", product="AMD Instinct MI355X", arch="gfx950", memory_gib=288),)
    monkeypatch.setattr(transformer_engine, "local_gpus", lambda: gpus)
    monkeypatch.setattr(transformer_engine, "is_installed", lambda: False)


def fp8_run(**changes):
    return updated(resolved(f"{GPU} precision=fp8 task=plan"), {"task": "train", **changes})


def test_fp8_is_refused_where_this_python_would_run_it_without_transformer_engine(gpu_machine):
    with pytest.raises(Refusal, match="precision=fp8 needs Transformer Engine, and it is not installed"):
        checks.check(fp8_run())


@pytest.mark.parametrize(
    "change",
    [{"launcher.name": "slurm"}, {"container.name": "docker"}, {"dry_run": True}, {"task": "plan"}, {"rehearse": True}],
    ids=str,
)
def test_fp8_is_only_noted_where_this_machine_says_nothing_of_the_job(gpu_machine, change):
    assert "needs Transformer Engine where the job runs" in checks.check(fp8_run(**change))[0]


def test_a_rank_without_transformer_engine_fails_for_fp8_and_falls_back_for_bf16():
    with pytest.raises(RunFailure, match="precision=fp8 needs Transformer Engine"):
        transformer_engine.choose(fp8_run(), installed=False)
    with_te, (note,) = transformer_engine.choose(resolved(f"{GPU} task=plan"), installed=False)
    assert not with_te and "local layers" in note
    assert transformer_engine.choose(fp8_run(), installed=True) == (True, [])


def test_attention_that_the_environment_turns_off_is_refused_and_env_turns_it_on_again(monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    with pytest.raises(Refusal, match="NVTE_FLASH_ATTN=0, in the image or the shell, turns off the flash attention"):
        plan(f"{GPU} task=plan kernels.attention=flash")
    assert resolved(f"{GPU} task=plan kernels.attention=flash +env.NVTE_FLASH_ATTN=1").kernels.attention == "flash"


@pytest.mark.parametrize(("data", "recipe"), [("", "delayed"), ("data=text data.path=a.txt", "tensorwise")])
def test_amds_fp8_recipes_delay_their_scaling_only_in_a_benchmark(data, recipe):
    """A checkpoint lacks the history of scales, so a real run would not resume exactly."""
    config = resolved(f"{GPU} model=llama3_8b precision=fp8 task=plan {data}")
    assert (settings_of(config, with_te=True) | config.backend.overrides)["fp8_recipe"] == recipe


def test_a_rehearsal_of_fp8_says_that_it_leaves_fp8_out():
    found = plan(f"{GPU} model=llama3_70b precision=fp8 rehearse=true")
    assert "precision=fp8" in found.notes[1].partition("Not tried")[2]
    assert not any("emulated" in note for note in found.notes)
    assert found.config.precision.scaling is None


@pytest.mark.slow
def test_every_option_and_setting_is_a_field_of_megatron_and_no_field_is_missing():
    fields = run_cases(1, {"fields": ["config_fields"]})["fields"]
    options = known_options()
    closed = [name for part in ("set elsewhere", "not run") for names in options[part].values() for name in names]
    assert sorted([*options["open"], *closed]) == sorted({*fields, *MEGATRON_LM_FLAGS})

    line = f"{GPU} task=plan model=deepseek_v3_671b nodes=4 parallelism.pp=2 precision=mxfp8 train.seq_len=8192"
    assert settings_of(resolved(line), with_te=True).keys() - fields.keys() == MEGATRON_LM_FLAGS


@pytest.mark.slow
def test_planning_imports_no_torch_and_the_other_backends_import_no_megatron():
    code = (
        "import sys; from primus.cli.main import main\n"
        f"assert main('{GPU} model=llama3_70b task=plan'.split()) == 0 and 'torch' not in sys.modules\n"
        "import primus.worker.loop; from primus import api, plugins\n"
        "plugins.backend_of(config := api.plan(['hw=cpu']).config).load(config)\n"
        "assert 'torchtitan' in sys.modules and 'megatron' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)
