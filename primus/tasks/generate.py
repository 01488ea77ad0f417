"""`task=generate`: an answer or a video for each prompt, from the weights of `checkpoint.init_from`."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from primus.config.applicability import applicable
from primus.config.convert import to_flat
from primus.config.groups import Catalog
from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal, counted
from primus.io.files import records
from primus.io.hub import hub_file, hub_has
from primus.plan.estimate import Plan
from primus.plugins import family_of
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks import Task
from primus.terminal import Output
from primus.weights.adapter import ADAPTER_SETTINGS
from primus.weights.pipeline import pipeline_settings
from primus.weights.source import INIT_FROM
from primus.worker.rank import Rank

_FROM_A_RUN = (
    *("model.", "lora.", "flow.shift", "data.frames", "data.height", "data.width", "data.fps", "generate.steps"),
    "generate.guidance",
)
_ANSWERS_SHOWN = 20


class Generation(Task):
    name, reads_data, only_infers = "generate", False, True

    def implied(self, typed: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
        """The model that the weights are of, and how they were trained to be sampled."""
        source = name_or_absolute(typed[INIT_FROM]) if typed.get(INIT_FROM) else None
        if source and (run := RunFolder(Path(source))).holds_run():
            earlier = trained_config(run)
            if family_of(earlier).modality != "video":
                return {}
            flat = applicable(earlier, to_flat(earlier))
            settings = {key: flat[key] for key in flat if key.startswith(_FROM_A_RUN) and key != "model.name"}
        elif not source or "model" in typed or _is_language_model(source, offline=bool(typed.get("dry_run"))):
            return {}
        else:
            settings = pipeline_settings(INIT_FROM, source, offline=bool(typed.get("dry_run"))) or {}
        return {"model": _nearest_model(settings, source, catalog)} | settings

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        if not config.checkpoint.init_from:
            raise Refusal(
                f"task=generate needs weights. Give {INIT_FROM}: a run's folder, or a model's name or folder."
            )
        return super().resolve_inputs(config, given)

    def rows(self, plan: Plan) -> dict[str, str]:
        sample, generate = family_of(plan.config).describe_sample(plan.config), plan.config.generate
        if family_of(plan.config).modality == "language":
            return {"sampling": f"up to {generate.max_tokens} tokens, at temperature {generate.temperature:g}"}
        return {"sampling": f"{sample}, {generate.steps} steps, guidance {generate.guidance:g}"}

    def run(self, rank: Rank) -> None:
        from primus.worker.checkpoint.starting_weights import start_from_weights
        from primus.worker.loop import generate, start_engine

        rank.encode()
        engine, _ = start_engine(rank)
        start_from_weights(rank, engine)
        rank.recorder.begin(0, engine)
        generate(rank, engine, 0)

    def summary(self, config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
        for line in itertools.islice(records(folder.generations_file), _ANSWERS_SHOWN):
            output.say(f"\n> {line['prompt']}", "bold")
            output.say(line["text"])
            if line["finish_reason"] == "length":
                output.say(f"(cut off after {counted(line['tokens'], 'token')})", "dim")
        if folder.generations_file.exists():
            output.say()
        super().summary(config, folder, result, output)


def _is_language_model(source: str, *, offline: bool) -> bool:
    """Of a name that is not in the cache, a dry run can only go by its spelling."""
    for name in ("model_index.json", "config.json", ADAPTER_SETTINGS):
        if (file := hub_file(INIT_FROM, source, name, offline=True)) and os.path.isfile(file):  # noqa: PTH113
            return name != "model_index.json"
    if Path(source).is_absolute():
        return False
    return "wan" not in source.lower() if offline else not hub_has(INIT_FROM, source, ["model_index.json"], None)


def _nearest_model(settings: dict[str, Any], source: str, catalog: Catalog) -> str:
    files = catalog.options("model").items()
    known = {name: catalog.compose({"model": name}) for name, file in files if b"wan" in file.read_bytes()}

    def likeness(name: str) -> tuple[bool, int]:
        flat = to_flat(Config()) | known[name]
        return flat["model.video.encoders"] == source, sum(flat[key] == value for key, value in settings.items())

    return max(known, key=likeness)
