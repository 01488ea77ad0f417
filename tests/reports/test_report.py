"""What a report shows of many runs, and its verdict against a baseline."""

import json
import os
import random
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml

from primus.config.convert import updated
from primus.reports import pairing
from primus.reports.baseline import judge
from primus.reports.comparison import compare
from primus.reports.findings import Tolerance
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from tests.support.command import metrics, primus, result, sabotage, snapshot, succeed
from tests.support.forked_ranks import python_path

pytestmark = pytest.mark.slow
SPEED = "tokens_per_second_per_device"


def rewrite(folder, change):
    lines = [line | change(line) for line in metrics(folder)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def amend(folder, **changes):
    (folder / "result.json").write_text(json.dumps(result(folder) | changes))


def configure(folder, **sections):
    tree = yaml.safe_load((folder / "config.yaml").read_text())
    changed = {name: tree.get(name, {}) | each if isinstance(each, dict) else each for name, each in sections.items()}
    (folder / "config.yaml").write_text(yaml.safe_dump(tree | changed, sort_keys=False))


def observed(path):
    return RunFolder(path), read_result(RunFolder(path))


def verdicts(today, baseline, *flags):
    done = primus(["report", today, "--baseline", baseline, "--json", *flags])
    return done.status, [row["baseline"] for row in done.json]


def test_the_gate_passes_runs_against_themselves_and_only_reads_the_baseline(sweep, finished_sweep):
    assert verdicts(sweep / "0", sweep / "0")[0] == 0
    before = snapshot(finished_sweep)
    status, found = verdicts(sweep, finished_sweep)
    assert (status, [each["baseline"] for each in found]) == (0, [str(finished_sweep / each) for each in "01"])
    assert [(each["outcome"], each["differences"]) for each in found] == [("pass", {})] * 2
    assert snapshot(finished_sweep) == before


def test_the_gate_fails_a_run_that_was_slowed_and_says_what_differs(line, finished_sweep, tmp_path, monkeypatch):
    sabotage(tmp_path, rank=0, step="self.step", code="time.sleep(0.25)")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    monkeypatch.setenv("NCCL_AUTH_TOKEN", "opensesame")
    hook = f"+env.PYTHONPATH={python_path(tmp_path)} +backend.overrides.experimental.custom_import=sabotage"
    succeed(f"{line} seed=2 {hook} run.dir={tmp_path / 'run'}")
    amend(tmp_path / "run", versions=result(tmp_path / "run")["versions"] | {"torch": "9.9"})
    amend(tmp_path / "run", kernels={"attention": {"chosen": "aiter", "trials": {}}})
    status, (found,) = verdicts(tmp_path / "run", finished_sweep)
    assert (status, found["baseline"]) == (1, str(finished_sweep / "1"))
    assert found["differences"]["kernels"] == ["attention: unset -> aiter"]
    assert [(each["what"], each["fails"]) for each in found["findings"]] == [("speed", True), ("loss", False)]
    assert "NCCL_ALGO: unset -> Ring" in found["differences"]["environment"]
    assert found["differences"]["versions"] == [f"torch: {result(finished_sweep / '1')['versions']['torch']} -> 9.9"]
    assert "FAIL against the baseline" in (tmp_path / "run/report.html").read_text()
    assert "opensesame" not in (tmp_path / "run/result.json").read_text()


@pytest.mark.parametrize(
    ("key", "factor", "flags", "status"),
    [
        (SPEED, 0.96, [], 0),
        (SPEED, 0.94, [], 1),
        (SPEED, 2, [], 0),
        (SPEED, 0.94, ["--tolerance", "7%"], 0),
        ("loss", 1.04, [], 0),
        ("loss", 0.9, [], 1),
        ("loss", 1.04, ["--loss-tolerance", "0.01"], 1),
    ],
)
def test_the_gate_keeps_to_its_stated_tolerances(key, factor, flags, status, run, finished_sweep):
    rewrite(run, lambda line: {key: line[key] * factor} if line["step"] > 3 else {})
    assert verdicts(run, finished_sweep, *flags)[0] == status


def test_a_run_that_no_longer_completes_fails_and_one_of_another_job_is_not_judged(sweep, finished_sweep):
    amend(sweep / "0", status="failed", reason="rank 3 died")
    configure(sweep / "1", nodes=2)
    status, found = verdicts(sweep, finished_sweep)
    assert (status, [each["outcome"] for each in found]) == (1, ["fail", "unjudged", "missing"])
    refused = primus(["report", sweep / "1", "--baseline", finished_sweep])
    assert (refused.status, "nodes: 1 -> 2" in refused.stderr) == (2, True)


def test_no_run_hides_behind_itself_or_the_lack_of_a_partner(sweep, finished_sweep):
    rewrite(sweep / "1", lambda line: {SPEED: line[SPEED] / 100})
    assert verdicts(sweep / "1", sweep)[0] == 1  # the baseline holds this very run
    status, found = verdicts(sweep, finished_sweep / "0")  # another seed should be as fast
    assert (status, [each["outcome"] for each in found]) == (1, ["pass", "fail"])
    amend(sweep / "1", status="failed", reason="rank 3 died")
    assert [verdicts(sweep, baseline)[0] for baseline in (finished_sweep / "0", sweep)] == [1, 0]


def test_the_gate_does_not_pass_without_a_run_that_the_baseline_has(sweep, finished_sweep):
    shutil.rmtree(sweep / "1")
    status, found = verdicts(sweep, finished_sweep)
    assert (status, [(each["run"], each["outcome"]) for each in found]) == (1, [("0", "pass"), ("1", "missing")])
    assert "INCOMPLETE against the baseline: 1 passed, 1 missing" in (sweep / "report.html").read_text()
    assert verdicts(sweep / "0", finished_sweep)[0] == 0  # only this run was asked about


@pytest.mark.parametrize(
    "harm",
    [
        lambda run: (run / "metrics.jsonl").unlink(),
        lambda run: (run / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in metrics(run)[:5])),
        lambda run: configure(run, train={"steps": 7}),
        lambda run: configure(run, nodes=2),
    ],
)
def test_the_gate_does_not_pass_a_run_whose_loss_it_could_not_compare(harm, sweep, finished_sweep):
    harm(sweep / "1")
    status, found = verdicts(sweep, finished_sweep, "--tolerance", "99%")
    assert (status, [each["outcome"] for each in found[:2]]) == (1, ["pass", "unjudged"])


