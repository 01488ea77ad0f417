"""Saved output of rccl-tests."""

import contextlib
import csv
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from primus.errors import Refusal
from primus.tasks.collectives.rccl_log import Hints, assess_log, decode
from primus.tasks.diagnosis import findings, table
from tests.support.command import primus, succeed
from tests.tasks.diagnosis.logs import CLOSING, KINDS, TIMES, log, row

UNNAMED = "Some GPU"  # which spares looking up an option of hw


def read(text, **hints):
    return assess_log(text, Hints(**hints))[0]


def essence(document):
    return [(each["op"], each["ranks"], each["bytes"], round(each["seconds"] * 1e6, 2)) for each in document["rows"]]


def expected(op, ranks):
    return [(op, ranks, size, time) for size, time in TIMES.items()]


@pytest.mark.parametrize("ranks", [2, 8, 16])
@pytest.mark.parametrize("op", KINDS)
def test_a_log_that_does_not_name_its_operation_is_known_by_its_figures(op, ranks):
    assert essence(read(log(op, ranks, product=UNNAMED))) == expected(op, ranks)


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
def test_bare_rows_show_their_number_of_ranks(op):
    assert essence(read("".join(row(op, 8, *each) for each in TIMES.items()))) == expected(op, 8)


def test_what_a_log_leaves_open_is_asked_for_and_not_guessed():
    unchecked = log("all_gather", wrong="N/A", product=UNNAMED)
    with pytest.raises(Refusal, match=r"all_gather or all_to_all.*--op"):
        read(unchecked)
    for hinted in (read(unchecked, op="alltoall"), read(unchecked, file_name="node3_alltoall.log")):
        assert essence(hinted) == expected("all_to_all", 8)
        assert hinted["rows"][0]["correct"] is None
    with pytest.raises(Refusal, match="--ranks"):
        read(row("broadcast", 8, 2**26, 420.5))
    assert read(row("broadcast", 8, 2**26, 420.5), ranks=8)["rows"][0]["ranks"] == 8
    with pytest.raises(Refusal, match="do not fit all_reduce on 4 ranks"):
        read(log(product=UNNAMED), ranks=4, op="all_reduce")


def each_line(change):
    return lambda text: "".join(map(change, text.splitlines(keepends=True)))


def with_debug_in_each_row(text):
    return re.sub(r"(sum +-1)", r"\1gpu-0:4100:4133 [0] NCCL INFO Connected all rings\n", text)


@pytest.mark.parametrize(
    "change",
    [
        each_line(lambda line: "[1,0]<stdout>:" + line),
        each_line(lambda line: " 0: " + line),
        each_line(lambda line: "2026-03-01T10:00:00.25Z " + line),
        each_line(lambda line: f"\x1b[32m{line[:-1]}\x1b[0m\r\n"),
        each_line(lambda line: line if "#" in line else line[:-1] + "     RING    SIMPLE   56\n"),
        each_line(lambda line: line[:86] + "\n" if " float " in line else line),
        lambda text: decode(text.encode("utf-16")),
        with_debug_in_each_row,
    ],
    ids=["mpirun tags", "srun labels", "times", "colours", "more columns", "one placement", "utf-16", "NCCL_DEBUG"],
)
def test_what_launchers_and_builds_add_changes_nothing(change):
    document = read(change(log(product=UNNAMED)))
    assert essence(document) == expected("all_reduce", 8)
    assert [each["wrong"] for each in document["rows"]] == [0, 0, 0]
    assert document["notes"] == []


def test_several_tests_in_one_log_keep_their_own_operations_and_groups():
    parts = [
        "# Collective test starting: all_gather_perf\n",
        log("all_gather", 16, wrong="N/A", product=UNNAMED, group_size=4),
        "# Collective test concluded: all_gather_perf\n$ ./build/hypercube_perf\n",
        log("broadcast", product=UNNAMED),
        log("send_recv", 2, product=UNNAMED),
    ]
    document = read("".join(parts))
    assert essence(document) == expected("all_gather", 4) + expected("send_recv", 2)
    assert document["notes"] == ["The rows of hypercube_perf are left out."]


def test_an_old_builds_rounding_error_is_wrong_only_with_its_asterisk():
    old = "#  size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error\n"
    line = "  67108864  16777216  float  sum  420.5  159.59  279.29  2e-07{}  420.5  159.59  279.29  2e-07\n"
    assert read(old + line.format(""))["rows"][0]["correct"] is True
    assert read(old + line.format("*"))["verdict"] == "wrong"


