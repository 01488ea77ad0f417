"""`data=tokens`, and isolated documents. Megatron's own builder is in `tests/worker/test_campaign.py`."""

import gzip
import json
import os
from contextlib import nullcontext
from functools import partial

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from primus.data.base import open_loader
from primus.data.batches import IGNORED
from primus.data.settings import check_data
from primus.errors import Refusal, RunFailure
from primus.plugins import source_of
from tests.data.preparing import prepare_data
from tests.support.command import primus
from tests.support.indexed import write_indexed

DOCUMENTS = [[*text.encode(), 256] for text in ("a first document", "the second", "x", "and the longest comes last")]
TOKENS = [token for document in DOCUMENTS for token in document]
AS_SEQUENCES = [[each[:3], each[3:]] for each in DOCUMENTS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def refusal_of(config):
    with pytest.raises(Refusal) as refused:
        check_data(config, offline=True)
        prepare_data(config, lambda *_: None)
    return str(refused.value)


@pytest.mark.parametrize("named", ["set/a_text_document", "set/a_text_document.bin", "set/*.idx", "set", "set/a_*"])
@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64"])
def test_megatrons_files_are_read_in_place_by_any_name(named, dtype, tmp_path, tokens_of, token_cache, write):
    write_indexed(tmp_path / "set/a_text_document", AS_SEQUENCES, dtype)
    write("set/a.jsonl", '{"text": "what they were made from"}')
    assert tokens_of(tmp_path / named, kind="tokens") == TOKENS
    assert not token_cache.exists()


def test_a_folder_is_its_files_in_order_without_the_held_out_split(tmp_path, tokens_of):
    for name, documents in {"train_1": AS_SEQUENCES[2:], "train_0": AS_SEQUENCES[:2], "valid_0": [[[9]]]}.items():
        write_indexed(tmp_path / "set" / name, documents)
    write_indexed(tmp_path / "set/train_empty", [])
    assert tokens_of(tmp_path / "set", kind="tokens") == TOKENS


def test_records_with_ids_give_the_same_tokens_in_every_format(tmp_path, tokens_of, write):
    rows = [{"id": 7, "input_ids": each} for each in DOCUMENTS]
    padded = [{"Input_IDs": [*each, 0, 0], "attention_mask": [1] * len(each) + [0, 0]} for each in DOCUMENTS]
    for name, table in {"plain": rows, "padded": [*padded, {"Input_IDs": None, "attention_mask": None}]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / f"{name}.parquet")
    write("plain.jsonl", lines([*rows, {"input_ids": []}]))
    write("padded.jsonl.gz", gzip.compress(lines(padded).encode()))
    write("array.json", json.dumps(rows, indent=1))
    for name in ("plain.parquet", "padded.parquet", "plain.jsonl", "padded.jsonl.gz", "array.json"):
        assert tokens_of(tmp_path / name, kind="tokens") == TOKENS, name


def test_weighted_sources_of_tokens_give_the_samples_of_their_text(tmp_path, write, job):
    texts = [write(f"{name}.txt", name * 40) for name in ("left", "right")]
    ids = [write_indexed(tmp_path / "left", [[[*b"left" * 40, 256]]])]
    ids.append(write("right.jsonl", lines([{"input_ids": [*b"right" * 40, 256]}])))
    assert job(ids, kind="tokens", weights=(3, 1)).samples(30) == job(texts, weights=(3, 1)).samples(30)


BAD_RECORDS = {
    '{"input_ids": [1, 512]}': "line 31: the id 512 is not in",
    '{"input_ids": [1, -100]}': "line 31: -100 is not a token's id",
    '{"input_ids": [1.5]}': "line 31: [1.5] is not a list of integers",
    '{"input_ids": [[1], [2, 3]]}': "is not a list of integers",
    '{"input_ids": "1 2 3"}': "is not a list of integers",
    '{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}': "line 31: its labels would keep some tokens out of the loss",
    '{"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]}': "add data.metadata=completion_mask",
    '{"input_ids": [1, 2, 3], "attention_mask": [1, 0]}': "its attention_mask is not as long as its 3 ids",
    '{"input_ids": [1, 2, 3], "labels": [-100, 3]}': "its labels has 2 values for 3 ids",
    '{"input_ids": [1, 2, 3], "label": [-100, -100, -100]}': "add data.metadata=label ",
    '{"input_ids": [1, 2, 3], "loss_weights": [0.0, 0.0, 0.0]}': "add data.metadata=loss_weights",
    '{"text": "words"}': "For text, use data=text.",
    "[1, 2, 3]": "a record must be an object",
}


@pytest.mark.parametrize(("record", "message"), BAD_RECORDS.items())
def test_a_bad_record_is_refused_with_its_line(record, message, write, configure):
    file = write("a.jsonl", lines([{"input_ids": TOKENS}] * 30) + record)
    assert message in refusal_of(configure(file, kind="tokens"))


def test_labels_are_ignored_if_they_say_nothing_or_are_named_as_metadata(write, tokens_of):
    padded = {"input_ids": [1, 2, 3, 0], "attention_mask": [1, 1, 1, 0]}
    idle = [padded | {"labels": each} for each in ([1, 2, 3, -100], [-100, 2, 3, -100], [2, 3, -100, -100], 1, [0, 7])]
    assert tokens_of(write("idle.jsonl", lines(idle)), kind="tokens") == [1, 2, 3] * 5
    for name, keys in {"named": {"metadata": ("labels",)}, "earlier": {"reader_version": 2}}.items():
        file = write(f"{name}.jsonl", lines([padded | {"labels": [-100, -100, 3, -100]}]))
        assert tokens_of(file, kind="tokens", **keys) == [1, 2, 3]


def test_a_cache_of_ids_is_refused_for_a_model_with_a_smaller_vocabulary(write, configure):
    files = [write(f"set/{at}.jsonl", lines([*[{"input_ids": [1]}] * 30, {"input_ids": [400 + at]}])) for at in (0, 1)]
    prepare_data(configure(files[0].parent, kind="tokens"), lambda *_: None)
    assert "1.jsonl, line 31: the id 401" in refusal_of(configure(files[0].parent, kind="tokens", vocab=401))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda at: write_indexed(at, [[[1] * 20, [3, 512]]]), "a.bin, token 21: the id 512 is not in"),
        (lambda at: write_indexed(at, [[[1] * 20, [-1]]], "int32"), "the id -1 is not in"),
        (lambda at: write_indexed(at, [[[1] * 20]], "float32"), "holds no integers"),
        (lambda at: os.truncate(f"{at}.bin", 20), "a.bin has 20 bytes, and its index describes 114"),
        (lambda at: os.truncate(f"{at}.idx", 60), "a.idx is cut short"),
        (lambda at: os.truncate(f"{at}.idx", 0), "is not a Megatron index"),
        (lambda at: at.with_suffix(".idx").unlink(), "a.idx is missing. Primus does not read a raw .bin"),
        (lambda at: at.with_suffix(".bin").unlink(), "a.bin is missing"),
    ],
)
def test_bad_megatron_files_are_refused_by_name(harm, message, tmp_path, configure):
    harm(write_indexed(tmp_path / "a", AS_SEQUENCES))
    assert message in refusal_of(configure(tmp_path / "a", kind="tokens"))


