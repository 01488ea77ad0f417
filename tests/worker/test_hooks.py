"""The hooks of objectives and callbacks in the real loop, with the example plug-in and `tests/support/probes.py`."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import probes
from tests.support.configs import SMALL
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
SAMPLING = (
    f"{SMALL} data=sums objective=best_answer model.vocab_size=256 train.seq_len=64 train.steps=4 "
    "train.global_batch_size=4 train.local_batch_size=2 plugins.best_answer.tries=2 generate.batch_size=8 "
    "eval.every=4 eval.samples=3 checkpoint.every=2 checkpoint.keep=2 "
    "'callbacks=[weight_norm,loss_csv]' plugins.weight_norm.every=2"
)
MASKED = f"{SMALL} objective=masked train.steps=3 train.global_batch_size=4 train.local_batch_size=1"


def call(case):
    from primus import plugins
    from primus.callbacks import background
    from primus.config import groups
    from tests.support import loop

    sites, function, *arguments = case
    if sites[0] not in sys.path:
        for site in sites:
            plugins.use_copies(Path(site))
        for cache in (groups._plugin_dirs, groups._loader):  # these were filled before the fork
            cache.cache_clear()
    background.FINISH_SECONDS = 0.5
    return getattr(loop, function)(*arguments)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hooks")


@pytest.fixture(scope="module")
def sites(root, example_plug_in):
    return [str(example_plug_in), str(probes.install(root / "site"))]


def run_all(size, sites, root, lines, others=()):
    cases = {name: [sites, "run", line, f"{root}/{size}/{name}"] for name, line in lines.items()}
    return on_ranks(size, call, cases | {name: [sites, *case] for name, case in dict(others).items()})


@pytest.fixture(scope="module")
def one(sites, root):
    lines = {
        "sampling": SAMPLING,
        "greedy": f"{SAMPLING} plugins.best_answer.temperature=0 train.steps=1 eval.every=0",
        "masked": f"{MASKED} checkpoint.every=2 checkpoint.keep=2",
        "uploads": f"{SMALL} train.steps=5 checkpoint.every=1 checkpoint.keep=1 callbacks=uploader",
        "shape": f"{MASKED} plugins.masked.fault=shape",
        "empty": f"{MASKED} plugins.masked.fault=empty",
        "plain": SMALL,
        "outage": f"{SMALL} 'callbacks=[hung,down,loss_csv]'",
        "raises": f"{SMALL} callbacks=faulty",
        "overwrites": f"{SMALL} callbacks=faulty plugins.faulty.fault=overwrite",
        "ends": f"{SMALL} train.steps=1 callbacks=faulty",
    }
    return run_all(1, sites, root, lines, {"branch": ["branch", f"{root}/1/masked", 2, f"{root}/1/branch"]})


@pytest.fixture(scope="module")
def two(sites, root):
    diary = "train.steps=4 checkpoint.every=2 checkpoint.keep=2 health.on_spike=rollback 'callbacks=[diary,wrecker]'"
    lines = {
        "sampling": SAMPLING,
        "masked": f"{MASKED} parallelism.tp=2",
        "sharded": f"{SMALL} callbacks=faulty plugins.faulty.fault=sharded",
        "uneven": f"{MASKED} plugins.masked.fault=uneven",
        "diary": f"{SMALL} {diary} generate.every=4 generate.prompt=Hi generate.max_tokens=2",
    }
    others = {
        "resumed": ["resume_copy", f"{root}/2/sampling", f"{root}/2/resumed", 2],
        "diary resumed": ["resume_copy", f"{root}/2/diary", f"{root}/2/diary-resumed", 2],
    }
    return run_all(2, sites, root, lines, others)


def column(run, name):
    assert run["failure"] is None
    return [line[name] for line in run["metrics"] if name in line]


def diary(folder, rank):
    return [json.loads(line) for line in (folder / f"diary{rank}.jsonl").read_text().splitlines()]


def test_a_run_that_samples_resumes_bit_for_bit(two, root):
    events = (root / "2/resumed/logs/events.jsonl").read_text()
    assert "Resumed from step 2" in events and "reached step 4 without saving it, so it takes 2 steps again" in events
    for name in ("loss", "grad_norm", "reward", "tokens", "trained_tokens", "eval_loss", "weight_norm"):
        assert column(two["resumed"], name) == column(two["sampling"], name) != []


def test_two_ranks_sample_and_train_as_one_does(one, two):
    for name in ("reward", "step_tokens", "trained_tokens", "eval_reward"):
        assert column(two["sampling"], name) == column(one["sampling"], name) != []
    for name in ("loss", "grad_norm", "best_reward", "eval_loss", "weight_norm", "largest_grad_norm"):
        assert column(two["sampling"], name) == pytest.approx(column(one["sampling"], name), rel=1e-4)


def test_the_loss_is_that_of_what_was_sampled(one):
    """Both runs have the same weights and prompts at step 1, and a greedy answer's tokens are the likelier."""
    greedy, sampled = (one[name]["metrics"][0] for name in ("greedy", "sampling"))
    per_token = [each["loss"] * 4 / each["trained_tokens"] for each in (greedy, sampled)]
    assert per_token[0] < per_token[1] - 1


