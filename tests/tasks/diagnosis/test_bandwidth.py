"""From times to bandwidths and verdicts."""

import pytest

from primus.tasks.collectives.bandwidth import Timing, assess, busbw_gb_s, reference_gb_s
from primus.tasks.collectives.messages import Message
from primus.tasks.collectives.timing import Sample, timing_of
from tests.support.configs import request

MIB = 2**20
# all_reduce on 8 x MI300X, from ROCm's blog post on xGMI and RCCL: bytes, microseconds, algbw and busbw.
PUBLISHED = [
    (8, "16.61", 0.00, 0.00),
    (1024, "13.11", 0.08, 0.14),
    (65536, "13.77", 4.76, 8.33),
    (1048576, "27.42", 38.25, 66.93),
    (16777216, "148.8", 112.72, 197.26),
    (134217728, "797.4", 168.32, 294.55),
    (1073741824, "5970.6", 179.84, 314.72),
    (17179869184, "94254", 182.27, 318.98),
]


@pytest.fixture(scope="module")
def mi300x():
    return request("hw=mi300x").config.hw


def timing(op="all_reduce", size=2**30, seconds=0.006, **others):
    return Timing(op, "float32", 4, size, **{"ranks": 8, "nodes": 1, "seconds": seconds, "wrong": 0} | others)


@pytest.mark.parametrize(("size", "printed", "algbw", "busbw"), PUBLISHED)
def test_published_bandwidths_follow_from_their_sizes_and_times(size, printed, algbw, busbw):
    rounding = 0.5 / 10 ** len(printed.partition(".")[2])
    ends = [timing(size=size, seconds=(float(printed) + each) / 1e6) for each in (rounding, -rounding)]
    low, high = assess(ends, None, 0.8)["rows"]
    assert round(low["algbw_gb_s"], 2) <= algbw <= round(high["algbw_gb_s"], 2)
    assert round(low["busbw_gb_s"], 2) <= busbw <= round(high["busbw_gb_s"], 2)


def test_each_operation_has_the_bus_factor_of_rccl_tests():
    ops = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv")
    assert [busbw_gb_s(op, 4, 10**9, 0.5) for op in ops] == [3, 1.5, 1.5, 1.5, 2, 2]


def test_a_row_gives_the_tensors_that_one_rank_passes_and_gets():
    gather, scatter = assess([timing("all_gather", 3200), timing("reduce_scatter", 3200)], None, 0.8)["rows"]
    keys = ("input_shape", "input_bytes", "output_shape", "output_bytes")
    assert [gather[key] for key in keys] == [[100], 400, [800], 3200]
    assert [scatter[key] for key in keys] == [[800], 3200, [100], 400]


def test_each_iteration_counts_its_slowest_rank():
    samples = [Sample([1, 9, 1, 1, 1], 0), Sample([2, 2, 3, 4, 5], 2), Sample([1, 1, 1, 1, 1], 1)]
    found = timing_of(Message("all_reduce", "float32", 8, 3), samples, ["a", "b", "c"], 3)
    assert (found.seconds, found.p95_seconds) == (4, pytest.approx(8.2))  # of 2, 3, 4, 5 and 9
    assert (found.slowest_rank, found.slowest_host, found.wrong) == (1, "b", 3)


def test_a_steps_communication_is_each_time_by_its_calls():
    timings = [timing(seconds=0.5, calls=4, overlapped=True), timing(seconds=0.25, calls=2), timing(seconds=7)]
    document = assess(timings, None, 0.8)
    assert (document["communication_seconds"], document["blocking_seconds"]) == (2.5, 0.5)


def test_the_reference_holds_only_for_large_messages_over_one_whole_node(mi300x):
    assert reference_gb_s(mi300x, "all_reduce", 8, 1, 128 * MIB) == 295
    assert reference_gb_s(mi300x, "all_gather", 8, 1, 256 * MIB) == 295
    assert reference_gb_s(mi300x, "all_reduce", 8, 1, 4096 * MIB) == pytest.approx(317)
    others = [("all_reduce", 4, 1, 2**30), ("all_reduce", 8, 2, 2**30), ("send_recv", 8, 1, 2**30)]
    assert [reference_gb_s(mi300x, *each) for each in [*others, ("all_reduce", 8, 1, MIB)]] == [None] * 4


def test_wrong_values_outrank_any_speed(mi300x):
    verdicts = [assess([timing(), each], mi300x, 0.8)["verdict"] for each in (timing(), timing(seconds=0.008))]
    assert verdicts == ["healthy", "slow"]
    assert assess([timing(seconds=0.008), timing(wrong=1)], mi300x, 0.8)["verdict"] == "wrong"
