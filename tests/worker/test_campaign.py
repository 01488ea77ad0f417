"""A long run's features in the real loop, on two ranks: branches, corpora of tokens, and health."""

import json
import random
import shutil
import time
from pydoc_data.topics import topics

import numpy as np
import pytest

from primus.plugins import backend_of
from tests.support.command import primus, snapshot, succeed
from tests.support.configs import SMALL, resolved
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
BACKENDS = {
    "torchtitan": SMALL,
    "megatron": f"{SMALL} backend=megatron",
    "transformers": f"{SMALL} backend=transformers",
}
PROSE = [text[:600] for text in topics.values()]
BAD_STEP, SAMPLE_TOKENS = 34, 32


def call(case):
    from tests.support import loop

    name, *arguments = case
    return (globals().get(name) or getattr(loop, name))(*arguments)


def on_first_rank(work):
    import torch.distributed as dist

    if dist.get_rank() == 0:
        work()
    dist.barrier()


def build_with_megatron(prefix, documents):
    import torch

    backend_of(config := resolved("backend=megatron")).load(config)
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def build():
        builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
        for text in documents:
            builder.add_document(torch.tensor([*text.encode(), 256]), [len(text.encode()) + 1])
        builder.finalize(f"{prefix}.idx")

    on_first_rank(build)


def isolated_and_one_by_one(line):
    """Returns the mean loss of a step's samples, and the same with each document in a sample of its own."""
    import torch.distributed as dist

    from primus.data.batches import IGNORED, Batch
    from tests.support.training import build

    _, engine, loader = build(f"{line} data.isolate_documents=true")
    _, plain, unmasked = build(line)
    for _ in range(3):  # untrained weights hardly use the context
        engine.step(loader.next_step())
    for name, weight in plain.weights().items():
        weight.copy_(engine.weights()[name])
    (batch,), alone = loader.next_step(), []
    (joined,) = [unmasked.next_step() for _ in range(4)][-1]
    for inputs, labels in zip(joined.inputs, joined.labels, strict=True):
        for places in filter(len, np.split(np.arange(len(inputs)), np.flatnonzero(inputs == 256) + 1)):
            own = Batch(np.zeros_like(batch.inputs), np.full_like(batch.labels, IGNORED))
            own.inputs[0, : len(places)] = inputs[places]
            own.labels[0, : len(places)] = np.where(inputs[places] == 256, IGNORED, labels[places])
            alone.append(own)
    dist.all_gather_object(counts := [0, 0], len(alone))
    alone += [Batch(batch.inputs, np.full_like(batch.labels, IGNORED))] * (max(counts) - len(alone))
    return [engine.evaluate([batch]), plain.evaluate(alone), plain.evaluate([joined])]


def with_a_late_rank(line, path):
    import torch.distributed as dist

    from primus.data.loaders.prefetch import Prefetcher
    from tests.support import loop

    stock = Prefetcher.next_step
    Prefetcher.next_step = lambda self: time.sleep(0.15 * dist.get_rank()) or stock(self)
    try:
        return loop.run(line, path)
    finally:
        Prefetcher.next_step = stock


def fingerprint_of_folder(path):
    return sorted((str(name), hash(content)) for name, content in snapshot(path).items())


def write_ids(path, samples):
    path.write_text(json.dumps({"input_ids": [*(token for sample in samples for token in sample), 0]}))
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("campaign")


