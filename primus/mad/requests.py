"""Composes the run that a recipe, a context and the trailing overrides stand for together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from primus.config.compose import Request, compose_over_site
from primus.config.convert import updated
from primus.config.files import site_overrides
from primus.config.groups import Catalog
from primus.config.overrides import Override
from primus.config.schema import RunConfig
from primus.config.schema.launch import listed
from primus.config.secrets import refuse_secrets
from primus.errors import Refusal
from primus.hardware.detect import local_gpus
from primus.mad.context import TOKEN_NAMES, Context
from primus.mad.recipes import Recipe
from primus.plan.engines import usual_engine
from primus.runs.folder import default_dir

ARCHITECTURE = "MAD_SYSTEM_GPU_ARCHITECTURE"


@dataclass(frozen=True)
class Entry:
    """One recipe, as this command asks for it."""

    name: str
    recipe: Recipe
    overrides: tuple[Override, ...]
    """What `launch.py` would be given for the same run."""
    request: Request

    @property
    def config(self) -> RunConfig:
        return self.request.config


def entries_for(
    recipes: dict[str, Recipe],
    context: Context,
    typed: Sequence[Override],
    catalog: Catalog,
    saved: Sequence[Override] = (),
) -> list[Entry]:
    """From weakest to strongest: this machine's engine, the site's file, `saved`, the recipe, context, `typed`."""
    weakest, entries = [Override("container", usual_engine()), *site_overrides(catalog), *saved], []
    for name, recipe in recipes.items():
        vendor: str = catalog.compose({"hw": recipe.hw}).get("hw.vendor") or ""
        if vendor and context.texts.get("gpu_vendor", vendor).lower() != vendor:
            raise Refusal(f"{name} is for {vendor.upper()} GPUs, and the context's gpu_vendor is not. Change one.")
        overrides = (*recipe.overrides, *context.overrides(vendor), *typed)
        request = compose_over_site(weakest, overrides, catalog, lambda: "cpu")
        config = _completed(request.config, name, context, is_one_of_many=len(recipes) > 1)
        in_force = tuple({each.key: each for each in overrides}.values())
        entries.append(Entry(name, recipe, in_force, Request(config, request.given)))
    return entries


def _completed(config: RunConfig, name: str, context: Context, *, is_one_of_many: bool) -> RunConfig:
    label = name.partition("/")[2]
    changes: dict[str, object] = {
        "run.name": config.run.name or label,
        "container.pass_env": [*listed(config.container.pass_env), *sorted(context.secrets.keys() - set(TOKEN_NAMES))],
    }
    if config.run.dir and is_one_of_many:
        changes["run.dir"] = str(Path(config.run.dir, label))
    elif context.output_dir and not config.run.dir:
        changes["run.dir"] = str(Path(context.output_dir, default_dir(config.run.name or label).name))
    if config.rehearse:
        changes["container.name"] = "none"
    # A login node's GPUs, if it has any, say nothing of the cluster's.
    found = local_gpus() if config.launcher.name == "local" else ()
    if architecture := config.env.get(ARCHITECTURE) or (found[0].arch if found else config.hw.arch):
        changes[f"env.{ARCHITECTURE}"] = architecture
    if found and context.gpus and context.gpus[-1] >= len(found):
        raise Refusal(f"docker_gpus names GPU {context.gpus[-1]}, and this machine's are 0 to {len(found) - 1}.")
    refuse_secrets(changes)
    return updated(config, changes)
