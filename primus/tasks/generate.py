"""`task=generate`: an answer or a video for each prompt, from the weights of `checkpoint.init_from`."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from primus.config.convert import to_flat
from primus.config.groups import Catalog
from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal, counted, one_of
from primus.families import Family
from primus.families.diffusion import DiffusionFamily
from primus.io.files import records
from primus.io.hub import hub_file, hub_has
from primus.plan.estimate import Plan
from primus.plugins import built_in_names, family_named, family_of, installed
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks import Task
from primus.terminal import Output
from primus.weights.adapter import ADAPTER_SETTINGS
from primus.weights.pipeline import INDEX, read_configs
from primus.weights.source import INIT_FROM
from primus.worker.rank import Rank

_ANSWERS_SHOWN = 20


class Generation(Task):
    name, reads_data, only_infers = "generate", False, True

    def implied(self, typed: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
        """Returns the diffusion model that the weights belong to, and the settings that they were trained for.

        It returns nothing for a language model, whose keys `plan.named_model` finds for every task.
        """
        source, offline = typed.get(INIT_FROM) and name_or_absolute(typed[INIT_FROM]), bool(typed.get("dry_run"))
        if not source:
            return {}
        if (run := RunFolder(Path(source))).holds_run():
            earlier = trained_config(run)
            family = family_of(earlier)
            settings = family.sampling_keys(earlier)
            return _nearest_model(family, settings, source, catalog) | settings if settings else {}
        if "model" in typed or not _is_pipeline(source, offline=offline):
            return {}
        family, settings = _model_of_pipeline(source, offline=offline)
        return _nearest_model(family, settings, source, catalog) | settings

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        if not config.checkpoint.init_from:
            raise Refusal(
                f"task=generate needs weights. Give {INIT_FROM}: a run's folder, or a model's name or folder."
            )
        return super().resolve_inputs(config, given)

    def rows(self, plan: Plan) -> dict[str, str]:
        return {"sampling": family_of(plan.config).describe_sampling(plan.config)}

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


def _diffusion_families() -> list[DiffusionFamily]:
    names = [*built_in_names("families"), *(name for kind, name in installed() if kind == "families")]
    return [family for family in map(family_named, names) if isinstance(family, DiffusionFamily)]


def _is_pipeline(source: str, *, offline: bool) -> bool:
    """Returns whether the source is a diffusers pipeline. Unless it is cached, a dry run can only go by its name."""
    for name in (INDEX, "config.json", ADAPTER_SETTINGS):
        if (file := hub_file(INIT_FROM, source, name, offline=True)) and os.path.isfile(file):  # noqa: PTH113
            return name == INDEX
    if Path(source).is_absolute():
        return True  # reading it as one says what it lacks
    if offline:
        return any(family.name in source.lower() for family in _diffusion_families())
    return hub_has(INIT_FROM, source, [INDEX], None)


def _model_of_pipeline(source: str, *, offline: bool) -> tuple[Family, dict[str, Any]]:
    """Returns a pipeline's family, and its shape as keys. If only the network could tell, it guesses the family."""
    families = _diffusion_families()
    if not (configs := read_configs(INIT_FROM, source, offline, None)):
        return max(families, key=lambda family: family.name in source.lower()), {}
    for family in families:
        if (settings := family.pipeline_keys(*configs)) is not None:
            return family, settings
    raise Refusal(
        f"{INIT_FROM}={source} is a {configs[0].get('_class_name')}, which Primus cannot run. "
        f"Give a pipeline of the family {one_of([family.name for family in families])}."
    )


def _nearest_model(family: Family, settings: dict[str, Any], source: str, catalog: Catalog) -> dict[str, str]:
    """Chooses the family's option of `model` that names the source as its encoders, or else shares most settings."""
    # Composing every option would take a second, so only those whose file mentions the family are composed.
    words, files = (family.name.encode(), family.architecture.encode()), catalog.options("model").items()
    names = [name for name, file in files if any(word in file.read_bytes() for word in words)]

    def likeness(name: str) -> tuple[bool, int]:
        flat = to_flat(Config()) | catalog.compose({"model": name})
        return flat[family.encoder_key] == source, sum(flat[key] == value for key, value in settings.items())

    return {"model": max(names, key=likeness)} if names else {}
