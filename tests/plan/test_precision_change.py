"""A resume or a branch in another precision, and MXFP4 in the real loop on two ranks."""

import json
from pathlib import Path

import pytest

from primus.config.compose import recompose
from primus.config.convert import to_flat
from primus.errors import Refusal
from primus.runs.folder import RunFolder
from primus.runs.migrate.records import upgrade_config
from tests.support.configs import SMALL, resolved
from tests.support.ranks import on_ranks

GPU = "model=llama3_8b hw=mi355x launcher=slurm dry_run=true"
MXFP4 = f"{SMALL} precision=mxfp4 train.global_batch_size=4 train.steps=6 checkpoint.every=2 checkpoint.keep=3"


@pytest.mark.parametrize(
    ("before", "after"), [("mxfp4", "fp8"), ("fp8_delayed", "mxfp8"), ("fp32", "fp8_delayed"), ("fp8", "fp32")]
)
def test_a_stored_run_takes_the_keys_that_a_new_run_has_in_that_precision(before, after):
    kept = "precision.reduce_dtype=bfloat16" if "fp32" not in (before, after) else ""
    changed = recompose(resolved(f"{GPU} precision={before} {kept}"), [f"precision={after}"]).config
    wanted = to_flat(resolved(f"{GPU} precision={after} {kept}"))
    flat = to_flat(changed) | {"precision.dtype": changed.precision.dtype or "bfloat16"}
    assert {key: flat[key] for key in flat if key.startswith("precision.")}.items() <= wanted.items()


def test_single_keys_beat_the_option_and_the_same_option_changes_nothing():
    stored = resolved(f"{GPU} precision=fp8 precision.all_gather=false precision.output=true")
    assert vars(recompose(stored, ["precision=fp8"]).config.precision) == vars(stored.precision)
    assert not recompose(stored, ["precision=bf16"]).config.precision.output
    assert not recompose(stored, ["precision.all_gather=false", "precision=fp8_delayed"]).config.precision.all_gather
    with pytest.raises(Refusal, match="precision=fp9 is not an option"):
        recompose(stored, ["precision=fp9"])


@pytest.mark.parametrize(("vendor", "added"), [("amd", {"fp8_delayed", "mxfp4"}), ("nvidia", {"fp8_delayed"})])
def test_a_stored_gpu_supports_the_precisions_that_were_named_later(vendor, added):
    stored = {"hw.vendor": vendor, "hw.precisions": ["bf16", "fp8", "mxfp8"]}
    assert set(upgrade_config(stored, 3, [])["hw.precisions"]) == {*stored["hw.precisions"], *added}


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("hw=mi300x", "cannot run precision=mxfp4"),
        ("backend=megatron", "has no precision=mxfp4"),
        ("backend=transformers", "has no precision=mxfp4"),
        ("parallelism.tp=2", "no tensor-parallel weights"),
        ("train.seq_len=1000", "multiple of 32"),
        ("+backend.overrides.quantize.linear.mx.recipe_name=mxfp8_cublas", "for TorchTitan's own layers"),
        ("precision=fp8 precision.bits=4", "Use precision=mxfp4"),
    ],
)
def test_mxfp4_is_refused_where_it_cannot_work(line, why):
    with pytest.raises(Refusal, match=why):
        resolved(f"{GPU} precision=mxfp4 {line}")


def call(case):
    from tests.support import loop

    return (globals().get(case[0]) or getattr(loop, case[0]))(*case[1:])


def mark_kernels(path):
    """Marks the recorded choice of attention, to show whether a later start keeps it."""
    import torch.distributed as dist

    if dist.get_rank() == 0:
        result = json.loads((file := RunFolder(Path(path)).result_file).read_text())
        result["kernels"]["attention"]["is_marked"] = True
        file.write_text(json.dumps(result))
    dist.barrier()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("precision")
    cases = {
        "mxfp4": ["run", MXFP4, f"{root}/mxfp4"],
        "whole batch": ["run", f"{MXFP4} parallelism.pp=2 train.steps=2", f"{root}/whole"],
        "marked": ["mark_kernels", f"{root}/mxfp4"],
        "resumed": ["resume_copy", f"{root}/mxfp4", f"{root}/resumed", 2],
        **{
            name: ["branch", f"{root}/mxfp4", 2, f"{root}/{name}", f"precision={name}"]
            for name in ("fp8", "fp8_delayed")
        },
        "fp8 resumed": ["resume_copy", f"{root}/fp8", f"{root}/fp8-resumed", 4],
    }
    return on_ranks(2, call, cases)


def column(run, name="loss"):
    assert run["failure"] is None
    return [line[name] for line in run["metrics"]]


@pytest.mark.slow
def test_an_mxfp4_run_passes_its_check_and_resumes_bit_for_bit(runs):
    result = runs["mxfp4"]["result"]
    assert result["engine"]["fp8_layers"] == 2 * 7
    assert result["trials"]["fp8"][0]["error"] < 2**-8, "only the products are rounded, to BF16"
    assert column(runs["resumed"]) == column(runs["mxfp4"])
    assert runs["resumed"]["result"]["kernels"]["attention"]["is_marked"]


@pytest.mark.slow
def test_mxfp4s_rounding_does_not_depend_on_how_ranks_share_a_batch(runs):
    for name in ("loss", "grad_norm"):
        assert column(runs["mxfp4"], name)[0] == pytest.approx(column(runs["whole batch"], name)[0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8", "fp8_delayed"])
def test_a_branch_finishes_in_fp8_with_kernels_chosen_anew_and_records_that(runs, name):
    branch, parent = runs[name], column(runs["mxfp4"])[2:]
    assert column(branch) == pytest.approx(parent, rel=0.02)
    assert column(branch)[0] != parent[0]
    assert {"step": 3, "key": "precision.name", "old": "mxfp4", "new": name} in branch["result"]["changes"]
    assert "is_marked" not in branch["result"]["kernels"]["attention"]
    assert column(runs["fp8 resumed"]) == column(runs["fp8"])