@pytest.fixture(scope="module")
def runs(root):
    for name, texts in {"first": PROSE[:30], "second": PROSE[30:], "short": [each[:19] for each in PROSE]}.items():
        (root / f"{name}.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    (root / "set").mkdir()
    shutil.copy(root / "first.jsonl", root / "set/train.jsonl")
    shutil.copy(root / "second.jsonl", root / "set/validation.jsonl")
    text = f"data=text 'data.path=[{root}/first.jsonl,{root}/second.jsonl]'"
    parent = (
        f"{text} train.local_batch_size=2 eval.every=8 checkpoint.every=3 checkpoint.keep=1 checkpoint.keep_every=4"
    )
    parent += " optimizer.decay=wsd tensorboard=true train.steps=12"

    draw = random.Random(0)
    good = [[0, *((7 * at + place) % 64 for place in range(1, SAMPLE_TOKENS))] for at in range(200)]
    bad, before = [[draw.randrange(64, 512) for _ in range(SAMPLE_TOKENS)] for _ in range(2)], 2 * (BAD_STEP - 1)
    bad[0][0] = 0  # it is also the last label of the step before
    planted = write_ids(root / "planted.jsonl", [*good[:before], *bad, *good[before:]])
    twice = write_ids(root / "twice.jsonl", [*good[:before], *bad, *bad, *good[before:]])
    without = write_ids(root / "without.jsonl", good)
    passed_over = write_ids(root / "passed.jsonl", [*good[:60], *good[before:]])
    ids = "data=tokens data.shuffle=false train.local_batch_size=1 train.steps=40 checkpoint.every=30"

    cases = {"built": ["build_with_megatron", f"{root}/first_text_document", PROSE[:30]]}
    for backend, model in BACKENDS.items():
        at = f"{root}/{backend}"
        cases |= {
            f"{backend} parent": ["run", f"{model} {parent}", f"{at}/parent"],
            f"{backend} before": ["fingerprint_of_folder", f"{at}/parent"],
            f"{backend} same": ["branch", f"{at}/parent", 4, f"{at}/same"],
            f"{backend} after": ["fingerprint_of_folder", f"{at}/parent"],
        }
    at = f"{root}/torchtitan"
    stage = "'data.weights=[1,3]' train.global_batch_size=8 train.steps=11"
    cases |= {
        "stage": ["branch", f"{at}/parent", 8, f"{at}/stage", f"{stage} checkpoint.keep_every=1"],
        "stage resumed": ["resume_copy", f"{at}/stage", f"{root}/stage-resumed", 9],
        "still": ["branch", f"{at}/parent", 8, f"{root}/still", f"{stage} train.steps=9 optimizer.lr=1e-30"],
        "longer": ["branch", f"{at}/stage", 10, f"{root}/longer", "train.seq_len=64 train.tokens=3000"],
        "text": ["run", f"{SMALL} data=text data.path={root}/first.jsonl", f"{root}/text"],
        "indexed": ["run", f"{SMALL} data=tokens data.path={root}/first_text_document", f"{root}/indexed"],
        "stream": ["run", f"{SMALL} data=hub data.path={root}/set eval.every=5 checkpoint.every=3", f"{root}/stream"],
        "stream again": ["branch", f"{root}/stream", 3, f"{root}/stream-again"],
        "late": ["with_a_late_rank", f"{SMALL} train.steps=30 train.local_batch_size=1", f"{root}/late"],
        "diverged": ["run", f"{SMALL} optimizer.lr=3 train.steps=8 eval.every=8", f"{root}/diverged"],
        "without": ["run", f"{SMALL} {ids} data.path={without}", f"{root}/without"],
        "passed over": ["run", f"{SMALL} {ids} data.path={passed_over}", f"{root}/passed"],
        "twice": ["run", f"{SMALL} {ids} data.path={twice} health.on_spike=skip health.max_recoveries=1", f"{root}/2"],
    }
    for action in ("warn", "skip", "rollback"):
        cases[action] = ["run", f"{SMALL} {ids} data.path={planted} health.on_spike={action}", f"{root}/{action}"]
    cases["skip resumed"] = ["resume_copy", f"{root}/skip", f"{root}/skip-resumed", 30]
    for backend in ("torchtitan", "transformers"):
        line = f"{BACKENDS[backend]} data=text data.path={root}/short.jsonl train.local_batch_size=2 optimizer.lr=0.02"
        cases[f"{backend} isolated"] = ["isolated_and_one_by_one", line]
    return on_ranks(2, call, cases, preload="torchtitan megatron transformers")


def column(run, name="loss"):
    assert run["failure"] is None
    return [line[name] for line in run["metrics"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_branch_with_no_overrides_repeats_its_parent_bit_for_bit_and_leaves_it_untouched(backend, runs):
    parent, same = runs[f"{backend} parent"], runs[f"{backend} same"]
    for name in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert column(same, name) == column(parent, name)[4:]
    assert same["result"]["sources"] == parent["result"]["sources"]
    assert same["result"]["parent"]["run_id"] == parent["result"]["run_id"] != same["result"]["run_id"]
    assert runs[f"{backend} after"] == runs[f"{backend} before"]


def test_a_stream_is_branched_too(runs):
    assert column(runs["stream again"]) == column(runs["stream"])[3:]


def test_milestones_outlast_the_pruning(runs, root):
    assert {each.name for each in root.glob("torchtitan/parent/checkpoints/step-*")} == {"step-4", "step-8", "step-12"}


def test_a_branch_with_a_new_mix_and_batch_goes_on_from_the_same_loss(runs, root):
    parent, stage = runs["torchtitan parent"]["metrics"], runs["stage"]
    assert abs(column(stage)[0] - parent[8]["loss"]) < 0.15 * (parent[0]["loss"] - parent[8]["loss"])
    assert column(stage, "tokens") == [1024 + 256, 1024 + 512, 1024 + 768]
    assert column(stage, "lr") == pytest.approx([parent[7]["lr"] * left for left in (1, 0.7, 0.4)])
    given = [own["tokens"] for own in stage["result"]["sources"].values()]
    assert np.subtract(given, [parent[7][f"source_tokens/{name}.jsonl"] for name in ("first", "second")]).tolist() == [
        192,
        576,
    ]
    assert column(runs["stage resumed"]) == column(stage)


def test_a_branch_starts_with_its_parents_very_weights(runs, root):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    assert column(runs["still"], "step") == [9]
    states = []
    for checkpoint in (root / "torchtitan/parent/checkpoints/step-8", root / "still/checkpoints/step-9"):
        dcp_to_torch_save(checkpoint, root / "state.pt")
        states.append({name: each for name, each in torch.load(root / "state.pt").items() if name.startswith("model.")})
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_branch_of_a_branch_extends_the_context_and_counts_all_the_tokens(runs):
    assert column(runs["longer"], "tokens") == [1536 + 512, 1536 + 1024, 1536 + 1536]


def test_the_report_draws_a_branch_from_its_parents_curve(runs, root):
    assert "branched from step 10 of stage" in succeed(["report", root / "longer"]).stdout
    curve = list(map(json.loads, (root / "longer/logs/parent-curve.jsonl").read_text().splitlines()))
    assert [line["loss"] for line in curve] == column(runs["torchtitan parent"])[:8] + column(runs["stage"])[:2]
    assert "a branch leaves its parent" in (root / "longer/report.html").read_text()


BAD_BRANCHES = {
    "--step 5": "has no checkpoint of step 5. Use --step 4, 8 or 12",
    "--step 12": "The branch would end at step 12, and starts after step 12",
    "--step 8 train.tokens=1000": "1,024 are trained",
    "--step 8 model.dim=128": "model.dim was 64, now 128",
    "--step 8 optimizer.algorithm=muon": "optimizer.algorithm was adamw, now muon",
    "--step 8 data.holdout=0.2": "has trained on the data that the branch would hold out",
    "--step 8 data=chat": "data=chat needs data.path",
    "--step 8 data.path=nowhere": "does not exist",
    "--step 8 parallelism=ddp": "cannot choose another parallelism",
    "--step 8 branch.step=4": "is set by the branch verb",
    "--step 8 task=plan": "dry_run=true shows its plan",
    "--step 8 --to {root}/text": "holds a run already",
    "--step 8 --to {root}/torchtitan/parent/inner": "is inside the run",
}


@pytest.mark.parametrize(("words", "message"), BAD_BRANCHES.items())
def test_a_branch_that_cannot_work_is_refused_and_leaves_nothing(words, message, runs, root, tmp_path):
    done = primus(f"branch {root}/torchtitan/parent --to {tmp_path}/new {words.format(root=root)}")
    assert (done.status, message in done.text) == (2, True), done.text
    assert not (tmp_path / "new").exists()


def test_a_branch_from_ids_to_text_must_name_their_tokenizer(runs, root):
    line = f"branch {root}/skip --step 30 data=text data.path={root}/first.jsonl dry_run=true"
    assert "Give data.tokenizer" in primus(line).text
    succeed(f"{line} data.tokenizer=bytes")


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("train.steps=1000", "starts at 0.003, and decays after step 900"),
        ("train.steps=10", "starts at 0.003, and decays after step 8"),
        ("train.global_batch_size=64 train.tokens=5120", "starts at 0.003\n"),
        ("train.global_batch_size=64 train.tokens=50K", "starts at 0.003, and decays after step 29"),
        ("optimizer.decay=cosine", "The learning rate jumps from 0.003 to 0.00109"),
        ("data=mock model.rope_theta=1e6 train.seq_len=128", "with its weights, optimizer state and place in the data"),
    ],
)
def test_a_dry_run_says_what_a_branch_carries_over_and_how_its_rate_goes_on(words, shown, runs, root, tmp_path):
    done = succeed(f"branch {root}/torchtitan/parent --step 8 --to {tmp_path}/new dry_run=true {words}")
    assert shown in done.text and not (tmp_path / "new").exists()


def test_files_from_megatrons_own_builder_train_to_the_losses_of_their_text(runs):
    assert column(runs["indexed"]) == column(runs["text"])


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_isolated_documents_give_the_loss_of_the_same_documents_one_by_one(backend, runs):
    isolated, one_by_one, joined = runs[f"{backend} isolated"]
    assert isolated == pytest.approx(one_by_one, rel=1e-5)
    assert isolated != pytest.approx(joined, rel=1e-3)


def actions(run):
    return [(each["step"], each["action"]) for each in run["result"]["spikes"]]


def test_a_bad_batch_is_noticed(runs, root):
    assert actions(runs["warn"]) == [(BAD_STEP, "warned")] and not actions(runs["without"])
    assert f"A spike at step {BAD_STEP}: the loss is" in (root / "warn/logs/events.jsonl").read_text()


def test_a_skipped_batch_leaves_the_run_as_if_it_were_not_in_the_data(runs):
    for run in (runs["skip"], runs["skip resumed"]):
        assert actions(run) == [(BAD_STEP, "skipped")]
        assert column(run) == column(runs["without"]) != column(runs["warn"])


def test_a_rollback_goes_on_from_the_checkpoint_with_the_batches_after_the_bad_one(runs):
    run = runs["rollback"]
    assert (actions(run), run["result"]["spikes"][0]["to_step"]) == ([(BAD_STEP, "rolled back")], 30)
    assert column(run, "step") == list(range(1, 41))
    assert column(run)[:30] == column(runs["without"])[:30]
    assert column(run)[30:] == column(runs["passed over"])[30:]


def test_one_spike_too_many_fails_the_run_with_its_good_steps_saved(runs, root):
    assert "resume with a larger health.max_recoveries" in runs["twice"]["failure"]
    assert (root / f"2/checkpoints/step-{BAD_STEP - 1}").is_dir()


def test_a_run_that_diverged_says_so(runs, root):
    ended = runs["diverged"]["result"]
    assert ended["diverged"] and "The run diverged" in ended["notes"][0]
    assert "completed (diverged)" in succeed(["status", root / "diverged"]).stdout
    assert not runs["warn"]["result"]["diverged"]


def test_a_rank_that_is_steadily_late_is_named(runs):
    (note,) = runs["late"]["result"]["notes"]
    assert note.startswith("Rank 1 on ") and "starts each step" in note
    assert runs["without"]["result"]["notes"] == []


def test_tensorboard_reads_every_step(runs, root):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(root / "torchtitan/parent/tensorboard")).Reload()
    assert [each.value for each in events.Scalars("loss")] == pytest.approx(column(runs["torchtitan parent"]))
    assert [each.step for each in events.Scalars("eval_loss")] == [8, 12]
    assert "source_epochs/first.jsonl" in events.Tags()["scalars"]