def test_counts_are_those_of_the_batches_that_were_made_under_any_layout(one, two):
    kept = [4 * each for each in column(one["masked"], "kept")]
    assert len(set(kept)) == 3 and max(kept) < 4 * 32
    for run in (one["masked"], two["masked"]):
        assert column(run, "trained_tokens") == column(run, "step_tokens") == kept
        assert column(run, "tokens") == [sum(kept[:end]) for end in (1, 2, 3)]
        assert run["result"]["tokens"] == sum(kept)
    assert column(one["branch"], "tokens") == [sum(kept)]


def test_batches_that_cannot_be_trained_on_fail_the_run_with_the_reason(one, two):
    assert "objective=masked made a batch whose labels are not" in one["shape"]["failure"]
    assert "no batch with anything that counts at step 1" in one["empty"]["failure"]
    assert "2 batches on one rank and 4 on another" in two["uneven"]["failure"]


def test_a_callback_reads_the_whole_of_sharded_parameters(two, root):
    import torch

    from primus.training.saved_weights import SavedWeights

    saved = SavedWeights(root / "2/sampling/checkpoints/step-4")
    norm = torch.cat([saved[name].flatten() for name in saved]).norm().item()
    assert column(two["sampling"], "weight_norm")[-1] == pytest.approx(norm, rel=1e-4)
    assert set(column(two["diary"], "numel")) == {two["diary"]["result"]["parameters"]}


def test_hooks_come_in_order_and_on_the_ranks_that_they_are_for(two, root):
    def step(number):
        return [["before", number], ["after", number], ["metrics", number, True]]

    expected = [["start", 0, two["diary"]["result"]["run_id"]], *step(1), *step(2), ["before", 3], ["rollback", 2]]
    expected += [*step(3), *step(4), ["samples", 4, ["Hi"]], ["end", 4, "completed"]]
    for rank, absent in enumerate([(), ("metrics", "samples", "end")]):
        calls = diary(root / "2/diary", rank)
        assert [each for each in calls if each[0] != "checkpoint"] == [e for e in expected if e[0] not in absent]
        assert [each[1:] for each in calls if each[0] == "checkpoint"] == [[2, True], [4, True]]
    assert two["diary resumed"]["failure"] is None
    assert [each[1] for each in diary(root / "2/diary-resumed", 1) if each[0] == "start"] == [0, 2]


def test_trackers_that_hang_or_raise_harm_neither_the_run_nor_another_tracker(one, root):
    run, folder = one["outage"], root / "1/outage"
    assert (run["result"]["status"], column(run, "loss")) == ("completed", column(one["plain"], "loss"))
    assert (folder / "losses.csv").read_text().split() == [f"{n},{x}" for n, x in enumerate(column(run, "loss"), 1)]
    assert diary(folder, "-down") == [[2], [4]]
    events = (folder / "logs/events.jsonl").read_text()
    assert (events.count("Logging to down failed (ConnectionError"), events.count("hung did not finish")) == (1, 1)
    log = (folder / "logs/rank0.log").read_text()
    assert "in on_metrics\n" in log and probes.SECRET_URL not in events + log + one.log


def test_a_checkpoint_is_kept_for_a_slow_tracker_which_always_gets_the_last_one(one, root):
    keep, *calls = diary(root / "1/uploads", "-upload")
    assert (one["uploads"]["failure"], keep) == (None, [1])
    assert all(is_there for _, is_there in calls)
    assert len(calls) < 5 and calls[-1][0] == 5


def test_a_callback_that_raises_fails_the_run_with_its_name(one, two):
    assert "the metric sum is sharded. Pass it through context.whole" in two["sharded"]["failure"]
    assert "the callback faulty failed in after_step: KeyError: 'absent'" in one["raises"]["failure"]
    assert "added the metric loss, which the run already has" in one["overwrites"]["failure"]
    assert one["ends"]["result"]["status"] == "failed"
    assert "the callback faulty failed in on_end: OSError: no upload" in one["ends"]["result"]["reason"]
