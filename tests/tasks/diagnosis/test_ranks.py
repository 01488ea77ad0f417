"""Real messages between real ranks."""

import datetime
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from primus.tasks.collectives import timing
from primus.tasks.collectives.messages import PROGRAMS, Message, messages_of
from primus.tasks.collectives.timing import Buffers
from tests.plan.tracker import StepTracker, track
from tests.support.configs import SMALL, resolved
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
FSDP = {"fp32": "precision=fp32", "bf16": "precision=bf16 train.grad_accum=2", "fp8": "precision=fp8"}
DTYPES = ("float32", "bfloat16", "uint8")
FAULTS = ("one value", "nothing sent", "shifted", "only at the end")


def gathered(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def measure(message):
    timer = timing.Timer(torch.device("cpu"), dist.barrier, datetime.timedelta(minutes=5))
    return timer.measure(message, message.groups(dist.get_world_size()), 1, 2)


def trained_and_timed(line):
    trained = track(resolved(line))["messages"]
    timed = []
    for message in messages_of(resolved(f"{line} task=collectives")):
        with StepTracker() as tracker:
            measure(message)
        timed += list(set(tracker.messages)) * message.calls
    return {"trained": trained, "timed": timed}


def wrong_values(case):
    op, dtype, ranks, stride, fault = case
    stock, made = timing._call, []

    def faulty(op, buffers, *others):
        call = stock(op, buffers, *others)

        def damaged():
            made.append(None if fault == "nothing sent" else call())
            if dist.get_rank() != 1:
                return
            if fault == "shifted":
                buffers.output.copy_(buffers.output.roll(len(buffers.output) // ranks))
            elif fault == "one value" or (fault == "only at the end" and len(made) > 1):
                buffers.output[-1] = float("nan")

        return damaged

    with mock.patch.object(timing, "_call", faulty):
        return gathered(measure(Message(op, dtype, 3000 * ranks, ranks, stride)).wrong)


@pytest.fixture(scope="module")
def steps():
    cases = {name: f"{SMALL} gpus_per_node=2 {line}" for name, line in FSDP.items()}
    return on_ranks(2, trained_and_timed, cases)


@pytest.fixture(scope="module")
def wrong():
    cases = {f"{op} {dtype}": (op, dtype, 4, 1, None) for op in PROGRAMS for dtype in DTYPES}
    cases |= {f"{op} {stride} apart": (op, "float32", 2, stride, None) for op in PROGRAMS for stride in (1, 2)}
    cases |= {f"{op} {fault}": (op, "bfloat16", 4, 1, fault) for op in PROGRAMS for fault in FAULTS}
    return on_ranks(4, wrong_values, cases)


@pytest.mark.parametrize("name", FSDP)
def test_the_benchmark_sends_the_very_messages_of_a_real_fsdp_step(steps, name):
    def counted(messages):
        return Counter(tuple(each) for each in messages if each[0] in ("all_gather", "reduce_scatter"))

    assert len(counted(steps[name]["trained"])) == 6  # the embedding, a block and the output layer, each way
    assert counted(steps[name]["timed"]) == counted(steps[name]["trained"])


@pytest.mark.parametrize("op", PROGRAMS)
def test_every_operation_comes_out_right_in_every_type_and_group(wrong, op):
    for case in (*DTYPES, "1 apart", "2 apart"):
        assert wrong[f"{op} {case}"] == [0, 0, 0, 0], case


@pytest.mark.parametrize("op", PROGRAMS)
def test_a_corrupted_result_is_caught_on_the_rank_that_got_it(wrong, op):
    assert wrong[f"{op} one value"] == wrong[f"{op} only at the end"] == [0, 1, 0, 0]
    assert wrong[f"{op} nothing sent"][1] > 2000
    assert [count > 2000 for count in wrong[f"{op} shifted"]] == [False, True, False, False]


@pytest.mark.parametrize("dtype", ["bfloat16", "uint8"])
def test_a_sum_over_hundreds_of_ranks_is_exact_and_needs_every_one_of_them(dtype):
    message, members = Message("all_reduce", dtype, 1100, 300), range(300)
    ranks = [Buffers(message, members, rank, torch.device("cpu")) for rank in members]
    for each in ranks:
        each.reset()
    for each in ranks[1:-1]:
        ranks[0].output += each.input
    assert ranks[0].count_wrong() > 0
    ranks[0].output += ranks[-1].input
    assert ranks[0].count_wrong() == 0
