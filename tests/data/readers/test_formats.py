"""Text as people have it gives the tokens of the clean file, or a message with the file and line."""

import csv
import gzip
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from primus.data.readers.text_files import encoding_of
from primus.errors import Refusal
from tests.data.preparing import prepare_data

TEXTS = ["The café opens, as ever.", 'She said "no"; he left.', "Two lines\nof 文字 🙂"]
TOKENS = [token for text in TEXTS for token in (*text.encode(), 256)]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(separator=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def parquet(**columns):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), out, row_group_size=2)
    return out.getvalue()


TEXT_FILES = {
    "lines.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "escaped.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "capitals.JSONL": JSONL.replace('"text"', '"TEXT"', 1).replace('"text"', '"Text"', 1),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS, indent=2),
    "last-comma.json": "[\n" + JSONL.replace("}\n", "},\n") + "]\n",
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "only-column.json": json.dumps([{"body": text} for text in TEXTS]),
    "not-a-number.jsonl": JSONL.replace('"id": 1', '"id": NaN'),
    "not-a-number.json": json.dumps([record | {"id": float("inf")} for record in RECORDS], indent=1),
    "joined.jsonl": JSONL.replace("}\n{", "}{", 1),
    "preamble.csv": "Exported,2026-03-01\nStories,\n" + table(),
    "quoted-title.csv": "“Stories”, as told\n" + table(),
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "excel-hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Exported stories, March\n\n" + table(header=("ID", " Text ")),
    "empty-rows.csv": table() + "\n,\n3,\n",
    "joined.csv": table().replace("\n1,", "\n\ufeffid,text\n1,"),
    "one-column.csv": 'text\nThe café opens, as ever.\nShe said "no"; he left.\n"Two lines\nof 文字 🙂"\n',
    "tabs.tsv": table("\t"),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be-no-bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_every_format_in_every_encoding_gives_the_same_tokens(name, write, tokens_of):
    for form, save in SAVED_AS.items():
        assert tokens_of(write(f"{form}/{name}", save(TEXT_FILES[name]))) == TOKENS, form


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_plain_file_is_one_document_without_the_blank_lines_around_it(form, write, tokens_of):
    file = write("a.md", SAVED_AS[form]("\n \n  Café\n\nsecond\n\n"))
    assert tokens_of(file) == [*"  Café\n\nsecond".encode(), 256]


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".zst", zstandard.compress)])
def test_compressed_files_are_read_to_the_end_of_their_last_frame(suffix, compress, write, tokens_of):
    plain = JSONL.encode()
    assert tokens_of(write("a.jsonl" + suffix, compress(plain[:30]) + compress(plain[30:]))) == TOKENS
    assert tokens_of(write("a.parquet" + suffix, compress(parquet(id=[1, 2, 3], Text=TEXTS)))) == TOKENS
    assert tokens_of(write("misnamed.jsonl", compress(plain))) == TOKENS
    assert tokens_of(write("unpacked.jsonl" + suffix, plain)) == TOKENS


def test_data_field_names_the_column_in_any_case(write, tokens_of):
    assert tokens_of(write("a.parquet", parquet(text=["x"] * 3, Body=TEXTS)), field="body") == TOKENS
    assert tokens_of(write("a.csv", table(header=("text", "Text"))), field="Text") == TOKENS


def test_json_records_that_straddle_the_reading_window_are_whole(write, tokens_of, monkeypatch):
    records = [{"flag": False, "score": -1.5e-3, **record} for record in RECORDS]
    for size in range(1, 40):
        monkeypatch.setattr("primus.data.readers.json_values.READ_CHARS", size)
        assert tokens_of(write(f"{size}.json", json.dumps(records))) == TOKENS


