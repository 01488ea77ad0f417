"""Ordinary accidents cost no finished work, and one spoilt run hides no other."""

import json
import os
import random
import shutil
import signal
import time

import pytest

from primus.runs import checkpoints
from primus.runs.folder import RunFolder
from primus.runs.retention import prune
from tests.support.command import (
    metrics,
    primus,
    processes_of,
    result,
    sabotage,
    snapshot,
    start,
    succeed,
    wait_until,
)

pytestmark = pytest.mark.slow
DAMAGE = {
    "cut": lambda file, chance=random: os.truncate(file, int(file.stat().st_size * chance.uniform(0, 0.9))),
    "deleted": lambda file, chance=None: file.unlink(),
    "zeroed": lambda file, chance=None: file.write_bytes(bytes(file.stat().st_size)),
}


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def append(file, text):
    file.write_text(file.read_text() + text)


def test_a_sweep_survives_an_edited_config_a_second_start_and_a_new_name(line, fresh_ranks, tmp_path):
    """The accidents must happen while a rank starts, and a forked rank would start too soon."""
    command, before, after = f"-m {line} seed=1,2 run.dir={tmp_path / 'sw'}", tmp_path / "sw", tmp_path / "renamed"
    launcher = start(command)
    wait_until(lambda: processes_of(before / "0"))
    assert "Another job is running" in primus(command).stderr
    wait_until(lambda: metrics(before / "0"), pause=0.002)
    before.rename(after)
    wait_until(lambda: processes_of(after / "1"))
    append(after / "0" / "config.yaml", "note: x\n")
    said = launcher.communicate()[0]
    assert (launcher.returncode, "note is not a key" in " ".join(said.split())) == (0, True), said
    assert [saved(after / number) for number in "01"] == [["step-2", "step-4", "step-6"]] * 2
    assert not before.exists()


@pytest.mark.parametrize(
    "change",
    [
        "data.tokenizer={inputs}/other",
        "data.tokenizer=bytes",
        "data.path={tmp_path}/longer.txt",
    ],
)
def test_a_resume_on_other_tokens_is_refused_and_leaves_the_folder_as_it_was(change, run, sweep, inputs, tmp_path):
    (tmp_path / "longer.txt").write_text((inputs / "book.txt").read_text() + " The end.")
    for folder in (run, sweep):
        before = snapshot(folder)
        change = change.format(inputs=inputs, tmp_path=tmp_path)
        done = primus(f"resume {folder} train.steps=8 {change}")
        assert (done.status, snapshot(folder)) == (2, before)
        assert "not those that the checkpoint was trained on" in done.stderr


def test_another_tokenizer_is_refused_before_slurm_is_asked(run, inputs):
    done = primus(f"resume {run} train.steps=8 data.tokenizer={inputs / 'other'} launcher=slurm dry_run=true")
    assert "not those that the checkpoint was trained on" in done.stderr


def test_what_only_the_ranks_can_refuse_leaves_the_run_its_config(run, inputs, monkeypatch):
    monkeypatch.setattr("primus.data.text.LocalText.check_unchanged", lambda *arguments: None)
    assert primus(f"resume {run} train.steps=8 data.tokenizer={inputs / 'other'}").status == 1
    assert "not those that the checkpoint was trained on" in result(run)["reason"]
    stored = RunFolder(run).read_config()
    assert (stored.data.tokenizer, stored.train.steps) == (str(inputs / "ours"), 6)


def test_a_checkpoint_exports_by_itself_with_the_tokenizer_that_it_was_trained_with(
    run, inputs, tmp_path, exporting_here
):
    shutil.copytree(run / "checkpoints" / "step-4", tmp_path / "alone" / "checkpoints" / "step-4")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(str(inputs / "ours"), str(inputs / "other")))
    for folder in (run, tmp_path / "alone"):
        succeed(f"export {folder} --to {folder / 'out'}")
        exported, trained = (
            json.loads((each / "tokenizer.json").read_text()) for each in (folder / "out", inputs / "ours")
        )
        assert exported["model"] == trained["model"]


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_lost_result_is_rebuilt_with_a_note(damage, run, monkeypatch):
    expected = result(run)
    DAMAGE[damage](run / "result.json")
    monkeypatch.chdir(run.parents[1])
    assert "is rebuilt" in succeed("status").stdout
    assert "already complete" in succeed(f"resume {run}").stdout
    for key in ("status", "steps_done", "final_loss", "run_id", "tokens_per_second_per_device", "tflops_per_device"):
        assert result(run)[key] == expected[key]


