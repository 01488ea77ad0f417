"""Which messages are timed, what is refused, and the commands of a dry run."""

import contextlib
import os
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from primus.errors import Refusal
from primus.reports.comparison import readable_bytes
from primus.tasks.collectives import split
from primus.tasks.collectives.messages import Message, messages_of, parse_spans
from tests.support.command import ROOT, primus, succeed
from tests.support.configs import plan, resolved

TWO = "task=collectives gpus_per_node=2"
LARGE = "task=collectives model=llama3_70b hw=mi300x dry_run=true"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def commands(line):
    script = succeed(f"{line} format=json").json["test_script"]
    return [shlex.split(each) for each in script.splitlines() if "_perf" in each]


def flag(command, name):
    return command[command.index(name) + 1]


def test_sizes_are_read_as_rccl_tests_read_them():
    assert parse_spans("1K..1G") == [(1024, 2**30)]
    assert parse_spans(["8", "1.5 MiB", "64kb,2T"]) == [(size, size) for size in (8, 3 * 2**19, 65536, 2**41)]
    assert list(map(readable_bytes, (8, 1023, 1024, 1711308800))) == ["8 B", "1023 B", "1 KiB", "1.594 GiB"]


@SEEDED
@given(st.text() | st.text("0123456789.,KMGTiB -e_²") | st.lists(st.text("019.K", max_size=6)))
def test_any_text_gives_rising_sizes_or_a_refusal(value):
    with contextlib.suppress(Refusal):
        spans = parse_spans(value)
        assert spans
        assert all(1 <= first <= last for first, last in spans)


def test_a_sweep_times_every_operation_over_all_ranks_in_whole_shards():
    messages = messages_of(resolved("task=collectives gpus_per_node=3 collectives.sizes=1K..5K"))
    sizes = {each.op: [other.bytes for other in messages if other.op == each.op] for each in messages}
    assert sizes["broadcast"] == sizes["all_reduce"] == sizes["send_recv"] == [1024, 2048, 4096]
    assert sizes["all_gather"] == sizes["reduce_scatter"] == sizes["all_to_all"] == [1020, 2040, 4092]
    assert {each.ranks for each in messages} == {3}


