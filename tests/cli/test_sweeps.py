"""Sweeps on this machine, and the verbs that look at them."""

import csv
import shutil
from html.parser import HTMLParser

import pytest

from primus.config.groups import Catalog
from primus.config.sweeps import sweep_files, sweep_points
from primus.runs.sweep import number_points
from tests.support.command import metrics, primus, result, start, succeed, wait_until
from tests.support.configs import TOY

NAME = "=1+1 <script>$x^$</script>"


@pytest.mark.parametrize("name", sweep_files(Catalog()))
def test_every_point_of_a_shipped_sweep_composes_and_resolves(name):
    hw = "" if name in ("amd", "demo") else "hw=mi355x"
    points = succeed(f"-m sweep={name} {hw} dry_run=true format=json").json
    assert len(points) >= (2 if name == "wan" else 3)
    assert all("config" in point for point in points)
    if name == "amd":
        assert len({point["config"]["recipe"] for point in points} - {None}) == 10


def test_points_that_differ_only_in_their_launcher_keep_their_numbers():
    wanted = [["seed=1", "launcher.partition=a"], ["seed=1", "launcher.partition=b"]]
    points, numbers = number_points([], wanted)
    assert number_points(points, wanted) == (points, numbers) == ([["seed=1"], ["seed=1"]], [0, 1])


def test_the_command_line_narrows_a_sweep_file():
    assert len(sweep_points(["sweep=amd", "hw=mi300x"], Catalog())) == 5


@pytest.mark.parametrize("content", ["override:\n  - seed=1\n", "points: 3\n", "points:\n  - sede=1\n", ""])
def test_a_bad_sweep_file_is_named(content, tmp_path):
    (tmp_path / "mine.yaml").write_text(content)
    done = primus(f"-m sweep={tmp_path / 'mine.yaml'}")
    assert done.status == 2
    assert "mine.yaml" in done.stderr


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs") / "sweep"
    line = [*f"-m hw=cpu {TOY} run.dir={folder} format=json".split(), f"+env.NOTE={NAME},plain"]
    (folder.parent / "points.yaml").write_text("points:\n  - optimizer.lr=1e30\n  - parallelism.tp=3\n  - seed=1\n")
    first = primus([*line[:-1], f"+env.NOTE={NAME}", f"sweep={folder.parent / 'points.yaml'}"])
    before = metrics(folder / "2")
    second = primus([*line, "seed=1"])
    return folder, first, second, before


@pytest.mark.slow
def test_a_failing_or_impossible_point_does_not_stop_the_others(sweep):
    _, first, _, _ = sweep
    assert first.status == 1
    assert [each["status"] for each in first.json] == ["failed", "skipped", "completed"]
    assert "does not divide" in first.json[1]["reason"]


@pytest.mark.slow
def test_a_sweep_repeated_with_a_value_added_runs_only_the_new_point(sweep):
    folder, _, second, before = sweep
    assert second.status == 0
    assert [each["run_dir"] for each in second.json] == [str(folder / "2"), str(folder / "3")]
    assert metrics(folder / "2") == before
    assert "group: sweep" in (folder / "3" / "config.yaml").read_text()


@pytest.mark.slow
def test_a_point_is_known_by_what_decides_its_figures_however_that_is_typed(sweep, tmp_path):
    folder = shutil.copytree(sweep[0], tmp_path / "sweep")
    (tmp_path / "mine.yaml").write_text("seed: 1\noptimizer: {beta1: 9e-1}\n")
    for same in ("seed=1 train.timeout_seconds=3600 checkpoint.keep=5", f"+experiment={tmp_path}/mine.yaml"):
        done = succeed(f"-m hw=cpu {TOY} +env.NOTE=plain {same} run.dir={folder}")
        assert "0 to run, 0 skipped, 1 done" in done.stdout
    assert not (folder / "4").exists()


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["optimizer: {lr: 3e-2}", "model: {vocab_size: 600}"])
def test_a_finished_point_is_not_shown_as_done_once_its_config_file_has_changed(sweep, tmp_path, monkeypatch, edit):
    folder = shutil.copytree(sweep[0], tmp_path / "sweep")
    (tmp_path / "site.yaml").write_text(edit)
    monkeypatch.setenv("PRIMUS_SITE", str(tmp_path / "site.yaml"))
    done = primus(f"-m hw=cpu {TOY} +env.NOTE=plain seed=1,5 run.dir={folder}")
    assert (done.status, "holds a different run" in done.stderr, (folder / "4").exists()) == (2, True, False)


@pytest.mark.slow
def test_a_report_compares_what_differed_and_keeps_text_as_text(sweep):
    folder = sweep[0]
    shown = succeed(f"report {folder}").stdout
    assert shown.split()[:2] == ["run", "status"]
    rows = list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))
    assert [row["env.NOTE"] for row in rows] == [f"'{NAME}"] * 3 + ["plain"]
    assert float(rows[3]["final_loss"]) == result(folder / "3")["final_loss"]
    assert "model" not in rows[0]

    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda tag, attributes: tags.append((tag, dict(attributes))), texts.append
    page.feed((folder / "report.html").read_text())
    assert NAME in texts
    assert [tag for tag, _ in tags if tag in ("svg", "script", "link", "img")] == [*["svg"] * 3, "script"]
    assert not [attributes for _, attributes in tags if "src" in attributes]


@pytest.mark.slow
def test_bare_status_lists_the_runs_in_outputs(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no runs" in succeed("status").stdout
    shutil.copytree(sweep[0], tmp_path / "outputs" / "last-week" / "moved")
    assert sorted(line.split()[0] for line in succeed("status").stdout.splitlines()[1:]) == [
        f"outputs/last-week/moved/{number}" for number in range(4)
    ]


@pytest.mark.slow
def test_cancel_stops_the_running_point_and_those_to_come(tmp_path):
    launcher = start(f"-m hw=cpu {TOY} train.steps=100000 seed=1,2 run.dir={tmp_path}")
    wait_until(lambda: metrics(tmp_path / "0"))
    assert [each["status"] for each in succeed(f"status {tmp_path} --json").json] == ["running", "submitted"]
    succeed(f"cancel {tmp_path}")
    assert launcher.wait() == 1
    assert [result(tmp_path / number)["status"] for number in "01"] == ["stopped", "stopped"]
    assert (tmp_path / "0" / "checkpoints" / f"step-{len(metrics(tmp_path / '0'))}").is_dir()
    assert not metrics(tmp_path / "1")