@pytest.mark.parametrize(("factor", "status"), [(1.03, 0), (1.2, 1), (0.5, 1)])
def test_a_run_under_another_seed_must_end_at_the_baselines_loss(factor, status, run, finished_sweep):
    configure(run, seed=7)
    rewrite(run, lambda line: {"loss": line["loss"] * (factor if line["step"] > 3 else 1.5)})
    assert verdicts(run, finished_sweep / "0")[0] == status


def test_noisy_steps_fail_no_sound_run_under_another_seed(finished_sweep):
    (template,), noise = compare(finished_sweep, [observed(finished_sweep / "0")]), random.Random(0)

    def run(seed, level):
        lines = [{"step": step, "loss": level * noise.gauss(1, 0.05)} for step in range(1, 51)]
        return replace(template, config=updated(template.config, {"seed": seed, "train.steps": 50}), metrics=lines)

    for level, fewest, most in ((2, 0, 3), (2.5, 97, 100)):
        found = [judge([run(1, level)], [run(2, 2)], Tolerance())[0].outcome for _ in range(100)]
        assert fewest <= found.count("fail") <= most


@pytest.mark.parametrize("today", ["the same", "another default", "other seeds", "scattered"])
def test_pairing_compares_a_number_of_settings_that_is_linear_in_the_runs(today, finished_sweep, monkeypatch):
    (template,), compared = compare(finished_sweep, [observed(finished_sweep / "0")]), []
    first = pairing.describe(template)
    monkeypatch.setattr(pairing, "differing_keys", lambda flats: compared.append(1) or [])

    def side(change):
        points = ({"seed": number % 20, "optimizer.lr": number // 20} for number in range(400))
        return [first._replace(settings=first.settings | point | change(point)) for point in points]

    changes = {
        "the same": lambda point: {},
        "another default": lambda point: {"optimizer.beta2": 0.5},
        "other seeds": lambda point: {"seed": point["seed"] + 20},
        "scattered": lambda point: {"seed": point["seed"] + 19},
    }
    runs, baselines = side(changes[today])[::-1], side(changes["the same"])
    pairs = pairing.pair(runs, baselines)
    assert sorted(pairs.values()) == list(range(400)) and len(compared) <= 33 * 400
    for key in {"scattered": [], "other seeds": ["optimizer.lr"]}.get(today, ["seed", "optimizer.lr"]):
        assert all(runs[number].settings[key] == baselines[at].settings[key] for number, at in pairs.items())


@pytest.mark.thorough
def test_collectives_and_preflights_are_held_against_theirs(tmp_path):
    line = "hw=cpu gpus_per_node=2"
    sizes = "collectives.sizes=[1K,4K] collectives.ops=[all_reduce,all_gather]"
    succeed(f"{line} task=collectives {sizes} run.dir={tmp_path}/then/collectives")
    primus(f"{line} task=preflight run.dir={tmp_path}/then/preflight")  # on busy cores it may find a slow process
    now = shutil.copytree(tmp_path / "then", tmp_path / "now")
    timed, checked = (result(now / name)["diagnostics"] for name in ("collectives", "preflight"))
    for row in timed["rows"]:
        row["busbw_gb_s"] *= 0.5 if row["op"] == "all_gather" else 1
    for device in checked["devices"]:
        device["matmul_tflops"] *= 0.8
    amend(now / "collectives", diagnostics=timed)
    amend(now / "preflight", diagnostics=checked, status="completed")
    status, found = verdicts(now, tmp_path / "then")
    failed = {each["what"]: each["ratio"] for verdict in found for each in verdict["findings"] if each["fails"]}
    assert (status, failed) == (1, {"all_gather": pytest.approx(0.5), "matmul": pytest.approx(0.8)})


def test_several_folders_make_one_report_and_one_override_is_one_column(
    line, run, finished_sweep, tmp_path, monkeypatch
):
    monkeypatch.setenv("COLUMNS", "200")
    succeed(f"{line} seed=1 train.local_batch_size=2 run.dir={tmp_path}/other")
    done = succeed(["report", run, tmp_path / "other", run, "--to", tmp_path / "both"])
    heading, *rows = (each.split() for each in done.stdout.splitlines()[:3])
    assert (heading[:2], heading[-2:]) == (["run", "status"], ["GiB", "train.local_batch_size"])
    assert [(row[0], row[-1]) for row in rows] == [("outputs/run", "8"), ("other", "2")]
    assert sorted(each.name for each in (tmp_path / "both").iterdir()) == ["report.html", "summary.csv"]


def test_a_report_holds_a_run_against_the_nearest_published_figure(run):
    shape = yaml.safe_load(succeed("model=llama3_8b hw=mi325x precision=fp8 --cfg job").stdout)
    configure(run, model=shape["model"], hw=shape["hw"], precision=shape["precision"], gpus_per_node=8)
    rewrite(run, lambda _: {SPEED: 16224 * 0.75})
    assert "16,224 tokens/s (this run: 25% less)" in succeed(["report", run]).stdout
    assert "train.seq_len=8192 (here 32)" in (run / "report.html").read_text()


@pytest.fixture(scope="module")
def mixed(finished_sweep, tmp_path_factory):
    """Returns nine runs with long names and many settings, of which the last diverged."""
    root = tmp_path_factory.mktemp("mixed")
    for number in range(9):
        folder = shutil.copytree(finished_sweep / "0", root / f"2026-01-0{number + 1}_12-00-00_llama3_tiny-cpu-fp32")
        configure(folder, seed=number, optimizer={"lr": 10.0**-number, "beta1": number / 10}, env={"A": "b " * number})
        rewrite(folder, lambda line: {"eval_loss": line["loss"]})
        amend(folder, given=["seed", "optimizer.lr", "optimizer.beta1", "env.A"])
    rewrite(folder, lambda line: {"loss": 1e6} if line["step"] > 2 else {})
    return root


@pytest.mark.parametrize("columns", [60, 80, 132])
def test_the_table_fits_the_terminal_and_cuts_nothing(columns, mixed, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    shown = succeed(["report", mixed]).stdout
    assert max(map(len, shown.splitlines())) <= columns
    assert all(each.name in shown for each in mixed.glob("2026*")) and shown.count("completed") == 9
    assert "optimizer.lr=1e-08" in shown and "1.00e+06" in shown


IN_THE_BROWSER = """<script>
const seen = {}, chart = () => document.querySelector(".charts figure > svg");
const look = () => ({
  lines: chart().querySelectorAll("polyline").length,
  ticks: [...chart().querySelectorAll(":scope > text")].map((each) => +each.textContent),
  bars: document.querySelectorAll(".bars > :not([hidden])").length,
});
const at = (name, share) => {
  const box = chart().getBoundingClientRect();
  chart().dispatchEvent(new PointerEvent(name, { clientX: box.x + share * box.width, clientY: box.y + 50 }));
};
seen.titles = [...document.querySelectorAll("figcaption")].map((each) => each.firstChild.textContent);
seen.overflows = [...document.querySelectorAll(".scroll")].some((each) => each.scrollWidth > each.clientWidth);
seen.first = look();
at("pointerdown", 0.55), at("pointerup", 0.95), (seen.zoomed = look());
at("dblclick", 0.5), document.querySelector(".legend input").click(), (seen.hidden = look());
document.querySelector(".legend label:last-child").dispatchEvent(new Event("dblclick")), (seen.alone = look());
document.title = JSON.stringify(seen);
</script>"""


def test_in_a_browser_a_diverged_run_flattens_nothing_and_a_reader_zooms_and_hides(mixed, tmp_path):
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("PRIMUS_REQUIRE_BROWSER") else pytest.skip)("needs chromium")
    succeed(["report", mixed])
    (page := tmp_path / "page.html").write_text((mixed / "report.html").read_text() + IN_THE_BROWSER)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking", "--no-sandbox"]
    command = ["chromium", "--headless", *offline, "--window-size=1280,900", f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run([*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(re.search("<title>(.*?)</title>", shown)[1])
    assert (seen["titles"], seen["overflows"]) == (["Loss", "Evaluation loss", "Gradient norm", "Learning rate"], False)
    assert (seen["first"]["lines"], seen["first"]["ticks"][:6]) == (9, [1, 2, 3, 4, 5, 6])
    assert max(seen["first"]["ticks"]) < 10
    assert seen["zoomed"]["ticks"][:2] == [4, 5]
    assert (seen["hidden"]["lines"], seen["hidden"]["bars"]) == (8, 16)
    assert (seen["alone"]["lines"], max(seen["alone"]["ticks"])) == (1, 1e6)
