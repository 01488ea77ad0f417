"""Delayed scaling is right from its first step, and its history is the same under any layout and after any resume."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from primus.errors import Refusal
from primus.objectives.sampling import SampleRequest
from primus.runs.folder import RunFolder
from primus.training.fp8.history import STATE_PREFIX
from primus.worker.checkpoint.restoring import _load
from tests.support import loop
from tests.support.configs import SMALL, plan
from tests.support.ranks import on_ranks
from tests.support.training import build, merged

PLAIN = f"{SMALL} train.global_batch_size=8 eval.every=5"
DELAYED = f"{PLAIN} precision=fp8_delayed"
LAYOUTS = {
    "fsdp": "",
    "ddp, recomputed": "parallelism=ddp train.activation_checkpoint=full",
    "accumulated, in halves": "train.local_batch_size=1 train.activation_checkpoint=attention",
    "pipeline": "parallelism.pp=2",
}
EXTREME = {"torchtitan": "", "transformers": "backend=transformers"}
W2 = "layers.1.feed_forward.w2"


def history_of(engine):
    state = engine.optimizer_state().items()
    return {name.removeprefix(STATE_PREFIX): each.clone() for name, each in state if name.startswith(STATE_PREFIX)}


def three_steps(line):
    _, engine, loader = build(line)
    steps = [engine.step(loader.next_step()) for _ in range(3)]
    before = history_of(engine)
    engine.evaluate(loader.held_out())
    samples = [] if "parallelism.pp" in line else engine.sample([SampleRequest([1, 2, 3], 0, 4, 0.0)])
    return {
        "sampled": [each.log_probabilities for each in samples],
        "figures": [each for step in steps for each in (step.loss, step.grad_norm)],
        "history": {name: each[:, :4].flatten().tolist() for name, each in before.items()},
        "evaluation changed it": any(not torch.equal(before[name], each) for name, each in history_of(engine).items()),
    }


def true_maxima(line):
    """Returns the largest input and gradient of one float32 layer in each step, the latter for the summed loss."""
    config, engine, loader = build(line)
    layer, seen, found = engine._parts[0].get_submodule(W2), {}, []
    layer.register_forward_hook(lambda _, x, __: seen.update(input=x[0].abs().max().item()))
    layer.register_full_backward_hook(lambda _, __, grad: seen.update(gradient=grad[0].abs().max().item()))
    for _ in range(3):
        engine.step(loader.next_step())
        ranks = merged({dist.get_rank(): seen}).values()
        found.append([max(each["input"] for each in ranks), max(each["gradient"] for each in ranks)])
    return [[largest, gradient * config.units_per_step] for largest, gradient in found]


def extreme_first_step(line):
    """Takes a step with inputs that are far beyond E4M3's range, and gradients far below E5M2's."""
    _, engine, loader = build(line)
    for name, weight in engine.weights().items():
        if name.endswith(("ffn_norm.weight", "post_attention_layernorm.weight")):
            weight.mul_(1e4)
    losses = engine._losses
    engine._losses = lambda batch: {"loss": losses(batch)["loss"] * 1e-9}
    evaluated, step = engine.evaluate(loader.held_out()), engine.step(loader.next_step())
    return [evaluated, step.loss, step.grad_norm]


def rejected_first_step(line):
    _, engine, loader = build(line)
    batches = [loader.next_step() for _ in range(4)]
    engine.accepts = lambda *_: False
    engine.step(batches.pop())
    engine.accepts = None
    return [each for step in map(engine.step, batches) for each in (step.loss, step.grad_norm)]


def whole_runs(line):
    """Returns the losses from step 3 on: unbroken, resumed, and in branches that leave and take up delayed scaling."""
    with tempfile.TemporaryDirectory() as scratch:
        dist.broadcast_object_list(shared := [scratch])
        first, again, current, back, output, last = (Path(shared[0], name) for name in "abcdef")
        runs = {
            "unbroken": loop.run(f"{line} checkpoint.every=1 checkpoint.keep=9", first),
            "resumed": loop.resume_copy(first, again, 2),
            "to current": loop.branch(first, 1, current, "precision=fp8"),
            "to delayed": loop.branch(current, 2, back, "precision=fp8_delayed"),
            "output": loop.run(f"{line} precision.output=true checkpoint.every=1 checkpoint.keep=9", output),
            "output, resumed": loop.resume_copy(output, last, 2),
        }
        _, engine, loader = build(line)
        engine.step(loader.next_step())
        _load(SimpleNamespace(folder=RunFolder(current), world=loop.the_world()), engine, 2)
        forgot = not any(each.any() for each in history_of(engine).values())
    figures = {name: [[each["loss"], each["grad_norm"]] for each in run["metrics"][-3:]] for name, run in runs.items()}
    return figures | {"forgot": forgot, "checked": runs["unbroken"]["result"]["trials"]["fp8"][0]["error"]}


def call(case):
    return globals()[case[0]](case[1])


@functools.cache
def results():
    cases = {name: ("three_steps", f"{DELAYED} {line}") for name, line in LAYOUTS.items()}
    cases |= {"float32": ("three_steps", PLAIN)}
    for name, line in EXTREME.items():
        cases |= {name: ("extreme_first_step", f"{DELAYED} {line}")}
        cases |= {f"{name} in float32": ("extreme_first_step", f"{PLAIN} {line}")}
    cases |= {"maxima": ("true_maxima", PLAIN), "rejected": ("rejected_first_step", DELAYED)}
    return on_ranks(2, call, cases | {"runs": ("whole_runs", DELAYED)}, preload="torchtitan transformers")


@pytest.mark.slow
def test_the_history_holds_each_steps_maxima_over_all_ranks_with_the_newest_first():
    inputs, gradients = zip(*reversed(results()["maxima"]), strict=True)
    assert results()["fsdp"]["history"][W2] == pytest.approx([*inputs, 0, *gradients, 0], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(LAYOUTS)[1:])
def test_neither_the_layout_nor_recomputation_changes_the_history_or_the_numbers(name):
    got, wanted = results()[name], results()["fsdp"]
    assert got["figures"] == pytest.approx(wanted["figures"], rel=1e-5)
    assert got["history"] == {key: pytest.approx(each, rel=1e-4) for key, each in wanted["history"].items()}
    assert not got["evaluation changed it"]


@pytest.mark.slow
def test_the_fused_block_generates_as_float32_does():
    (got,), (wanted,) = (results()[name]["sampled"] for name in ("fsdp", "float32"))
    assert got == pytest.approx(wanted, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTREME)
def test_a_first_step_and_an_evaluation_before_it_neither_clip_nor_underflow(name):
    assert results()[name] == pytest.approx(results()[f"{name} in float32"], rel=0.02, abs=0)


@pytest.mark.slow
def test_a_rejected_first_step_leaves_no_maxima_behind():
    assert results()["rejected"] == results()["fsdp"]["figures"]


@pytest.mark.slow
def test_a_resumed_run_is_bit_identical_and_its_layers_are_exact_in_their_start_up_check():
    assert results()["runs"]["resumed"] == results()["runs"]["unbroken"]
    assert results()["runs"]["checked"] < 1e-6


@pytest.mark.slow
def test_a_run_with_the_fp8_output_layer_has_other_numbers_and_resumes_bit_identically():
    runs = results()["runs"]
    assert runs["output, resumed"] == runs["output"] != runs["unbroken"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["to current", "to delayed"])
def test_a_branch_can_leave_delayed_scaling_or_take_it_up(name):
    runs = results()["runs"]
    assert runs[name] == [pytest.approx(each, rel=0.01) for each in runs["unbroken"]]
    assert runs[name] != runs["unbroken"]


@pytest.mark.slow
def test_a_rollback_to_a_checkpoint_without_a_history_forgets_the_later_one():
    assert results()["runs"]["forgot"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("precision=fp8_rowwise precision.delayed=true", "one scale for each tensor"),
        ("precision=fp8_delayed gpus_per_node=2 parallelism.tp=2", "Use precision=fp8, or parallelism.tp=1"),
        ("precision=fp8_delayed backend=megatron hw=mi355x task=plan", "saves its history in checkpoints"),
        ("precision=fp8_delayed model=wan2.1_tiny", "backend=diffusion has no precision=fp8_delayed"),
        ("precision=fp8_delayed +backend.overrides.optimizer.early_step_in_backward=true", "would update the weights"),
        ("precision=fp8_delayed +backend.overrides.parallelism.pipeline_parallel_schedule=ZBVZeroBubble", "splits"),
    ],
)
def test_a_run_that_could_not_keep_a_history_is_refused(line, message):
    with pytest.raises(Refusal, match=message):
        plan(line)