def test_the_verdict_follows_the_reference_of_the_gpu_that_the_log_names():
    assert read(log())["verdict"] == "healthy"
    slow = read(log(times=TIMES | {2**31: 24000}))
    assert [each["verdict"] for each in slow["rows"]] == [None, "healthy", "slow"]
    assert slow["verdict"] == "slow"
    assert read(log(per_host=4))["verdict"] is None  # two nodes


def test_a_log_with_errors_or_without_its_end_says_so():
    good = log(product=UNNAMED)
    assert read(log(wrong="1.5e+06", product=UNNAMED))["rows"][0]["wrong"] == 3_000_000
    assert read(good.replace("0 OK", "2 FAILED"))["verdict"] == "wrong"
    assert read(good.replace(CLOSING, "gpu-0: Test NCCL failure common.cu:401 'remote error'"))["verdict"] == "fail"
    cut = read(good[: good.rindex("12000", 0, good.rindex("12000")) + 3])
    assert len(cut["rows"]) == 2
    assert "no closing line" in cut["notes"][0]
    assert "1 incomplete" in cut["notes"][1]


def test_a_time_that_contradicts_its_bandwidth_is_refused_with_its_line():
    with pytest.raises(Refusal, match="Line 17 "):
        read(log().replace("420.5", "42.05"))


SAMPLE = log(product=UNNAMED).split(" ")
WORDS = st.sampled_from(["", "0", "-1", "0.00", "9" * 15, "9" * 5000, "9e+99", "N/A", "nan", "\n", "double", "²", "*"])
DAMAGE = st.dictionaries(st.sampled_from([at for at, word in enumerate(SAMPLE) if word]), WORDS | st.text(max_size=6))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(DAMAGE, st.binary(max_size=20), st.none() | st.integers(-1, 9))
def test_a_damaged_log_gives_a_table_or_a_refusal(damage, junk, ranks):
    text = " ".join(damage.get(at, word) for at, word in enumerate(SAMPLE))
    with contextlib.suppress(Refusal):
        document = read(decode(junk + text.encode()), ranks=ranks)
        json.dumps(document, allow_nan=False)
        assert len(table(document).rows) == len(document["rows"]) + 1 > 1
        assert findings(document)[-1][0] == "verdict"


@pytest.mark.slow
def test_report_gives_a_log_a_table_a_plot_and_files_and_leaves_its_folder_alone(tmp_path, monkeypatch):
    path = tmp_path / "saved" / "<b>node.log"
    path.parent.mkdir()
    path.write_text(log())
    monkeypatch.chdir(tmp_path)
    done = succeed(["report", path, "--json"])
    assert done.json["verdict"] == "healthy"
    assert re.search(r"all_reduce +float32 +8 .* 2 GiB +12 ms +178.96 +313.17 +right", done.stderr)
    (folder,) = (tmp_path / "outputs").iterdir()
    page = (folder / "report.html").read_text()
    assert "a healthy mi300x node" in page.partition("<svg")[2].partition("</svg>")[0]
    assert "<b>" not in page
    rows = csv.DictReader((folder / "collectives.csv").read_text().splitlines())
    assert [int(each["bytes"]) for each in rows] == list(TIMES)
    assert list(path.parent.iterdir()) == [path]

    path.write_text("Dear diary")
    refused = primus(["report", path])
    assert (refused.status, "has no rows of rccl-tests" in refused.stderr) == (2, True)


def test_figures_that_lose_their_decimals_to_the_columns_width_are_read():
    text = log("all_gather", 2, {2**30: 1050, 2**33: 7900}, product=UNNAMED)
    narrow = re.sub(r"\b1\d{3}\.\d\d\b", lambda figure: f"{float(figure[0]):.1f}", text)
    assert "1087.3 " in narrow
    assert [round(each["busbw_gb_s"], 1) for each in read(narrow)["rows"]] == [511.3, 543.7]


def test_the_last_line_of_a_list_of_ranks_tells_how_many_there_were():
    excerpt = re.sub(r"#  Rank (?!71).*\n", "", log(ranks=72, product=UNNAMED))
    assert {each["ranks"] for each in read(excerpt)["rows"]} == {72}
