"""`data=tokens`, and isolated documents. Megatron's own builder is in `tests/worker/test_campaign.py`."""

import gzip
import json
import os

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from primus.data import IGNORED, check_data, open_loader
from primus.data.prepare import prepare_data
from primus.errors import Refusal, RunFailure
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
    '{"text": "words"}': "For text, use data=text.",
    "[1, 2, 3]": "a record must be an object",
}


@pytest.mark.parametrize(("record", "message"), BAD_RECORDS.items())
def test_a_bad_record_is_refused_with_its_line(record, message, write, configure):
    file = write("a.jsonl", lines([{"input_ids": TOKENS}] * 30) + record)
    assert message in refusal_of(configure(file, kind="tokens"))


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
        (lambda at: at.with_suffix(".idx").unlink(), "a.idx is missing"),
        (lambda at: at.with_suffix(".bin").unlink(), "a.bin is missing"),
    ],
)
def test_bad_megatron_files_are_refused_by_name(harm, message, tmp_path, configure):
    harm(write_indexed(tmp_path / "a", AS_SEQUENCES))
    assert message in refusal_of(configure(tmp_path / "a", kind="tokens"))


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
