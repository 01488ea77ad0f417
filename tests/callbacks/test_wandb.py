"""Every name that reaches W&B is one that it takes, or the run is refused before it starts."""

from pathlib import Path

import pytest

from primus import api
from primus.callbacks.wandb import WeightsAndBiases
from primus.callbacks.wandb_names import destination, fitted_group
from primus.config.convert import updated
from primus.config.schema.launch import Wandb
from primus.runs.folder import config_yaml
from primus.runs.result import Result
from tests.support.command import primus, succeed

RUN = "hw=cpu wandb.mode=offline dry_run=true"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        *((f"\"wandb.project='a{sign}b'\"", f"wandb.project has a {sign} in") for sign in "\\#?%:"),
        ("wandb.project=a/b/c", "wandb.project has a / in"),
        (f"wandb.project={'p' * 129}", "wandb.project has 129 characters"),
        ("wandb.mode=disabled callbacks=wandb", "Use wandb.mode=online or offline"),
        ("wandb.entity=a/b", "wandb.entity has a / in"),
        ("wandb.project=team/proj wandb.entity=other", "Use wandb.project=proj, or wandb.entity=null"),
    ],
)
def test_a_destination_that_wandb_rejects_is_refused(keys, words):
    assert words in primus(f"{RUN} {keys}").stderr


def test_a_project_may_name_its_team():
    succeed(f"{RUN} wandb.project=team/{'p' * 128}")
    assert destination(Wandb(project="team/proj")) == ("team", "proj")
    assert destination(Wandb(project="team/proj", entity="team")) == ("team", "proj")


def test_long_groups_are_cut_to_what_the_server_takes_and_stay_apart():
    first, second = (fitted_group("g" * 200 + end) for end in "ab")
    assert len(first) == len(second) == 128 and first != second


def stored_run(folder, project):
    config = api.check(api.compose(["hw=cpu", "wandb.mode=offline", f"run.dir={folder}"])).config
    config = updated(config, {"wandb.project": project})
    (folder / "logs").mkdir(parents=True)
    (folder / "config.yaml").write_text(config_yaml(config))
    (folder / "result.json").write_text('{"status": "stopped"}')
    return config


def test_a_stored_run_with_such_a_project_still_resumes(tmp_path):
    stored_run(tmp_path / "run", "a:b")
    succeed(f"resume {tmp_path}/run dry_run=true")
    assert "wandb.project has a %" in primus(f"resume {tmp_path}/run dry_run=true wandb.project=a%b").stderr


@pytest.mark.slow
@pytest.mark.parametrize(("project", "logged"), [("team/proj", ("team", "proj")), ("a:b", ("", "a-b"))])
def test_wandb_logs_the_run_whatever_its_stored_project_and_the_shell_hold(project, logged, tmp_path, monkeypatch):
    import wandb

    config = stored_run(tmp_path / "run", project)
    for name, value in {"PROJECT": "x/y", "RUN_ID": "a/b", "TAGS": f"one,,{'t' * 65}", "RUN_GROUP": "g" * 129}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.delenv("WANDB_ENTITY", raising=False)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))
    seen, init = [], wandb.init

    def noting(**arguments):
        run = init(**arguments)
        seen.append(((run.entity, run.project), run.id, len(run.group), [len(tag) for tag in run.tags]))
        return run

    monkeypatch.setattr(wandb, "init", noting)
    try:
        tracker, context = WeightsAndBiases(), api.RunContext(config, tmp_path / "run", "0123", 1, 0, print)
        tracker.on_start(context)
        tracker.on_metrics(context, {"step": 1, "loss": 2.5})
        tracker.on_end(context, Result(status="completed"))
    finally:
        wandb.teardown()
    assert seen == [(logged, "0123", 128, [3, 64])]
    (log,) = Path(tmp_path, "run").glob("wandb/offline-run-*/run-0123.wandb")
    assert b"2.5" in log.read_bytes()