GOOD = '{"text": "fine"}\n'
BROKEN = {
    "open.jsonl": (GOOD * 9000 + '{"text": "a"\n' + GOOD, "line 9001: this is not valid JSON"),
    "cut.json": ('[\n{"text": "a"},\n{"text": "b"}\n', "line 4: this is not valid JSON"),
    "deep.jsonl": ('{"a":' * 100_000, "line 1: this is not valid JSON"),
    "number.jsonl": (GOOD + '\n{"text": 5}', "line 3: the text is not a string"),
    "lacking.jsonl": (GOOD + '{"title": "a"}', "line 2: there is no column 'text'"),
    "surrogate.jsonl": (GOOD + '{"text": "\\ud83d"}', "line 2: .* half of a surrogate pair"),
    "columns.jsonl": ('{"title": "a", "body": "b"}', "line 1: .* 'title', 'body'.* data.field=NAME"),
    "twins.jsonl": ('{"text": "a", "TEXT": "b"}', "line 1: 2 columns could be the text"),
    "columns.csv": ("A title\nid;body\n1;text\n", "line 2: .* 'id', 'body'.* data.field=NAME"),
    "kinds.csv": ("url,kind,body\na.org/1,html,One\na.org/2,text,Two\n", "line 1: .* 'url', 'kind', 'body'"),
    "gap.csv": ("url,kind\n\nhttp://a.org,text\n", "line 1: .* 'url', 'kind'"),
    "words.csv": ("name,kind\nstory,text\npoem,verse\n", "line 1: .* 'name', 'kind'"),
    "list.csv": ("word\napple\ntext\npear\n", "line 1: .* 'word'"),
    "in-a-cell.csv": ('title,body\nA,"one\ntext\ntwo"\n', "line 1: .* 'title', 'body'"),
    "unquoted.tsv": (
        'id\ttext\n1\t"It was\n2\tsecond\n3\tthe worst"\n',
        "line 2: .* closes on line 4",
    ),
    "ragged.csv": ('id,text\n1,"a\nb"\n2,this, that\n', "line 4: this row has 3 cells and the header 2"),
    "quote.csv": ('id,text\n1,a\n2,"never closed\n3,b\n', "line 3: the quotes of this row do not pair up"),
    "latin.txt": (b"fine\n" * 9000 + "café".encode("cp1252"), "line 9001: this is not UTF-8"),
    "binary.txt": (b"fine\nPK\x03\x04\x00 and so on", "line 2: there is a NUL"),
    "cut.txt.gz": (gzip.compress(JSONL.encode())[:-12], "is damaged or cut short"),
    "cut.txt.zst": (zstandard.compress(JSONL.encode())[:-12], "is damaged or cut short"),
    "cut.parquet": (parquet(text=TEXTS)[:-12], "is not a whole Parquet file"),
    "list.parquet": (parquet(text=[None, ["a"]]), "row 2: the text is not a string"),
    "empty.csv": ("id,text\n", "holds no text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_line(name, write, tokens_of):
    content, message = BROKEN[name]
    file = write(name, content)
    with pytest.raises(Refusal, match=f"{re.escape(str(file))},? {message}"):
        tokens_of(file)


@pytest.mark.parametrize(("name", "around"), [("a.jsonl", GOOD + '{"text": "%s"}'), ("a.csv", "text\n%s")])
def test_a_record_past_the_size_limit_is_refused(name, around, write, tokens_of):
    with pytest.raises(Refusal, match="line 2: this record is past the limit of 16,000,000 characters"):
        tokens_of(write(name, around % ("a" * 16_000_001)))


def test_plain_text_has_no_size_limit(write, configure):
    summary = prepare_data(configure(write("a.txt", "a" * 17_000_000)), lambda done, total: None)
    assert (summary.documents, summary.tokens) == (1, 17_000_001)


def test_the_summary_counts_the_text_and_says_what_was_left_out(write, tmp_path, configure):
    write("in/a.csv", "Stories\n" + table() + "3,\n")
    write("in/deeper/b.jsonl", JSONL)
    write("in/failed.jsonl", "")
    write("in/README.md", "About this dataset")
    write("in/photo.png", b"\0")
    write("in/.git/notes.txt", "hidden")
    summary = prepare_data(configure(tmp_path / "in"), lambda done, total: None)
    assert (summary.files, summary.documents, summary.tokens) == (3, 6, 2 * len(TOKENS))
    assert summary.samples == (2 * len(TOKENS) - 1) // 8
    notes = "\n".join(summary.notes)
    for told in ("README.md, photo.png", "header is on line 2", "left out (1)", "failed.jsonl: there is no"):
        assert told in notes


def test_a_file_from_pzstd_is_read(write, tokens_of):
    assert (
        tokens_of(write("a.jsonl.zst", b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(JSONL.encode()))) == TOKENS
    )


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), min_size=1), st.integers(1, 300))
def test_utf_8_is_never_taken_for_another_encoding(text, times):
    assert encoding_of((text * times).encode()) in ("utf-8", "utf-8-sig")


def test_a_folder_from_save_to_disk_is_read_without_its_test_split(tmp_path, tokens_of):
    from datasets import Dataset, DatasetDict, load_from_disk

    splits = {"train": Dataset.from_list(RECORDS), "test": Dataset.from_list(RECORDS[:1])}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    load_from_disk(tmp_path / "saved").map(lambda row: {"text": "changed"})
    assert tokens_of(tmp_path / "saved") == TOKENS


@pytest.mark.parametrize("names", ["train.txt valid.txt test.txt", "c4-train.0.txt dev/a.txt wiki.test.txt"])
def test_validation_and_test_files_are_left_out_of_a_folder_and_named(names, write, tmp_path, configure, tokens_of):
    training, *others = (write(f"in/{name}", f"text of {name} " * 2) for name in names.split())
    summary = prepare_data(configure(tmp_path / "in", eval_path=str(others[0])), lambda *_: None)
    assert (summary.files, set(summary.left_out)) == (1, set(map(str, others)))
    assert "validation and test files are left out" in summary.notes[0]
    assert (
        "also takes validation or test files" in prepare_data(configure(tmp_path / "in/**"), lambda *_: None).notes[0]
    )
    assert tokens_of(tmp_path / "in/**/*.txt") == tokens_of(training)
    assert len(tokens_of(tmp_path / "in/**/*.txt", reader_version=2)) > len(tokens_of(training)) * 2
    assert len(tokens_of(tmp_path / "in", reader_version=1)) > len(tokens_of(training)) * 2


@pytest.mark.parametrize("path", [".", "**/*.jsonl"])
def test_primuss_own_outputs_are_not_data(path, write, tmp_path, tokens_of):
    write("in/a.jsonl", JSONL)
    own = ["run/config.yaml", "run/logs/events.jsonl", "run/metrics.jsonl", "sweep/sweep.json", "sweep/0/a.jsonl"]
    for name in (*own, "report.html", "summary.csv", "model/config.json", "model/model.safetensors"):
        write(f"in/outputs/{name}", GOOD)
    assert tokens_of(tmp_path / "in" / path) == TOKENS
