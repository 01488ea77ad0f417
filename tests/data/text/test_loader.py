"""The samples of mock data and local text: their order, the held-out set and resuming."""

import math
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from primus.errors import Refusal


def words(start, stop):
    return " ".join(f"w{number}" for number in range(start, stop))


@pytest.fixture
def counting(write, word_tokenizer):
    """Writes a text whose tokens are 0 to 399 and then 1001, so that a token tells where it came from."""
    return {"path": write("counting.txt", words(0, 400)), "tokenizer": word_tokenizer(1000)}


@pytest.fixture(params=["mock", "text"])
def either(request, counting):
    return counting | {"holdout": 0.2} if request.param == "text" else {}


def test_samples_depend_on_the_seed_and_not_on_the_layout(either, job):
    alone = job(local=12, **either).steps(6)
    assert job(dp=2, local=2, accum=3, **either).steps(6) == alone
    assert job(dp=12, local=1, **either).steps(6) == alone
    assert job(local=12, seed=1, **either).steps(6) != alone


def test_a_run_resumes_on_the_same_samples_at_another_layout(either, job):
    first = job(dp=2, local=2, **either)
    first.steps(7)
    assert job(dp=4, local=1, **either).seek(first.position()).steps(9) == first.steps(9)


def test_the_held_out_set_is_the_same_at_any_layout_and_fills_equal_batches(either, job):
    alone, spread = job(samples=7, **either), job(dp=3, samples=7, **either)
    assert len(set(alone.held_out())) == 7
    assert sorted(spread.held_out()) == sorted(alone.held_out())
    assert [len(loader.held_out()) for loader in spread.loaders] == [2, 2, 2]


def test_unshuffled_samples_are_the_file_in_order_and_then_again(counting, job):
    tokens = [*range(400), 1001]
    epoch = [tuple(tokens[8 * index : 8 * index + 9]) for index in range(50)]
    assert job(shuffle=False, **counting).samples(50) == epoch + epoch


def test_each_epoch_has_every_sample_once_in_a_new_order(counting, job):
    starts = [sample[0] for sample in job(**counting).samples(50)]
    assert sorted(starts[:50]) == sorted(starts[50:]) == list(range(0, 400, 8))
    assert sorted(starts[:50]) != starts[:50] != starts[50:]


def test_no_held_out_token_is_ever_trained_on(counting, job):
    run = job(holdout=0.25, **counting)
    assert set(np.ravel(run.held_out())) == set(range(301, 398))
    assert set(np.ravel(run.samples(60))) == set(range(297))


def test_eval_path_takes_the_place_of_the_holdout(counting, write, job):
    run = job(holdout=0.25, eval_path=str(write("eval.txt", words(500, 517))), **counting)
    assert run.held_out() == [tuple(range(500, 509)), tuple(range(508, 517))]
    assert len(set(run.samples(25))) == 50


def test_a_copy_of_the_training_text_is_refused_as_eval_path(counting, write, job):
    with pytest.raises(Refusal, match="has the same text as"):
        job(eval_path=str(write("copy.txt", words(0, 400))), **counting)


def test_sources_are_mixed_by_weight_in_training_and_in_evaluation(write, job):
    paths = [write("a.txt", "a" * 200), write("b.txt", "b" * 2000)]
    run = job(paths, weights=(0.75, 0.25), holdout=0.4, local=8, samples=8)
    for samples in (*run.steps(10), run.held_out()):
        assert Counter(chr(sample[0]) for sample in samples) == {"a": 6, "b": 2}


def test_sources_with_no_weights_are_each_seen_once_an_epoch(write, job):
    paths = [write("a.txt", "a" * 16), write("b.txt", "b" * 80)]
    assert Counter(chr(sample[0]) for sample in job(paths).samples(6)) == {"a": 2, "b": 10}


def test_moved_text_resumes_and_changed_text_is_refused(write, tmp_path, job):
    file = write("a.txt", words(0, 99))
    first = job(file)
    first.steps(3)
    position, moved = first.position(), shutil.move(file, tmp_path / "moved.txt")
    assert job(moved).seek(position).steps(2) == first.steps(2)
    moved.write_text(words(0, 99).replace("w50", "w05"))
    with pytest.raises(Refusal, match="The tokens are not those"):
        job(moved).seek(position)


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"seed": 1}, "seed=0"),
        ({"seq_len": 4}, "train.seq_len=8"),
        ({"shuffle": False}, "data.shuffle=true"),
        ({"holdout": 0.1}, "data.holdout=0"),
    ],
)
def test_a_setting_that_changes_the_order_is_refused_on_resuming(change, fix, counting, job):
    with pytest.raises(Refusal, match=f"Use {fix},"):
        job(**counting, **change).seek(job(**counting).position())


def test_text_too_short_for_a_sample_is_refused_with_a_length_that_works(write, job):
    file = write("a.txt", "1234567")
    with pytest.raises(Refusal, match=r"has 8 tokens.* train.seq_len=7 or less"):
        job(file, seq_len=8)
    assert job(file, seq_len=7).samples(1) == [(*b"1234567", 256)] * 2
    with pytest.raises(Refusal, match=r"one to hold out.* train.seq_len=3 or less"):
        job(file, seq_len=7, holdout=0.01)
    assert job(file, seq_len=3, holdout=0.01).held_out() == [(*b"567", 256)]


def entropy(outcomes):
    counts = np.array(list(Counter(outcomes).values()))
    return -np.sum(counts / counts.sum() * np.log(counts / counts.sum()))


def test_mock_data_can_be_learnt_but_never_fully(job):
    samples = np.array(job(local=8, seq_len=1024).samples(20))
    before, after = samples[:, :-1].ravel().tolist(), samples[:, 1:].ravel().tolist()
    assert samples.min() >= 0 and samples.max() < 512
    assert entropy(after) < math.log(512) - 1.5
    assert 1 < entropy(zip(before, after, strict=True)) - entropy(before) < 2


def test_mock_data_holds_out_samples_of_its_own(job):
    run = job(seq_len=64)
    assert not set(run.held_out()) & set(run.samples(64))


def test_mock_data_needs_no_heavy_library_whatever_the_tokenizer():
    script = """
import sys
from primus.config.schema import Data, Parallelism, RunConfig
from primus.data.base import open_loader
from primus.data.settings import check_data
from primus.plugins import source_of
config = RunConfig(data=Data(tokenizer="meta-llama/Llama-3.1-8B"), parallelism=Parallelism(dp_shard=1))
check_data(config, offline=False)
assert source_of(config).prepare(config, print) is None
open_loader(config, 0).next_step()
print({"torch", "tokenizers", "huggingface_hub", "datasets", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
