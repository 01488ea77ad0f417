"""A branch's place in the data: whatever it changes, it first takes what has not been seen."""

import json
from collections import Counter

import pytest

from primus.data.base import open_loader
from primus.data.batches import IGNORED
from primus.errors import Refusal
from tests.data.conftest import Job
from tests.support.indexed import write_indexed

SIZE = 1601
"""The number of tokens in each source. Every id occurs once, so a sample shows where it is from."""


@pytest.fixture
def stage(configure, tmp_path):
    """Opens a job on some of three sources, branched from `parent` if that is given."""
    for number, name in enumerate("abc"):
        write_indexed(tmp_path / name, [[range(number * SIZE, (number + 1) * SIZE)]])

    def stage(names, parent=None, **settings):
        config = configure([tmp_path / name for name in names], kind="tokens", vocab=3 * SIZE, **settings)
        job = Job(config)
        job.config = config
        job.notes = [each.carry_over(parent.position(), parent.config) for each in job.loaders if parent]
        return job

    return stage


def inputs(samples):
    return [token for sample in samples for token in sample[:-1]]


def test_a_branch_on_the_same_data_takes_the_parents_next_samples_at_any_batch(stage):
    parent = stage("ab", weights=(3, 1))
    parent.steps(5)
    child = stage("ab", parent, weights=(3, 1), dp=2, local=3)
    assert child.samples(4) == parent.samples(12)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    ("before", "names", "after"),
    [
        ({"weights": (3, 1)}, "ba", {"weights": (3, 1)}),
        ({}, "ab", {"weights": (1, 3)}),
        ({"weights": (1, 3)}, "ab", {}),
        ({}, "abc", {"dp": 2, "local": 1}),
        ({}, "ab", {"seed": 1}),
        ({}, "ab", {"seq_len": 4}),
        ({"weights": (1, 1)}, "ab", {"seq_len": 16, "weights": (1, 1)}),
        ({}, "ab", {"seq_len": 12}),
    ],
)
def test_no_token_comes_twice_while_unseen_samples_last(before, names, after, shuffle, stage):
    parent = stage("ab", shuffle=shuffle, **before)
    seen = inputs(parent.samples(40))
    seen += inputs(stage(names, parent, shuffle=shuffle, **after).samples(40))
    assert max(Counter(seen).values()) == 1


def test_three_stages_finish_the_epoch_exactly_and_then_begin_the_next(stage):
    first = stage("ab")
    seen = first.samples(50)
    second = stage("ac", first, weights=(1, 1))
    seen += second.samples(50)
    third = stage("cba", second)
    seen += third.samples(100)
    resumed = stage("cba", dp=2, local=1).seek(third.position())
    assert (rest := resumed.samples(100)) == third.samples(100)
    assert len({*seen, *rest}) == 600
    assert third.position()["sources"] == {name: {"tokens": 1600, "epochs": 1.0} for name in "cba"}
    assert len(set(third.samples(300))) == 600


def test_a_branch_says_what_became_of_each_source(stage, monkeypatch):
    parent = stage("ab", weights=(1, 1))
    parent.steps(150)
    assert stage("ac", parent, weights=(1, 1)).notes == [
        ["c is new, and starts from its beginning.", "The other sources go on where the parent left them."]
    ]
    monkeypatch.setattr("primus.data.text.sampler.MOST_CANDIDATES", 16)
    assert "starts a new epoch, since too few" in stage("ab", parent, seq_len=64).notes[0][0]


def test_a_checkpoint_of_the_first_release_is_branched_from_its_count(write, configure):
    files = [write(f"{name}.txt", " ".join(f"{name}{number:03}" for number in range(300))) for name in "ab"]
    parent, child = Job(config := configure(files, seq_len=10)), Job(configure(files, seq_len=10, weights=(1, 3)))
    seen = parent.samples(30)
    child.loaders[0].carry_over({key: parent.position()[key] for key in ("identity", "next_sample")}, config)
    assert len({*seen, *child.samples(30)}) == 120


def test_a_stream_goes_on_from_its_cursors_at_another_length_and_batch(write, configure):
    texts = "".join(json.dumps({"text": f"<{number}>"}) + "\n" for number in range(400))
    settings = {"path": write("set/train.jsonl", texts).parent, "kind": "hub", "shuffle": False}
    parent = Job(config := configure(dp=2, local=1, **settings))
    before = parent.steps(5)
    child = Job(configure(local=3, seq_len=20, **settings))
    child.loaders[0].carry_over(parent.position(), config)
    (after,) = child.steps(1)
    for stream_shard, samples in enumerate((after[:2], after[2:])):
        read = inputs([*(step[stream_shard] for step in before), *samples])
        assert (
            read
            == [token for number in range(stream_shard, 400, 2) for token in (*f"<{number}>".encode(), 256)][
                : len(read)
            ]
        )
    with pytest.raises(Refusal):
        Job(configure(seed=1, **settings)).loaders[0].carry_over(parent.position(), config)


def test_chats_that_are_packed_anew_leave_out_those_seen(write, configure):
    def answers(loader, steps):
        labels = [each for _ in range(steps) for batch in loader.next_step() for each in batch.labels.flatten()]
        return "".join(chr(each) for each in labels if each != IGNORED).split(chr(256))[:-1]

    rows = [json.dumps({"prompt": "Say it.", "completion": f"{number:03}"}) for number in range(60)]
    files = [write("first.jsonl", "\n".join(rows[:40])), write("second.jsonl", "\n".join(rows[40:]))]
    settings = {"kind": "chat", "chat_template": "raw", "local": 1}
    parent = open_loader(config := configure(files[0], seq_len=20, **settings), 0)
    seen = answers(parent, 10)
    child, resumed = (open_loader(configure(files, seq_len=50, **settings), 0) for _ in range(2))
    child.carry_over(parent.position(), config)
    seen += answers(child, 3)
    resumed.seek(json.loads(json.dumps(child.position())))
    assert sorted(seen + answers(resumed, 5)) == [f"{number:03}" for number in range(60)]
    assert [source["epochs"] for source in resumed.position()["sources"].values()] == [1, 1]
