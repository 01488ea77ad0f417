"""What the launching side does with callbacks, and with entry points that cannot work."""

import json
import sys

import pytest

from primus import api, plugins
from primus.config import groups
from primus.launchers.containers.environment import library_variables
from tests.support import probes
from tests.support.command import primus, result
from tests.support.configs import TOY, plan, resolved


@pytest.fixture(autouse=True, scope="module")
def installed_probes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(probes.install(tmp_path_factory.mktemp("site")))
        forget_plug_ins()
        yield
    sys.modules.pop("probes", None)
    forget_plug_ins()


def forget_plug_ins():
    for cache in (plugins.installed, plugins.find, groups._plugin_dirs, groups._loader):
        cache.cache_clear()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("callbacks=dairy plugins.diary.key=1", "callbacks=dairy is not one of .* Did you mean diary?"),
        ("callbacks=faulty plugins.faulty.falt=step", "plugins.faulty.falt is not a key"),
        ("callbacks=diary plugins.faulty.fault=step", "uses no plug-in named faulty. Add callbacks=faulty"),
        ("callbacks=faulty plugins.falty.fault=step", "Did you mean faulty?"),
        ("callbacks=diary,faulty", r"write 'callbacks=\[diary,faulty\]'"),
        ("callbacks=a_function", "a_function .* is not a subclass of primus.api.Callback"),
        ("backend=a_module", "a_module .* is not a subclass of primus.api.Backend"),
        ("callbacks=nameless", 'Add name = "nameless"'),
        ("objective=unfinished", "Add count, losses"),
        ("objective=masked eval.every=2", "give the objective a method named make_eval_batches"),
        ("objective=masked task=measure", "task=measure cannot time objective=masked"),
        ("objective=masked task=eval", "objective=masked makes its own batches"),
    ],
)
def test_a_plug_in_that_cannot_work_is_refused(line, expected):
    with pytest.raises(api.Refusal, match=expected):
        plan(f"{line} dry_run=true")


def test_a_rehearsal_sends_nothing_and_a_measurement_runs_no_callback():
    line = "'callbacks=[diary,down]' plugins.down.retries=1 wandb.mode=online tensorboard=true dry_run=true"
    rehearsal, measured = plan(f"{line} rehearse=true"), resolved(f"{line} task=measure")
    small = rehearsal.config
    assert (small.callbacks, small.wandb.mode, small.tensorboard) == (("diary",), "offline", True)
    assert "logging to down; logging to W&B online" in " ".join(rehearsal.notes)
    assert (measured.callbacks, measured.wandb.mode, measured.tensorboard) == ((), "disabled", False)


def test_a_container_gets_a_callbacks_variables_only_if_the_run_uses_it():
    shell = {"DIARY_KEY": "1", "OTHER_KEY": "2"}
    passed = [library_variables(resolved(line), shell, {}).values for line in ("callbacks=diary", "")]
    assert passed == [{"DIARY_KEY": "1"}, {}]


@pytest.mark.slow
def test_a_tracker_hears_of_a_crash_from_the_launcher(tmp_path, monkeypatch):
    """The rank finds both callbacks in the run's copy of their package, since only this process has it on its path."""
    monkeypatch.setenv("OBITUARY_API_KEY", "k3y-of-the-obituary")
    done = primus(f"hw=cpu {TOY} 'callbacks=[faulty,obituary]' run.dir={tmp_path}")
    reason = result(tmp_path)["reason"]
    assert (done.status, "the callback faulty failed in after_step" in reason) == (1, True), done.text
    assert json.loads((tmp_path / "diary-exit.jsonl").read_text()) == ["failed", reason]
    assert "The key was ***." in (tmp_path / "logs/events.jsonl").read_text()
