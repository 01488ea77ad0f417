"""Both tasks from the command line, on this machine."""

import csv
import json
import signal

import pytest

from primus.hardware.detect import local_gpus
from tests.support.command import primus, result, start, succeed, wait_until
from tests.support.softgpu import machine
from tests.tasks.diagnosis.faults import FORGIVING, WRONG_SUMS, with_fault

pytestmark = pytest.mark.slow
QUICK = "task=collectives hw=cpu gpus_per_node=2 collectives.iterations=3 collectives.warmup=1"


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Runs a sweep whose second point gets wrong sums on rank 1, and whose third has one rank."""
    root, hooks = tmp_path_factory.mktemp("sweep"), tmp_path_factory.mktemp("hooks")
    (hooks / "points.yaml").write_text("points: [parallelism=fsdp, parallelism=ddp, gpus_per_node=1]")
    fault = with_fault(hooks, "env['RANK'] == '1'", WRONG_SUMS)
    line = f"-m sweep={hooks}/points.yaml {QUICK.replace('gpus_per_node=2', 'hw.gpus=2')} {fault} run.dir={root}"
    return root, primus(f"{line} format=json")


def test_results_are_printed_once_and_saved_as_csv_and_json(sweep):
    root, done = sweep
    document = json.loads((root / "0" / "collectives.json").read_text())
    assert document == done.json[0]["diagnostics"] == result(root / "0")["diagnostics"]
    assert done.stderr.count("block weights") == 1
    rows = read_csv(root / "0" / "collectives.csv")
    assert [each["op"] for each in rows] == ["all_gather", "reduce_scatter"] * 3
    assert {(each["correct"], each["ranks"]) for each in rows} == {("True", "2")}
    step = sum(int(each["calls"]) * float(each["seconds"]) for each in rows)
    assert document["communication_seconds"] == pytest.approx(step)


def test_a_corrupted_result_fails_the_run(sweep):
    _, done = sweep
    assert (done.status, [each["status"] for each in done.json]) == (1, ["completed", "failed", "skipped"])
    assert "came out wrong, first the all_reduce" in done.json[1]["reason"]
    assert [each["wrong"] for each in done.json[1]["diagnostics"]["rows"]] == [1]


def test_status_and_report_show_verdicts_and_bandwidth_in_place_of_steps(sweep):
    root, _ = sweep
    headings, _, failed, _ = succeed(["status", root]).stdout.splitlines()
    assert ("verdict" in headings, "steps" in headings, " wrong " in failed) == (True, False, True)
    rows = succeed(["report", root, "--json"]).json
    assert [(each["verdict"], bool(each["peak_busbw_gb_s"])) for each in rows[:2]] == [(None, True), ("wrong", True)]
    assert [each["run"] for each in read_csv(root / "collectives.csv")] == ["0"] * 6 + ["1"]
    assert (root / "report.html").read_text().count("<svg") == 3  # one for each operation
    assert "block gradients" in succeed(["report", root / "0"]).stdout
    assert (root / "0" / "report.html").read_text().count("<svg") == 1


def test_an_interrupted_benchmark_keeps_its_rows_and_resume_starts_it_again(tmp_path):
    folder = tmp_path / "run"
    held = f"while not __import__('glob').glob('{folder}/logs/stop.json'): time.sleep(0.05)"
    hook = f"stock = dist.broadcast\ndef broadcast(*args, **named):\n    {held}\n    stock(*args, **named)\n"
    fault = with_fault(tmp_path, "'RESUMED' not in env", hook + "dist.broadcast = broadcast")
    line = f"{QUICK} collectives.sizes=1K collectives.ops=all_gather,broadcast,send_recv {fault} run.dir={folder}"
    launcher = start(line)
    wait_until((folder / "collectives.json").exists)
    launcher.send_signal(signal.SIGINT)
    said = launcher.communicate()[0]
    stopped = result(folder)
    assert (launcher.returncode, stopped["status"]) == (1, "stopped"), said
    assert stopped["diagnostics"]["explanation"] == "it has not finished."
    assert 1 <= len(stopped["diagnostics"]["rows"]) < 3

    again = succeed(["resume", folder, "+env.RESUMED=1", "format=json"]).json
    assert [each["op"] for each in again["diagnostics"]["rows"]] == ["all_gather", "broadcast", "send_recv"]


def test_preflight_fails_on_a_wrong_all_reduce_and_its_report_has_the_fix(tmp_path):
    fault = with_fault(tmp_path, "env['RANK'] == '1'", WRONG_SUMS)
    done = primus(f"task=preflight hw=cpu gpus_per_node=2 {FORGIVING} {fault} run.dir={tmp_path}/run")
    assert done.status == 1, done.text
    checks = read_csv(tmp_path / "run" / "preflight.csv")
    assert [each["name"] for each in checks if each["status"] == "fail"] == ["all_reduce"]
    assert "launcher.exclude" not in done.text
    succeed(["report", tmp_path / "run"])
    assert "Do not train there" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.gpu
def test_on_gpus_preflight_passes(hollow_if_software, tmp_path):
    """Its GEMMs would take a software GPU minutes. A hollow one skips them, and has no values to add to another's."""
    line = f"task=preflight {FORGIVING} {'gpus_per_node=1' * machine.is_in_use()} run.dir={tmp_path} format=json"
    checks = succeed(line).json["diagnostics"]["checks"]
    assert {each["status"] for each in checks if each["name"] in ("GPUs", "torch", "matmul")} == {"pass"}


@pytest.mark.gpu
def test_on_gpus_every_collective_is_right(tmp_path):
    if len(local_gpus()) < 2:
        pytest.skip("needs two GPUs")
    timed = succeed(f"task=collectives collectives.sizes=[1K,4M] run.dir={tmp_path} format=json").json
    assert [each["correct"] for each in timed["diagnostics"]["rows"]] == [True] * 12
