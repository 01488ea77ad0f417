"""Choosing between torchao's and Primus-Turbo's FP8 linear layers."""

import importlib

import pytest
import torch

from primus.config.convert import updated
from primus.errors import Refusal
from primus.kernels.catalog import candidates, is_installed, kinds_in_use
from primus.runs.folder import RunFolder
from primus.runs.result import Result, read_result, write_result
from primus.worker.rank import Rank
from primus.worker.startup import kernel_selection
from primus.worker.world import World
from tests.support.command import losses, result, succeed
from tests.support.configs import SMALL, resolved

AMD = "hw=mi300x dry_run=true"


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("hw=cpu precision=fp8", ["torchao"]),
        ("hw=h100 dry_run=true precision=fp8_rowwise", ["torchao"]),
        (f"{AMD} precision=fp8", ["torchao"]),
        (f"{AMD} precision=fp8 gpus_per_node=1", ["torchao", "turbo"]),
        (f"{AMD} precision=fp8 precision.all_gather=false", ["torchao", "turbo"]),
        (f"{AMD} precision=fp8_rowwise", ["torchao", "turbo"]),
        (f"{AMD} precision=fp8_rowwise parallelism.tp=2", ["torchao"]),
        (f"{AMD} precision=fp8_rowwise model=wan2.2_tiny", None),
        ("hw=mi355x dry_run=true precision=mxfp8", None),
        (AMD, None),
    ],
)
def test_auto_tries_turbo_only_where_it_could_stand_in_for_torchao(line, names):
    config = resolved(line)
    assert (candidates(config, "fp8_linear") if "fp8_linear" in kinds_in_use(config) else None) == names


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hw=cpu precision=fp8", "needs a GPU"),
        ("hw=h100 dry_run=true precision=fp8", "needs an AMD GPU"),
        (AMD, "needs precision=fp8 or fp8_rowwise"),
        (f"{AMD} precision=fp8", "needs precision.all_gather=false"),
        (f"{AMD} precision=fp8_rowwise parallelism.tp=2", "split by parallelism.tp"),
        (f"{AMD} precision=fp8_rowwise model=wan2.2_tiny", "needs backend=torchtitan"),
        (f"{AMD} precision=fp8_rowwise +backend.overrides.quantize.linear.float8.emulate=true", "would ignore"),
    ],
)
def test_turbo_is_refused_where_it_cannot_run(line, message):
    with pytest.raises(Refusal, match=message):
        resolved(f"{line} kernels.fp8_linear=turbo")


@pytest.fixture
def choose(stand_ins, tmp_path, monkeypatch):
    """Selects as on an AMD GPU, but with Primus-Turbo's stand-in and torchao's emulation."""
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    monkeypatch.setattr(World, "forget_peak_memory", lambda _: None)
    monkeypatch.setattr(kernel_selection, "kinds_in_use", lambda _: ["fp8_linear"])
    benchmark = kernel_selection._BENCHMARKS["fp8_linear"]

    def emulated(config, *rest):
        return benchmark(updated(config, {"hw.device": "cpu"}), *rest)

    monkeypatch.setitem(kernel_selection._BENCHMARKS, "fp8_linear", emulated)
    (tmp_path / "logs").mkdir()

    def choose(earlier=None):
        config = resolved(f"{AMD} {SMALL} precision=fp8 gpus_per_node=1 train.compile=false")
        write_result(folder := RunFolder(tmp_path), Result(hardware={"name": "mi300x"}, kernels=earlier or {}))
        if earlier is not None:
            (folder.checkpoints / "step-1").mkdir(parents=True)
        world = World(0, 1, torch.device("cpu"), "1", None, None)
        kernel_selection.choose_kernels(rank := Rank(config, folder, world, None, None))
        choice = read_result(folder).kernels["fp8_linear"]
        assert rank.config.kernels.fp8_linear == choice["chosen"]
        return choice

    return choose


def test_both_are_checked_and_timed_and_the_faster_is_recorded(choose):
    choice = choose()
    assert {name: timing["problem"] for name, timing in choice["trials"].items()} == {"torchao": None, "turbo": None}
    assert choice["chosen"] == min(choice["trials"], key=lambda name: choice["trials"][name]["seconds"])


def test_auto_passes_over_a_turbo_that_would_take_unplanned_memory(choose):
    del importlib.import_module("primus_turbo.pytorch.ops").quantize_fp8
    with pytest.warns(UserWarning, match="cuts compiled blocks"):
        choice = choose()
    assert (choice["chosen"], "FP8 copy of every weight" in choice["trials"]["turbo"]["problem"]) == ("torchao", True)


def test_a_resume_keeps_its_layers_without_timing_them_again(choose):
    assert choose({"fp8_linear": {"chosen": "turbo", "trials": {}}}) == {"chosen": "turbo", "trials": {}}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "precision",
    [
        pytest.param("fp8", marks=pytest.mark.one_card(name="mi300x")),
        pytest.param("fp8_rowwise", marks=pytest.mark.one_card(name="mi355x")),
    ],
)
def test_a_compiled_model_trains_alike_with_either(amd_libraries, tmp_path, precision):
    if not is_installed("turbo"):
        pytest.skip("needs Primus-Turbo")
    line = f"gpus_per_node=1 train.steps=4 train.local_batch_size=2 model.n_layers=2 precision={precision}"
    line += " kernels.attention=sdpa train.activation_checkpoint=selective"
    for name in ("torchao", "turbo"):
        succeed(f"{line} train.compile=true kernels.fp8_linear={name} run.dir={tmp_path / name}")
    assert result(tmp_path / "turbo")["trials"]["compiled"]
    assert losses(tmp_path / "turbo") == pytest.approx(losses(tmp_path / "torchao"), rel=0.02)
