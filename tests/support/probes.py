"""Callbacks and objectives that show what Primus calls them with. `install` makes them a plug-in package."""

import json
import os
import shutil
import threading
import time
from dataclasses import dataclass, replace

from primus import api

SECRET_URL = "hooks/s3cret"
ENTRY_POINTS = """
[primus.callbacks]
diary = probes:Diary
wrecker = probes:Wrecker
faulty = probes:Faulty
down = probes:Down
hung = probes:Hung
uploader = probes:Uploader
obituary = probes:Obituary
a_function = probes:install
nameless = probes:Nameless
[primus.objectives]
masked = probes:Masked
unfinished = probes:Unfinished
[primus.backends]
a_module = probes
"""


def install(site):
    """Writes the package into that folder, and returns the folder."""
    (info := site / "probes-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: probes\nVersion: 0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (conf := site / "probes/conf/objective").mkdir(parents=True)
    for name in ("masked", "unfinished"):
        (conf / f"{name}.yaml").write_text(f"# @package _global_\nobjective: {name}\n")
    (site / "probes/conf/backend").mkdir()
    (site / "probes/conf/backend/a_module.yaml").write_text("# @package _global_\n")
    shutil.copy(__file__, site / "probes/__init__.py")
    return site


def note(context, rank, *what):
    with (context.folder / f"diary{rank}.jsonl").open("a") as file:
        print(json.dumps(what), file=file)


class Diary(api.Callback):
    """Writes each call into a file of its rank."""

    name = "diary"
    variable_prefixes = ("DIARY_",)

    def on_start(self, context):
        note(context, context.rank, "start", context.step, context.run_id)

    def before_step(self, context):
        note(context, context.ranks.rank, "before", context.step)

    def after_step(self, context, metrics):
        note(context, context.ranks.rank, "after", metrics["step"])
        context.add_metric("numel", sum(context.whole(each).numel() for each in context.parameters().values()))

    def on_metrics(self, context, metrics):
        note(context, context.rank, "metrics", context.step, "numel" in metrics)

    def on_samples(self, context, samples):
        note(context, context.rank, "samples", context.step, [each.prompt for each in samples.answers])

    def on_rollback(self, context):
        note(context, context.rank, "rollback", context.step)

    def on_checkpoint(self, context, path):
        note(context, context.rank, "checkpoint", context.step, (path / "position.json").exists())

    def on_end(self, context, result):
        note(context, context.rank, "end", context.step, result.status)


class Wrecker(api.Callback):
    """Ruins the weights before the first try at step 3, which causes a spike."""

    name, has_wrecked = "wrecker", False

    def before_step(self, context):
        if context.step == 3 and not self.has_wrecked:
            self.has_wrecked = True
            for each in context.parameters().values():
                each.detach().mul_(30)


class Faulty(api.Callback):
    name = "faulty"

    @dataclass(frozen=True)
    class Settings:
        fault: str = "step"

    def after_step(self, context, metrics):
        fault = api.plugin_settings(context.config, self.name, self.Settings).fault
        if fault == "step" and context.step == 2:
            raise KeyError("absent")
        if fault == "overwrite":
            context.add_metric("loss", 0)
        if fault == "sharded":
            context.add_metric("sum", next(iter(context.parameters().values())).sum())

    def on_end(self, context, result):
        raise OSError("no upload")


class Down(api.Tracker):
    """Fails at every odd step, with a secret in its error."""

    name = "down"

    @dataclass(frozen=True)
    class Settings:
        retries: int = 0

    def on_metrics(self, context, metrics):
        if context.step % 2:
            raise ConnectionError(SECRET_URL)
        note(context, "-down", context.step)


class Hung(api.Tracker):
    name = "hung"

    def on_start(self, context):
        threading.Event().wait()


class Obituary(api.Tracker):
    name = "obituary"

    def on_exit(self, context, result):
        note(context, "-exit", result.status, result.reason)
        context.warn(f"The key was {os.environ['OBITUARY_API_KEY']}.")


class Uploader(api.Tracker):
    """Stays busy with its first checkpoint until the run has had to pass over a later one."""

    name = "uploader"

    def on_start(self, context):
        note(context, "-upload", context.settings()["checkpoint.keep"])

    def on_checkpoint(self, context, path):
        while "misses some checkpoints" not in (context.folder / "logs/events.jsonl").read_text():
            time.sleep(0.01)
        note(context, "-upload", context.step, (path / "position.json").exists())


class Nameless(api.Callback):
    pass


class Unfinished(api.Objective):
    name = "unfinished"


class Masked(api.Objective):
    """Trains on a random number of each sample's first labels, or commits a fault."""

    name = "masked"

    @dataclass(frozen=True)
    class Settings:
        fault: str = ""

    def make_batches(self, context, batches):
        fault = api.plugin_settings(context.config, self.name, self.Settings).fault
        assert context.text.decode(context.text.encode("2+2=")) == "2+2="
        places, made = iter(context.places), []
        for batch in batches:
            labels = batch.labels.copy()
            for row in labels:
                kept = 0 if fault == "empty" else context.random(next(places)).integers(1, len(row))
                row[kept:] = api.IGNORED
                context.add_metric("kept", [kept])
            made.append(replace(batch, labels=labels[:, 1:] if fault == "shape" else labels))
        return made * (1 + context.ranks.rank if fault == "uneven" else 1)

    def count(self, batch):
        return int((batch.labels != api.IGNORED).sum())

    def losses(self, config, model, batch):
        return {"loss": model.cross_entropy(batch)}