def test_a_run_that_cannot_be_read_hides_no_other(sweep):
    (sweep / "0" / "result.json").write_text('{"format_version": 99}')
    assert [each["status"] for each in succeed(f"status {sweep} --json").json] == ["unreadable", "completed"]
    assert [each["steps_done"] for each in succeed(f"report {sweep} --json").json] == [0, 6]
    assert "newer Primus" in primus(f"resume {sweep}").stderr


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_sweep_whose_list_is_lost_still_knows_its_points(damage, sweep, line):
    points = json.loads((sweep / "sweep.json").read_text())
    DAMAGE[damage](sweep / "sweep.json")
    done = succeed(f"-m {line} seed=2 run.dir={sweep} format=json")
    assert [each["run_dir"] for each in done.json] == [str(sweep / "1")]
    assert json.loads((sweep / "sweep.json").read_text()) == points


def test_a_copy_goes_on_as_a_run_of_its_own_and_its_report_shows_what_each_resume_changed(run, finished_sweep):
    archive = shutil.move(run / "checkpoints" / "step-2", run.parent / "archive")
    (run / "checkpoints" / "step-2").symlink_to(archive)
    (run / "checkpoints" / "step-4" / "notes.txt").write_text("my best so far")
    DAMAGE["cut"](run / "config.yaml")
    before = snapshot(archive)

    done = succeed(f"resume {run} train.steps=8 optimizer.lr=0.001 precision.dtype=bfloat16 checkpoint.keep=2")
    assert "config.yaml is missing or damaged" in done.stderr
    assert saved(run) == ["files-from-step-4", "step-6", "step-8"]
    assert snapshot(archive) == before
    assert result(run)["run_id"] != result(finished_sweep / "0")["run_id"]
    assert {"step": 7, "key": "optimizer.lr", "old": 0.003, "new": 0.001} in result(run)["changes"]

    shutil.copytree(finished_sweep / "0", run.parent / "unchanged")
    shutil.rmtree(archive)
    rows = succeed(f"report {run.parent} --json").json
    assert [row["optimizer.lr"] for row in rows] == ["0.003 -> 0.001", "0.003"]
    assert "from step 7: precision.dtype float32 -&gt; bfloat16" in (run.parent / "report.html").read_text()


def test_a_moved_run_is_the_original_and_a_copied_one_is_not(finished_sweep, tmp_path):
    original = finished_sweep / "1"
    copy = shutil.copytree(original, tmp_path / "copy")
    moved = original.rename(tmp_path / "moved")
    try:
        assert (RunFolder(moved).copied_from(), RunFolder(copy).copied_from()) == (None, original)
    finally:
        moved.rename(original)


