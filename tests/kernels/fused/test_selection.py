"""`kernels.fused`: what is refused, the start-up check of Triton's operators, and the race."""

import dataclasses
import importlib.util
import inspect

import pytest
import torch

from primus import api
from primus.errors import Refusal, RunFailure
from primus.kernels import fused
from primus.kernels.catalog import candidates, wants_fused_block
from primus.kernels.fused import check, race
from primus.kernels.fused.cases import cases
from primus.plugins import backend_of
from primus.runs.folder import RunFolder
from primus.runs.result import Result, read_result, write_result
from primus.worker.rank import Rank
from primus.worker.startup import kernel_selection
from primus.worker.world import World
from tests.support.configs import resolved

AMD = "hw=mi300x dry_run=true"
GPU = torch.device("cuda", 0)
on_one_gpu = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.one_card(name="mi300x")]


@pytest.mark.parametrize(
    ("line", "is_raced"),
    [
        (f"{AMD} precision=fp8 train.compile=true", True),
        ("hw=h100 dry_run=true precision=fp8 train.compile=true", True),
        (f"{AMD} precision=fp8 train.compile=false", False),
        (f"{AMD} precision=fp8 train.compile=true kernels.fp8_linear=torchao", False),
        (f"{AMD} precision=fp8 train.compile=true parallelism.tp=2", False),
        ("hw=cpu precision=fp8 train.compile=true", False),
    ],
)
def test_auto_tries_triton_only_where_it_could_take_over_the_block(line, is_raced):
    config = resolved(f"{line} train.fuse_projections=true" if is_raced else line)
    assert ("triton" in candidates(config, "fused"), wants_fused_block(config)) == (is_raced, is_raced)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("hw=cpu precision=fp8 kernels.fused=triton", "needs a GPU"),
        (f"{AMD} kernels.fused=inductor", "needs precision=fp8 or fp8_delayed"),
        (f"{AMD} precision=fp8_rowwise kernels.fused=triton", "needs precision=fp8 or fp8_delayed"),
        (f"{AMD} precision=fp8 backend=transformers kernels.fused=triton", "needs backend=torchtitan"),
        (f"{AMD} precision=fp8 parallelism.tp=2 kernels.fused=triton", "split by parallelism.tp"),
        (f"{AMD} precision=fp8 gpus_per_node=1 kernels.fp8_linear=turbo kernels.fused=triton", "does its own casts"),
    ],
)
def test_a_named_kernel_is_refused_where_it_cannot_run(line, message):
    with pytest.raises(Refusal, match=message):
        resolved(line)


