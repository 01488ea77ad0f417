"""A search with several jobs in flight on the real Slurm."""

import json

import pytest

from tests.support.command import metrics, result, sabotage, start, succeed, wait_until
from tests.support.configs import TOY

pytestmark = [pytest.mark.slow, pytest.mark.slurm, pytest.mark.thorough, pytest.mark.timeout(420)]


def test_a_search_that_is_killed_and_resumed_ends_with_its_trials_and_repeats_none(cluster, tmp_path):
    root, go = tmp_path / "search", tmp_path / "go"
    held = sabotage(tmp_path, rank=0, step=2, code=f"while not os.path.exists({str(go)!r}): time.sleep(0.05)")
    launcher = "hydra/launcher=submitit_slurm hydra.launcher.array_parallelism=3"
    space = "'optimizer.lr=tag(log, interval(1e-4, 1e-2))' parallelism.tp=1,3"
    search = start(f"-m search=optuna search.trials=5 hw=cpu {TOY} {launcher} {held} {space} hydra.sweep.dir={root}")
    wait_until(lambda: search.poll() is not None or (root / "2/logs/job.json").exists())
    search.kill()
    assert search.wait() == -9, search.stdout.read()
    assert len(cluster.ask("squeue", "--noheader").splitlines()) == 3
    (root / "2/logs/job.json").unlink()  # as if it was killed between sbatch and noting the job's id
    first = json.loads((root / "search.json").read_text())["trials"]

    resumed = start(f"resume {root}")
    wait_until(lambda: resumed.poll() is not None or (root / "2/logs/job.json").exists())
    go.touch()
    said = resumed.communicate()[0]
    assert resumed.returncode == 0, said

    trials = json.loads((root / "search.json").read_text())["trials"]
    assert [each["overrides"] for each in trials[:3]] == [each["overrides"] for each in first]
    assert len({tuple(each["overrides"]) for each in trials}) == len(succeed(f"status {root} --json").json) == 5
    assert len(list(root.glob("*/slurm/*"))) == len({result(root / str(n))["job_id"] for n in range(5)}) == 5
    losses = {n: metrics(root / str(n))[-1]["loss"] for n in range(5) if trials[n]["outcome"] == "completed"}
    assert len(losses) >= 3 and {each["outcome"] for each in trials} <= {"completed", "pruned"}
    assert said.splitlines()[-1].endswith(" ".join(trials[min(losses, key=losses.get)]["overrides"]))
