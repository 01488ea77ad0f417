"""Finds the model that `task=generate` is given the weights of."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.config.applicability import applicable
from primus.config.convert import to_flat
from primus.config.groups import Catalog
from primus.config.overrides import Override
from primus.config.places import name_or_absolute
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.weights.pipeline import pipeline_settings

_SOURCE = "checkpoint.init_from"
_FROM_A_RUN = (
    "model.",
    "lora.",
    "flow.shift",
    "data.frames",
    "data.height",
    "data.width",
    "data.fps",
    "generate.steps",
    "generate.guidance",
)


def implied_by_weights(overrides: Sequence[Override], catalog: Catalog) -> list[Override]:
    """What `task=generate` takes from the weights that it is given, unless the command says otherwise."""
    typed = {each.key: each.value for each in overrides}
    if typed.get("task") != "generate" or not typed.get(_SOURCE):
        return []
    source = name_or_absolute(typed[_SOURCE])
    if (run := RunFolder(Path(source))).holds_run():
        earlier = trained_config(run)
        flat = applicable(earlier, to_flat(earlier))
        settings = {key: flat[key] for key in flat if key.startswith(_FROM_A_RUN) and key != "model.name"}
        if not earlier.model.is_video:
            raise Refusal(f"task=generate is for video models, and {source} trained {earlier.model.name}. Export it.")
    elif "model" in typed:
        return []
    else:
        settings = pipeline_settings(_SOURCE, source, offline=bool(typed.get("dry_run"))) or {}
    model = _nearest_model(settings, source, catalog)
    return [Override("model", model), *(Override(key, value) for key, value in settings.items())]


def _nearest_model(settings: dict[str, Any], source: str, catalog: Catalog) -> str:
    files = catalog.options("model").items()
    known = {name: catalog.compose({"model": name}) for name, file in files if b"wan" in file.read_bytes()}

    def likeness(name: str) -> tuple[bool, int]:
        flat = to_flat(RunConfig()) | known[name]
        return flat["model.video.encoders"] == source, sum(flat[key] == value for key, value in settings.items())

    return max(known, key=likeness)
