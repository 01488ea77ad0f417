"""Sends a run's config, metrics, samples and result to Weights & Biases."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from primus.callbacks import RunContext, Tracker
from primus.callbacks.wandb_names import check_destination, destination, fitted_group, fitted_tags
from primus.config.convert import shareable, to_tree
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.runs.steps import EVAL_SET

if TYPE_CHECKING:
    from primus.training.engine import Samples

CONNECT_SECONDS = 20


class WeightsAndBiases(Tracker):
    name, title = "wandb", "W&B"
    off_keys: Mapping[str, Any] = {"wandb.mode": "disabled"}
    rehearsal_keys: Mapping[str, Any] = {"wandb.mode": "offline"}
    variable_prefixes = ("WANDB_",)
    imports = ("wandb",)

    def check(self, config: Config) -> None:
        if config.wandb.mode == "disabled":
            raise Refusal("callbacks=[wandb] does not say where to log. Use wandb.mode=online or offline instead.")
        if not _logged_there_before(config):
            check_destination(config.wandb)

    def notes(self, config: RunConfig) -> list[str]:
        if config.container.name != "none" and config.wandb.mode == "online" and "WANDB_API_KEY" not in os.environ:
            return ["A container does not see `wandb login`. Export WANDB_API_KEY, or the run logs offline."]
        return []

    def on_start(self, context: RunContext) -> None:
        import wandb

        settings = context.config.wandb
        if not settings.project.endswith(project := destination(settings).project):
            context.warn(f"W&B takes no project named {settings.project}. It logs to {project}.")
        _mend_variables()
        if settings.mode == "online":
            try:
                self._run = _open_run(context, "online")
                return
            except Exception as error:
                # Only the type is shown: W&B's messages can quote the key.
                context.warn(
                    f"W&B cannot be reached or logged in to ({type(error).__name__}), so it logs offline. "
                    f"Upload later with `wandb sync` on {context.folder / 'wandb'}/offline-run-*."
                )
                wandb.teardown()
        self._run = _open_run(context, "offline")

    def on_metrics(self, context: RunContext, metrics: Mapping[str, Any]) -> None:
        self._run.log({name: metrics[name] for name in metrics if name not in ("attempt", EVAL_SET)}, step=context.step)

    def on_samples(self, context: RunContext, samples: Samples) -> None:
        import wandb

        media: dict[str, Any] = {"step": context.step}
        for path, prompt in samples.files.items():
            if path.suffix == ".mp4":
                media.setdefault("videos", []).append(wandb.Video(str(path), caption=prompt, format="mp4"))
            else:
                media.setdefault("images", []).append(wandb.Image(str(path), caption=prompt))
        if answers := samples.answers:
            media["generations"] = wandb.Table(columns=list(answers[0]._fields), data=list(map(list, answers)))
        self._run.log(media, step=context.step)

    def on_end(self, context: RunContext, result: Result) -> None:
        self._run.summary.update(dataclasses.asdict(result))
        self._run.finish()


def _open_run(context: RunContext, mode: Literal["online", "offline"]) -> Any:
    import wandb

    config = context.config
    entity, project = destination(config.wandb)
    return wandb.init(
        mode=mode,
        id=context.run_id,
        resume="allow" if mode == "online" else None,
        name=config.run.name,
        project=project,
        entity=entity,
        group=fitted_group(config.wandb.group or os.environ.get("WANDB_RUN_GROUP")),
        dir=str(context.folder),
        config=to_tree(shareable(config)),
        settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", silent=True, disable_git=True),
    )


def _mend_variables() -> None:
    """Removes or shortens the variables that W&B may reject, which it does even if an argument overrides them."""
    for name in ("WANDB_PROJECT", "WANDB_RUN_ID"):
        os.environ.pop(name, None)
    if tags := fitted_tags(os.environ.pop("WANDB_TAGS", "")):
        os.environ["WANDB_TAGS"] = ",".join(tags)


def _logged_there_before(config: Config) -> bool:
    """Returns whether the run's folder already has this project and entity. Such a run must be able to resume."""
    if config.run.dir is None or not (folder := RunFolder(Path(config.run.dir).expanduser().absolute())).holds_run():
        return False
    earlier = folder.read_config().wandb
    return (earlier.project, earlier.entity) == (config.wandb.project, config.wandb.entity)