def test_a_checkpoint_is_not_retired_while_it_is_exported(run, tmp_path, exporting_here):
    folder = RunFolder(run)

    def save(step):
        checkpoints.draft_dir(folder, step).mkdir()
        checkpoints.publish(folder, step, {})
        prune(folder, step, keep=1)

    exporting_here.append(lambda: save(8))
    assert "Exported step 6" in succeed(f"export {run} --to {tmp_path / 'out'}").stdout
    assert saved(run) == ["step-6", "step-8"]
    save(10)
    assert saved(run) == ["step-10"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_export_that_is_ended_leaves_no_partial_copy(number, run, fresh_ranks, tmp_path, request):
    """A forked export could be done before the signal came."""
    exporter = start(f"export {run} --to {tmp_path / 'to' / 'out'}")
    wait_until(lambda: processes_of(run)[1:])
    exporter.send_signal(number)
    assert exporter.wait() == -number
    wait_until(lambda: not processes_of(run), seconds=2)
    if number == signal.SIGKILL:
        request.getfixturevalue("exporting_here")
        succeed(f"export {run} --to {tmp_path / 'to' / 'out'}")
    assert [path.name for path in (tmp_path / "to").iterdir()] == ["out"] * (number == signal.SIGKILL)


def test_a_nan_keeps_the_save_in_flight(line, tmp_path):
    slow_disk = "import primus.runs.checkpoints as c; p = c.publish; "
    slow_disk += "c.publish = lambda *a, **k: (time.sleep(1), p(*a, **k))"
    nan = "[each.data.fill_(float('nan')) for each in self.model_parts[0].parameters()]"
    code = f"exec({slow_disk!r}, globals()) if self.step == 2 else {nan}"
    fault = sabotage(tmp_path, rank=0, step="2 or os.environ['RANK'] == '0' and self.step == 3", code=code)
    done = primus(f"{line} gpus_per_node=2 {fault} run.dir={tmp_path / 'run'}")
    assert "diverged at step 3" in done.stderr
    assert saved(tmp_path / "run") == ["step-2"]


@pytest.mark.thorough
def test_a_run_whose_folder_is_removed_says_so(line, tmp_path):
    launcher = start(f"{line} train.steps=100000 checkpoint.every=0 run.dir={tmp_path / 'run'}")
    wait_until(lambda: metrics(tmp_path / "run"))
    wait_until(lambda: shutil.rmtree(tmp_path / "run", ignore_errors=True) or not (tmp_path / "run").exists())
    assert launcher.wait() == 1
    assert "was removed, or moved to another file system" in launcher.stdout.read()


class Accidents:
    """The accidents that can happen to a run or a sweep, as one method each."""

    def __init__(self, root, inputs, seed):
        self.root, self.inputs, self.chance = root, inputs, random.Random(seed)
        self.spoilt = set()

    def runs(self):
        return [self.root / "0", self.root / "1"] if "sweep" in self.root.name else [self.root]

    def whole(self):
        """The files of each checkpoint that no accident has touched, by the run's number and the step."""
        found = {(at, each.name): each for at, run in enumerate(self.runs()) for each in run.glob("checkpoints/step-*")}
        return {
            key: {file.relative_to(folder): content for file, content in snapshot(folder).items()}
            for key, folder in found.items()
            if key not in self.spoilt
        }

    def damage_a_file(self):
        files = sorted(file for file in self.root.rglob("*") if file.is_file() and file.stat().st_size)
        in_checkpoints = self.chance.random() < 0.3
        file = self.chance.choice([each for each in files if ("checkpoints" in each.parts) == in_checkpoints] or files)
        for number, run in enumerate(self.runs()):
            if file.is_relative_to(run / "checkpoints"):
                self.spoilt.add((number, file.relative_to(run / "checkpoints").parts[0]))
        self.chance.choice(list(DAMAGE.values()))(file, self.chance)

    def copy(self):
        self.root = shutil.copytree(self.root, self.root.with_name(f"{self.root.name}-copy"))

    def move(self):
        self.root = self.root.rename(f"{self.root}-moved")

    def refused_command(self):
        wrong = ["model.n_layers=5", "train.seq_len=16", f"data.tokenizer={self.inputs / 'other'}", "sede=1"]
        before, change = snapshot(self.root), self.chance.choice(wrong if not self.spoilt else wrong[-1:])
        assert primus(f"resume {self.root} train.steps=50 {change}").status == 2
        assert snapshot(self.root) == before

    def kill_a_resume(self):
        run = self.chance.choice(self.runs())
        taken = steps_logged(run)
        launcher = start(f"resume {run} train.steps=100000 checkpoint.keep=10000")
        wait_until(lambda: launcher.poll() is not None or steps_logged(run) > max(taken, 8), pause=0.002)
        time.sleep(self.chance.uniform(0, 0.1))
        launcher.kill()
        launcher.wait()
        wait_until(lambda: not processes_of(run), seconds=10)


def steps_logged(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


WITH_A_KILL = [20, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(21, 25))]


@pytest.mark.parametrize("seed", [*range(20), *WITH_A_KILL])
def test_after_any_accidents_every_whole_checkpoint_is_there_and_exports(
    seed, run, sweep, inputs, tmp_path, exporting_here
):
    accidents = Accidents(sweep if seed % 2 else run, inputs, seed)
    kinds = [accidents.damage_a_file] * 4 + [accidents.copy, accidents.move, accidents.refused_command]
    chosen = accidents.chance.choices(kinds, k=8)
    if seed >= 20:
        chosen.insert(accidents.chance.randrange(8), accidents.kill_a_resume)
    for accident in chosen:
        before = accidents.whole()
        accident()
        after = accidents.whole()
        assert all(after.get(key) == files for key, files in before.items() if key not in accidents.spoilt), accident
        assert len(succeed(f"status {accidents.root} --json").json) == len(accidents.runs())

    assert len(succeed(f"report {accidents.root} --json").json) == len(accidents.runs())
    for number, name in sorted(accidents.whole())[:6]:
        out = tmp_path / f"export-{number}-{name}"
        succeed(f"export {accidents.runs()[number]} --step {name.removeprefix('step-')} --to {out}")
        assert {"config.json", "model.safetensors", "tokenizer.json"} <= {file.name for file in out.iterdir()}
