"""`task=generate`: a video for each prompt, from the weights of `checkpoint.init_from`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from primus.backends import VideoEngine, load_backend
from primus.config.convert import to_flat
from primus.config.groups import Catalog
from primus.config.keys import applicable
from primus.config.places import name_or_absolute
from primus.config.schema import Config, RunConfig
from primus.errors import Refusal
from primus.families import for_video_models
from primus.plan.estimate import Plan
from primus.plugins import family_of
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.tasks import Task
from primus.weights.pipeline import pipeline_settings
from primus.weights.source import INIT_FROM
from primus.worker.rank import Rank

_FROM_A_RUN = (
    *("model.", "lora.", "flow.shift", "data.frames", "data.height", "data.width", "data.fps", "generate.steps"),
    "generate.guidance",
)


class Generation(Task):
    name, reads_data = "generate", False

    def implied(self, typed: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
        """The model that the weights are of, and how they were trained to be sampled."""
        if not typed.get(INIT_FROM):
            return {}
        source = name_or_absolute(typed[INIT_FROM])
        if (run := RunFolder(Path(source))).holds_run():
            earlier = trained_config(run)
            flat = applicable(earlier, to_flat(earlier))
            settings = {key: flat[key] for key in flat if key.startswith(_FROM_A_RUN) and key != "model.name"}
            if family_of(earlier).modality != "video":
                raise Refusal(
                    f"task=generate is for video models, and {source} trained {earlier.model.name}. Export it."
                )
        elif "model" in typed:
            return {}
        else:
            settings = pipeline_settings(INIT_FROM, source, offline=bool(typed.get("dry_run"))) or {}
        return {"model": _nearest_model(settings, source, catalog)} | settings

    def check(self, config: Config) -> None:
        if family_of(config).modality != "video":
            raise for_video_models("task=generate", config)

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        if not config.checkpoint.init_from:
            raise Refusal(
                f"task=generate needs weights. Give {INIT_FROM}: a run's folder, or a pipeline's name or folder."
            )
        return super().resolve_inputs(config, given)

    def rows(self, plan: Plan) -> dict[str, str]:
        sample, generate = family_of(plan.config).describe_sample(plan.config), plan.config.generate
        return {"sampling": f"{sample}, {generate.steps} steps, guidance {generate.guidance:g}"}

    def run(self, rank: Rank) -> None:
        from primus.worker.checkpoints import start_from_weights
        from primus.worker.trials import choose_kernels, prove_fast_paths

        rank.encode()
        choose_kernels(rank)
        prove_fast_paths(rank)
        engine = cast(VideoEngine, load_backend(rank.config).build(rank.config, rank.world.device))
        start_from_weights(rank, engine)
        rank.recorder.begin(0, engine)
        rank.recorder.videos(0, engine.generate(rank.folder.videos, rank.share()))


def _nearest_model(settings: dict[str, Any], source: str, catalog: Catalog) -> str:
    files = catalog.options("model").items()
    known = {name: catalog.compose({"model": name}) for name, file in files if b"wan" in file.read_bytes()}

    def likeness(name: str) -> tuple[bool, int]:
        flat = to_flat(Config()) | known[name]
        return flat["model.video.encoders"] == source, sum(flat[key] == value for key, value in settings.items())

    return max(known, key=likeness)
