"""`data=hub`, on dataset folders: stream shards divide the data, and resume exactly at any layout."""

import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from primus.data.settings import check_data
from primus.errors import Refusal, RunFailure
from primus.runs.migrate import upgrade_position


def story(number):
    return f"<{number}:{'x' * (number % 23)}>"


def lines(numbers):
    return "".join(json.dumps({"id": number, "Text": story(number)}) + "\n" for number in numbers)


def stories_in(samples):
    """Returns the complete documents in one stream shard's consecutive samples."""
    text = "".join(chr(token) for sample in samples for token in sample[:-1])
    return text.split(chr(256))[:-1]


@pytest.fixture
def dataset(write, tmp_path, monkeypatch):
    """Writes stories 0 to 119 in three shards, and 500 to 519 to evaluate on."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr("primus.data.hub.stream_shards.SHUFFLE_DOCUMENTS", 7)
    monkeypatch.setattr("primus.data.hub.stream_shards.ENCODE_DOCUMENTS", 3)
    for shard in range(3):
        write(f"stories/train-{shard}.jsonl", lines(range(40 * shard, 40 * shard + 40)))
    write("stories/validation.jsonl", lines(range(500, 520)))
    return {"kind": "hub", "path": tmp_path / "stories", "seq_len": 32}


def test_an_unshuffled_stream_is_the_dataset_in_order_and_then_again(dataset, job):
    assert stories_in(job(shuffle=False, **dataset).samples(70))[:240] == [*map(story, range(120))] * 2


def test_a_shuffled_stream_has_every_document_once_an_epoch_in_a_new_order(dataset, job):
    stories = stories_in(job(**dataset).samples(70))
    assert Counter(stories[:120]) == Counter(stories[120:240]) == Counter(map(story, range(120)))
    assert stories[:120] != stories[120:240]


@pytest.mark.parametrize("dp", [2, 5])
def test_stream_shards_share_no_document_and_leave_none_out(dp, dataset, job):
    steps = job(dp=dp, local=1, **dataset).steps(60)
    by_shard = [set(stories_in(step[shard] for step in steps)) for shard in range(dp)]
    assert Counter(text for stories in by_shard for text in stories) == Counter(map(story, range(120)))


def test_a_stream_resumes_exactly_from_every_step(dataset, job):
    run, resumed = job(local=3, **dataset), job(local=3, **dataset)
    positions, steps = zip(*[(run.position(), *run.steps(1)) for _ in range(30)], strict=True)
    for start, position in enumerate(positions[:-2]):
        assert resumed.seek(position).steps(2) == list(steps[start : start + 2])


def test_a_stream_goes_on_with_the_same_samples_through_other_layouts(dataset, job):
    expected = job(dp=4, local=3, **dataset).steps(12)
    steps, position = [], None
    for layout in ({"dp": 4, "local": 3}, {"dp": 3, "accum": 2}, {"local": 12}, {"dp": 6}):
        run = job(**layout, **dataset)
        steps += (run.seek(position) if position else run).steps(3)
        position = run.position()
    assert steps == expected


def test_a_position_of_an_earlier_release_resumes_once_it_is_upgraded(dataset, job):
    run = job(dp=2, **dataset)
    run.steps(5)
    stored = {key.replace("stream_shard", "lane"): value for key, value in run.position().items()}
    assert stored.keys() == {"identity", "lanes", "lane_0", "lane_1"}
    assert job(dp=2, **dataset).seek(upgrade_position(stored)).steps(3) == run.steps(3)


def test_parquet_shards_resume_too(dataset, tmp_path, job):
    (tmp_path / "table").mkdir()
    table = pyarrow.table({"text": [*map(story, range(60))]})
    pyarrow.parquet.write_table(table, tmp_path / "table/train.parquet", row_group_size=25)
    dataset |= {"path": tmp_path / "table", "dp": 2}
    run = job(**dataset)
    run.steps(5)
    assert job(**dataset).seek(run.position()).steps(8) == run.steps(8)


@pytest.mark.parametrize("now", [range(1, 41), range(1), [*range(39), 40]])
def test_a_dataset_that_has_changed_is_refused_on_resuming(now, dataset, write, job):
    run = job(shuffle=False, **dataset)
    run.steps(4)
    write("stories/train-0.jsonl", lines(now))
    with pytest.raises(Refusal, match="The tokens are not those"):
        job(shuffle=False, **dataset).seek(run.position())


def test_evaluation_takes_the_start_of_its_own_split_at_any_layout(dataset, job):
    held_out = job(every=1, samples=5, **dataset).held_out()
    assert len(held_out) == 5 and stories_in(held_out)[:4] == [*map(story, range(500, 504))]
    assert sorted(job(dp=3, every=1, samples=5, **dataset).held_out()) == sorted(held_out)


def test_local_text_can_stand_in_for_a_missing_evaluation_split(dataset, write, job):
    run = job(every=1, eval_split="none", eval_path=str(write("eval.txt", "e" * 32)), **dataset)
    assert run.held_out() == [(*b"e" * 32, 256)]


def test_a_stream_shard_with_no_text_is_refused_and_does_not_spin(dataset, write, job):
    dataset["path"] = write("tiny/train.jsonl", lines([1])).parent
    with pytest.raises(Refusal, match="too little text for 2 data-parallel ranks"):
        job(dp=2, **dataset).steps(1)


def test_a_broken_shard_fails_the_run_with_its_number(dataset, write, job):
    write("stories/train-2.jsonl", "{broken")
    with pytest.raises(RunFailure, match="shard 2 cannot be read"):
        job(**dataset).steps(70)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"split": "trian"}, "cannot be opened.*validation"),
        ({"every": 1, "eval_split": "test"}, r"split test\) cannot be opened"),
        ({"subset": "fr"}, "cannot be opened"),
        ({"field": "body"}, "The columns are: 'id', 'Text'"),
        ({"field": "id"}, "is not a string"),
        ({"path": "/no/such/folder"}, "is not a folder"),
    ],
)
def test_a_wrong_split_subset_or_column_is_refused_before_the_run(settings, message, dataset, configure):
    with pytest.raises(Refusal, match=message):
        check_data(configure(**dataset | settings), offline=False)