def overwrite(file, at, numbers, dtype):
    with file.open("r+b") as opened:
        opened.seek(at)
        opened.write(np.array(numbers, dtype).tobytes())


LENGTHS, OFFSETS, FIRSTS = (34 + 400 * width for width in (0, 4, 12))


@pytest.mark.parametrize(
    ("at", "numbers", "dtype", "cause"),
    [
        (FIRSTS, np.random.default_rng(0).integers(-(10**6), 10**6, 401), "<i8", "entry 0 of its table of documents"),
        (FIRSTS + 8 * 200, [150], "<i8", "entry 200 of its table of documents is 150"),
        (FIRSTS + 8 * 390, [0] * 11, "<i8", "entry 390 of"),
        (FIRSTS, [0] * 401, "<i8", "entry 400 of"),
        (FIRSTS, [0] * 300, "<i8", "its table of documents starts with a run of zeros"),
        (OFFSETS, [0] * 300, "<i8", "sequence 1 starts at byte 0, and the one before it ends at 8"),
        (OFFSETS, [2], "<i8", "its first sequence starts at byte 2"),
        (LENGTHS + 4 * 255, [5], "<i4", "sequence 256 starts at byte 2,048, and the one before it ends at 2,050"),
        (LENGTHS + 4 * 7, [-4], "<i4", "sequence 7 has a negative length"),
    ],
)
@pytest.mark.parametrize("is_checked_before_launch", [True, False])
def test_an_index_whose_tables_disagree_is_refused(
    at, numbers, dtype, cause, is_checked_before_launch, tmp_path, configure, monkeypatch
):
    monkeypatch.setattr("primus.data.readers.megatron_index._ROWS_AT_ONCE", 256 if at < FIRSTS else 512)
    config = configure(write_indexed(tmp_path / "a", [[[1, 2, 3, 4]]] * 400), kind="tokens")
    overwrite(tmp_path / "a.idx", at, numbers, dtype)
    with pytest.raises(Refusal, match=f"a.idx is damaged: {cause}"):
        check_data(config, offline=True) if is_checked_before_launch else open_loader(config, 0)