def test_an_operation_that_the_run_never_sends_can_still_be_asked_for():
    found = plan(f"{TWO} collectives.ops=[reduce_scatter,broadcast]")
    *scatters, broadcast = messages_of(found.config)
    assert {each.op for each in scatters} == {"reduce_scatter"}
    assert (broadcast.op, broadcast.calls) == ("broadcast", 0)
    assert "sends no broadcast" in found.notes[0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("task=collectives", "gpus_per_node=2 or more"),
        (f"{TWO} collectives.sizes=1G..1K", "Use 1K..1G"),
        (f"{TWO} collectives.sizes=lots", "such as 64M"),
        (f"{TWO} collectives.ops=all_gathr", "Did you mean all_gather?"),
        (f"{TWO} collectives.dtype=uint8", "goes with collectives.sizes"),
        (f"{TWO} collectives.sizes=1K..64T", "there is room for"),
        ("task=preflight preflight.fail_share=0.9", "preflight.slow_share=0.8"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_is_made(line, words, tmp_path):
    done = primus(f"{line} hw=cpu run.dir={tmp_path}/run")
    assert (done.status, list(tmp_path.iterdir())) == (2, [])
    assert words in done.stderr


def test_the_sizes_that_a_refusal_suggests_do_fit():
    small = f"{TWO} hw.memory_gib=2"
    with pytest.raises(Refusal, match=r"Use collectives\.sizes=1K\.\.256M\."):
        resolved(f"{small} collectives.sizes=512M")  # three buffers of it, beside half a GiB of Python
    assert max(each.bytes for each in messages_of(resolved(f"{small} collectives.sizes=1K..256M"))) == 2**28


def test_a_70b_block_is_gathered_whole_in_bf16_and_exchanged_in_bf16_or_reduced_in_float32():
    def found(line):
        return {(each[5], flag(each, "-b"), flag(each, "-e"), flag(each, "-d")) for each in commands(line)}

    assert ("./build/all_gather_perf", "1711308800", "1711308800", "bfloat16") in (usual := found(LARGE))
    assert ("./build/alltoall_perf", "1711308800", "1711308800", "bfloat16") in usual
    by_fsdp = found(f"{LARGE} kernels.reduce_scatter=fsdp")
    assert ("./build/reduce_scatter_perf", "3422617600", "3422617600", "float") in by_fsdp


def test_fp8_weights_are_gathered_as_bytes():
    in_bytes = [each for each in commands(f"{LARGE} precision=fp8 precision.all_gather=true") if "uint8" in each]
    assert [int(flag(each, "-b")) for each in in_bytes] == [1711308800 // 2 + 2 * 8192]  # the two norms stay in BF16


@pytest.mark.parametrize(
    ("world", "ranks", "stride"), [(8, 8, 1), (16, 4, 1), (16, 2, 8), (24, 3, 8), (32, 4, 2), (24, 2, 4), (24, 3, 4)]
)
def test_the_split_variable_makes_the_runs_own_groups(world, ranks, stride):
    started, variable = split(Message("all_gather", "float32", 48, ranks, stride), world)
    how, number = (variable or "MOD 1").split()
    colour = {"DIV": int.__floordiv__, "MOD": int.__mod__, "OR": int.__or__}[how]
    groups = {}
    for rank in range(started):
        groups.setdefault(colour(rank, int(number, 0)), []).append(rank)
    assert groups[colour(0, int(number, 0))] == list(range(0, ranks * stride, stride))
    assert list(groups.values()) == Message("all_gather", "float32", 48, ranks, stride).groups(started)
    assert started == (12 if (ranks, stride) == (3, 4) else world)


def test_many_nodes_get_srun_with_the_jobs_options_or_mpirun_with_the_variables():
    line = f"{LARGE} nodes=4 collectives.sizes=1K..1G collectives.ops=all_to_all"
    (srun,) = commands(f"{line} launcher=slurm launcher.partition=gpu launcher.exclude=n[3-4]")
    assert {"srun", "--nodes=4", "--ntasks=32", "--partition=gpu", "--exclude=n[3-4]", "--mpi=pmix"} <= set(srun)
    assert (flag(srun, "-b"), flag(srun, "-e"), flag(srun, "-f")) == ("1024", "1073741824", "2")
    (mpirun,) = commands(line)
    assert (flag(mpirun, "-np"), flag(mpirun, "-x")) == ("32", "HSA_NO_SCRATCH_RECLAIM")
    assert succeed(f"{line} hw=h100 format=json").json["test_suite"] == "nccl-tests"


def test_the_script_can_be_pasted_into_a_shell_and_holds_no_secret(tmp_path, monkeypatch):
    odd = "a 'b' $(touch x); c"
    monkeypatch.setenv("NCCL_PLUGIN_TOKEN", "only-in-the-shell")
    typed = [*LARGE.split(), "parallelism.tp=2", f"+env.ODD={odd}", f"collectives.tests_dir={odd}", "format=json"]
    done = succeed(typed)
    assert "only-in-the-shell" not in done.text
    stand_in = 'mpirun() { echo "$ODD|$HSA_NO_SCRATCH_RECLAIM|$NCCL_TESTS_SPLIT|$5"; }\n'
    script = stand_in + done.json["test_script"]
    lines = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert {f"{odd}|1|{groups}|./{odd}/all_gather_perf" for groups in ("MOD 2", "DIV 2")} <= set(lines.splitlines())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_dry_run_needs_no_torch_and_writes_nothing(tmp_path):
    code = f"import sys; sys.modules['torch'] = None; from primus.cli.main import main; sys.exit(main({LARGE.split()}))"
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "all_gather_perf -b 1711308800" in done.stdout
    assert list(tmp_path.iterdir()) == []