@pytest.mark.gpu
@pytest.mark.slow
def test_tritons_operators_pass_their_check(smollm2, qwen3, monkeypatch):
    monkeypatch.setattr(check, "_STRETCH", 48)
    rotary = [case for case in cases(qwen3, GPU) if "rotary" in case.name]
    assert check.find_problem(fused.operators("triton"), [*cases(smollm2, GPU), *rotary]) is None


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """`plant(module, right, wrong)` gives the operators a copy of that module's kernels with one fault in it."""

    def replace(name, right, wrong):
        from primus.kernels.fused import custom_ops

        source = inspect.getsource(getattr(custom_ops, name))
        assert source.count(right) == 1
        (file := tmp_path / f"{name}.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location(name, file)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        monkeypatch.setattr(custom_ops, name, module)

    return replace


FAULTS = {
    "a sigmoid off by 0.1%": ("SwiGLU", "tile_kernels", "dividef(1.0,", "dividef(1.001,", "rounded otherwise"),
    "no padding": ("SwiGLU", "tile_kernels", "(token < padded)", "(token < tokens)", "wrong in the FP8 columns"),
    "a hidden NaN": ("SwiGLU", "tile_kernels", "tl.max(bits)", "tl.max(bits * (bits < 0x7F800000))", "NaN does not"),
    "another epsilon": ("the norm", "norm_kernels", "WIDTH + EPS", "WIDTH + EPS / 10", "values are wrong"),
    "a lost sum": ("the norm's backward pass", "norm_kernels", "weight_grad +=", "weight_grad =", "weight's gradient"),
}


@pytest.mark.parametrize("fault", [pytest.param(name, marks=on_one_gpu) for name in FAULTS])
def test_the_check_finds_a_subtle_fault(smollm2, plant, fault):
    name, module, right, wrong, problem = FAULTS[fault]
    plant(module, right, wrong)
    found = check.find_problem(fused.operators("triton"), [case for case in cases(smollm2, GPU) if case.name == name])
    assert problem in found


@pytest.fixture
def choose(smollm2, tmp_path, monkeypatch):
    """Selects `kernels.fused` for one uncompiled block with SmolLM2's widths."""
    monkeypatch.setattr(World, "gather", lambda _, value: [value])
    monkeypatch.setattr(World, "forget_peak_memory", lambda _: None)
    monkeypatch.setattr(kernel_selection, "kinds_in_use", lambda _: ["fused"])
    monkeypatch.setattr(race, "shapes_of", lambda _: dataclasses.replace(smollm2, tokens=8))
    (tmp_path / "logs").mkdir()

    def choose(line="", earlier=None):
        line = (
            "precision=fp8_delayed gpus_per_node=1 model.dim=576 model.ffn_dim=1536 model.n_heads=9 model.n_kv_heads=3 "
            f"train.seq_len=16 train.local_batch_size=1 train.compile=false kernels.attention=sdpa tune=false {line}"
        )
        backend_of(config := api.plan(line.split()).config).load(config)
        write_result(folder := RunFolder(tmp_path), Result(hardware={"name": config.hw.name}, kernels=earlier or {}))
        if earlier:
            (folder.checkpoints / "step-1").mkdir(parents=True, exist_ok=True)
        kernel_selection.choose_kernels(rank := Rank(config, folder, World(0, 1, GPU, "1", None, None), None, None))
        choice = read_result(folder).kernels["fused"]
        assert rank.config.kernels.fused == choice["chosen"]
        return choice

    return choose


@pytest.mark.parametrize("winner", [pytest.param(name, marks=on_one_gpu) for name in ("inductor", "triton")])
def test_the_faster_block_is_chosen(choose, monkeypatch, winner):
    from primus.kernels.fused import custom_ops

    launches, launch = [], custom_ops._launch
    monkeypatch.setattr(custom_ops, "_launch", lambda *a, **k: launches.append(launch(*a, **k)))

    def seconds(run, _device):
        launches.clear()
        run()
        return 1.0 if bool(launches) == (winner == "triton") else 2.0

    monkeypatch.setattr(race, "median_seconds", seconds)
    choice = choose()
    assert (choice["chosen"], sorted(each["seconds"] for each in choice["trials"].values())) == (winner, [1, 2])


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.one_card(name="mi300x")
def test_a_planted_wrong_kernel_loses_and_fails_a_run_that_names_it(choose, plant):
    plant("tile_kernels", "dividef(1.0,", "dividef(1.001,")
    choice = choose()
    assert choice["chosen"] == "inductor"
    assert choice["trials"]["triton"]["problem"].startswith("in SwiGLU, ")
    with pytest.raises(RunFailure, match=r"kernels.fused=triton cannot be used. triton: in SwiGLU.*fused=auto"):
        choose("kernels.fused=triton")


@pytest.mark.gpu
def test_a_resume_keeps_its_choice_and_a_run_from_before_the_choice_keeps_inductor(choose):
    assert choose(earlier={"fused": {"chosen": "triton", "trials": {}}}) == {"chosen": "triton", "trials": {}}
    assert choose(earlier={"attention": {"chosen": "sdpa", "trials": {}}}) == {"chosen": "inductor", "trials": {}}