def test_empty_documents_and_sequences_are_no_damage(tmp_path, configure):
    config = configure(write_indexed(tmp_path / "a", [[], [], *AS_SEQUENCES, [[]], [], [[7]], []]), kind="tokens")
    check_data(config, offline=True)
    assert prepare_data(config, lambda *_: None).tokens == len(TOKENS) + 1


def test_an_id_that_the_sample_missed_fails_its_step_with_its_place(tmp_path, job):
    running = job(write_indexed(tmp_path / "a", [[[1] * 20 + [600] + [1] * 20]]), kind="tokens", shuffle=False)
    running.steps(1)
    with pytest.raises(RunFailure, match=r"a\.bin, token 20: the id 600 is not in"):
        running.steps(1)


def test_a_resume_knows_moved_files_from_other_ones(tmp_path, job):
    position = job(write_indexed(tmp_path / "a", AS_SEQUENCES), kind="tokens").position()
    job(write_indexed(tmp_path / "moved/b", AS_SEQUENCES, "int32"), kind="tokens").seek(position)
    with pytest.raises(Refusal, match="The tokens are not those"):
        job(write_indexed(tmp_path / "c", AS_SEQUENCES[::-1]), kind="tokens").seek(position)


@pytest.mark.parametrize("change", ["nothing", "one token", "two documents' lengths"])
def test_a_resume_goes_by_all_that_a_bin_holds_whatever_its_times(change, tmp_path, configure, monkeypatch):
    monkeypatch.setattr("primus.data.cache.megatron_hashes._CHUNK_TOKENS", 2**12)
    ids = np.random.default_rng(0).integers(1, 500, (4, 1, 2**16)).tolist()
    config = configure(write_indexed(tmp_path / "a", ids), kind="tokens")
    position, before = open_loader(config, 0).position(), (tmp_path / "a.bin").stat()
    if change == "one token":
        ids[0][0][5000] = 0  # between the first two of the runs that are sampled
    elif change != "nothing":
        ids[0][0].append(ids[1][0].pop(0))
    write_indexed(tmp_path / "a", ids)
    os.utime(tmp_path / "a.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    on_the_launcher = partial(
        source_of(config).check_unchanged, config, config.data, position["identity"]["fingerprint"]
    )
    for resume in (on_the_launcher, lambda: open_loader(config, 0).seek(position)):
        with nullcontext() if change == "nothing" else pytest.raises(Refusal, match="The tokens are not those"):
            resume()


def test_a_bin_is_read_through_once_and_its_holes_count_as_zeros(tmp_path, configure, monkeypatch):
    monkeypatch.setattr("primus.data.cache.megatron_hashes._CHUNK_TOKENS", 2**10)
    dense, sparse = (
        configure(write_indexed(tmp_path / name, [[[0] * 2**16 + [1]]]), kind="tokens") for name in ("dense", "sparse")
    )
    os.truncate(tmp_path / "sparse.bin", 0)
    overwrite(tmp_path / "sparse.bin", 2**17, [1], "<u2")
    assert [part.bytes for part in source_of(dense).missing_parts(dense)] == [2**17 + 2]
    assert open_loader(dense, 0).position()["identity"] == open_loader(sparse, 0).position()["identity"]
    assert source_of(dense).missing_parts(dense) == []


def test_the_command_points_from_megatrons_habits_to_its_own(tmp_path):
    prefix = write_indexed(tmp_path / "a", AS_SEQUENCES)
    assert "Use data=tokens" in primus(f"data=text data.path={tmp_path}").text
    assert "data.weights=[0.3,0.7]" in primus(["data=tokens", f"data.path=[0.3,{prefix},0.7,{prefix}]"]).text
    assert primus(f"data=tokens data.path={write_indexed(tmp_path / '00001', AS_SEQUENCES)} dry_run=true").status == 0


def test_isolated_documents_have_their_own_positions_and_no_label_from_the_next(tmp_path, write, configure):
    texts = lines({"text": bytes(each[:-1]).decode()} for each in DOCUMENTS)
    sources = [
        ("text", write("text.jsonl", texts)),
        ("tokens", write("ids.jsonl", lines({"input_ids": each} for each in DOCUMENTS))),
        ("tokens", write_indexed(tmp_path / "a", AS_SEQUENCES)),
        ("hub", write("dataset/train.jsonl", texts).parent),
    ]
    positions = [[*range(17), *range(3)], [*range(8), 0, 1, *range(10)]]
    labels = np.array([TOKENS[1:21], TOKENS[21:41]])
    labels[0, 16] = labels[1, 7] = labels[1, 9] = IGNORED
    for kind, path in sources:
        config = configure(path, kind=kind, seq_len=20, shuffle=False, isolate_documents=True)
        (batch,) = open_loader(config, 0).next_step()
        assert batch.inputs.flatten().tolist() == TOKENS[:40], path
        assert (batch.positions.tolist(), batch.labels.tolist()) == (positions, labels.tolist()), path
