"""What a plan says, and what it lets start."""

import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from primus.config.convert import updated
from primus.errors import Refusal
from primus.plan.memory import largest_batch, memory_of
from primus.plan.speed import speed_of
from tests.support.command import ROOT, primus, succeed
from tests.support.configs import plan, resolved

GPUS = ("mi300x", "mi325x", "mi355x")
AMD_DEEPSEEK_BATCHES = {
    ("mi300x", "bf16"): 6,
    ("mi300x", "fp8"): 8,
    ("mi325x", "bf16"): 8,
    ("mi325x", "fp8"): 8,
    ("mi355x", "bf16"): 13,
    ("mi355x", "fp8"): 11,
}


@pytest.fixture
def on_a_login_node(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.mark.usefixtures("on_a_login_node")
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("hw", GPUS)
def test_amds_recipes_may_start_on_one_node_but_405b_is_refused_with_a_fix_that_works(hw, precision):
    line = f"hw={hw} precision={precision} launcher=slurm"
    for model in ("llama3_8b", "llama3_70b", "deepseek_v3_16b"):
        assert plan(f"model={model} {line}").fits
    with pytest.raises(Refusal, match="does not fit") as refusal:
        plan(f"model=llama3_405b {line}")
    fix = re.search(r"room with (.*?)(;|\. )", str(refusal.value))[1]
    assert plan(f"model=llama3_405b {line} {fix}").fits


@pytest.mark.parametrize(("hw", "precision"), AMD_DEEPSEEK_BATCHES)
def test_a_deepseek_recipe_has_the_largest_batch_up_to_amds_that_fits(hw, precision):
    config = resolved(
        f"model=deepseek_v3_16b hw={hw} precision={precision} task=plan train.keep_gathered=false tune=false"
    )
    assert config.train.local_batch_size == min(AMD_DEEPSEEK_BATCHES[hw, precision], largest_batch(config))


@pytest.mark.usefixtures("on_a_login_node")
def test_a_close_run_is_warned_of_and_enforcement_can_be_turned_off():
    line = "model=llama3_8b hw=mi300x launcher=slurm train.keep_gathered=false tune=false"
    needs = memory_of(resolved(line)).total_gib
    assert "may run out of memory" in plan(f"{line} hw.memory_gib={needs:.1f}").notes[0]
    assert "does not fit" in plan(f"{line} hw.memory_gib={needs / 2:.1f} plan.enforce=false").notes[0]


def test_on_a_cpu_the_capacity_is_the_hosts_memory(tmp_path):
    done = primus(f"model=deepseek_v3_671b hw=cpu run.dir={tmp_path}/run")
    assert done.status == 2
    assert "host's memory" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_plan_that_does_not_fit_exits_0_and_imports_no_torch():
    code = (
        "import sys; from primus.cli.main import main\n"
        "status = main('model=llama3_405b hw=mi300x task=plan'.split())\n"
        "sys.exit(status or 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "It does not fit" in done.stdout


def test_a_plans_document_has_the_published_counts_and_parts_that_add_up():
    answer = succeed("model=llama3_70b hw=mi355x task=plan format=json").json
    assert (answer["parameters"], answer["flops_per_token"]) == (70_553_706_496, 481_442_709_504)
    parts = answer["memory_gib"]
    assert parts.pop("total") == pytest.approx(sum(parts.values()))
    assert parts["weights"] + parts["optimizer"] == pytest.approx(12 * 70_553_706_496 / 8 / 2**30)
    for batch, fits in ((answer["max_local_batch_size"], True), (answer["max_local_batch_size"] + 1, False)):
        assert plan(f"model=llama3_70b hw=mi355x task=plan train.local_batch_size={batch}").fits == fits


def test_spare_memory_is_spent_on_fewer_all_gathers():
    def gathers(line):
        answer = succeed(f"model=llama3_8b hw=mi355x task=plan format=json tune=false {line}").json
        return next(each["calls"] for each in answer["collectives"] if each["carries"] == "block weights")

    assert [gathers(f"train.local_batch_size={size}") for size in (1, 8)] == [32, 64]
    assert gathers("train.local_batch_size=1 train.keep_gathered=false") == 64


def usual_layout_fits(line):
    """A layout whose degrees do not divide the job's GPUs or the model does not fit. Any other refusal is a fault."""
    try:
        return plan(line).fits
    except Refusal as refusal:
        assert "divide" in str(refusal)
        return False


@pytest.mark.slow
@pytest.mark.thorough
@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    model=st.sampled_from(
        [
            "llama3_8b",
            "llama3_70b",
            "llama3_405b",
            "qwen3_0.6b",
            "qwen3_30b_a3b",
            "deepseek_v3_16b",
            "deepseek_v3_671b",
            "wan2.2_t2v_a14b",
        ]
    ),
    hw=st.sampled_from([*GPUS, "h100"]),
    nodes=st.sampled_from([1, 2, 3, 8, 64, 2048]),
    rest=st.lists(
        st.sampled_from(["precision=fp8", "train.local_batch_size=auto", "train.activation_checkpoint=full"]),
        unique=True,
    ),
)
def test_whatever_auto_picks_is_accepted_as_typed_and_fits_if_the_usual_layout_does(model, hw, nodes, rest):
    line = f"model={model} hw={hw} nodes={nodes} task=plan {' '.join(rest)}"
    picked = plan(f"{line} parallelism=auto")
    degrees = " ".join(
        f"parallelism.{name}={value}" for name, value in vars(picked.config.parallelism).items() if name != "name"
    )
    train = picked.config.train
    batch = f"train.local_batch_size={train.local_batch_size} train.grad_accum={train.grad_accum}"
    typed = plan(f"{line} parallelism=fsdp {degrees} {batch}")
    assert typed.memory.parts == picked.memory.parts
    assert typed.fits == bool(picked.layouts)
    assert typed.fits or not usual_layout_fits(line)


def test_a_sweep_of_plans_is_one_table():
    line = "-m task=plan model=llama3_70b hw=mi300x parallelism.tp=1,3 train.local_batch_size=1,30"
    done = succeed(f"{line} format=json")
    rows = [row.split()[2:] for row in done.stderr.splitlines()[1:5]]
    assert [row[0] for row in rows] == ["yes", "no", "skipped", "skipped"]
    assert rows[0][1] == f"{done.json[0]['memory_gib']['total']:.1f}"
    assert "does not divide" in done.json[2]["reason"]


def uncompiled_plans(line):
    line += " train.compile=false task=plan tune=false format=json"
    return [succeed(f"{line} precision={precision}").json for precision in ("bf16", "fp8")]


@pytest.mark.parametrize(
    "line",
    [
        "model=llama3_8b hw=mi300x train.local_batch_size=3",
        "model=llama3_8b hw=mi300x recipe=none train.keep_gathered=false",
        "model=llama3_8b hw=h100 recipe=none train.activation_checkpoint=none",
        "model=wan2.1_t2v_1.3b hw=mi300x recipe=none",
        "model=wan2.1_t2v_1.3b hw=h100 recipe=none",
    ],
)
def test_uncompiled_fp8_is_planned_as_slower_and_larger_than_bf16(line):
    bf16, fp8 = uncompiled_plans(line)
    assert fp8["memory_gib"]["total"] > bf16["memory_gib"]["total"]
    assert fp8["speed"]["step_seconds"] > bf16["speed"]["step_seconds"]


def test_layers_that_are_kept_gathered_in_fp8_take_a_byte_a_weight_even_uncompiled():
    plans = uncompiled_plans("model=llama3_8b hw=mi300x recipe=none train.keep_gathered=true")
    bf16, fp8 = (plan["memory_gib"] for plan in plans)
    block_weights = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
    assert bf16["gathered"] - fp8["gathered"] == pytest.approx(block_weights / 2**30, rel=0.01)
    assert fp8["total"] - fp8["gathered"] > bf16["total"] - bf16["gathered"]


def test_more_nodes_are_advised_with_the_layout_that_auto_would_pick_for_them():
    line = "model=deepseek_v3_671b hw=mi355x parallelism=auto task=plan format=json"
    (advice,) = succeed(f"{line} nodes=4").json["remedies"]
    assert int(advice.removeprefix("nodes=")) <= 8
    answer = succeed(f"{line} {advice}").json
    assert (answer["fits"], answer["remedies"]) == (True, [])


def test_a_pipeline_whose_memory_does_not_grow_with_the_batch_has_no_largest_one():
    line = "model=llama3_70b hw=mi355x backend=megatron parallelism.pp=4 task=plan"
    assert "Any local batch fits" in succeed(line).stdout
    answer = succeed(f"{line} train.local_batch_size=auto format=json").json
    assert (answer["max_local_batch_size"], answer["local_batch_size"]) == (None, 16)


def test_a_branchs_planned_time_is_of_its_own_steps():
    whole = resolved("task=plan model=llama3_8b hw=mi300x train.steps=100")
    speed = speed_of(updated(whole, {"branch.step": 75}))
    assert speed.run_seconds == pytest.approx(25 * speed.step_seconds)
