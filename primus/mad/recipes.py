"""Gives the recipes in `conf/recipe` madengine's names, selects them by tags, and composes their runs."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from primus.config.compose import compose_over_site
from primus.config.convert import updated
from primus.config.experiments import with_experiments
from primus.config.groups import Catalog
from primus.config.override_files import site_overrides
from primus.config.overrides import Override
from primus.config.schema import Config, Request
from primus.config.schema.launch import listed
from primus.config.secrets import refuse_secrets
from primus.errors import Refusal, one_of
from primus.hardware.detect import local_gpus
from primus.launchers.containers.engines import usual_engine
from primus.mad.context import TOKEN_NAMES, Context
from primus.runs.folder import default_dir

FAMILY = "primus_train"
ARCHITECTURE = "MAD_SYSTEM_GPU_ARCHITECTURE"


@dataclass(frozen=True)
class Recipe:
    backend: str
    model: str
    hw: str
    precision: str

    @property
    def configs(self) -> list[str]:
        """Returns the name of AMD's config file for this recipe, and any shorter name that AMD's docs also use."""
        model = self.model.replace("llama3_", "llama3.1_")
        if not model.startswith("deepseek"):
            model = re.sub(r"(?<=[_x])a?[\d.]+b(?=_|$)", lambda size: size[0].upper(), model)
        model += "_v0.1" if model.startswith("mixtral") else ""
        has_short_name = self.precision == "bf16" and self.model.startswith(("deepseek", "qwen"))
        return [f"{model}-{self.precision.upper()}-pretrain", *([f"{model}-pretrain"] if has_short_name else [])]

    @property
    def names(self) -> list[str]:
        return [f"{FAMILY}/{self.backend}_{self.hw.upper()}_{config}" for config in self.configs]

    @property
    def tags(self) -> list[str]:
        """Returns the tags that madengine gives this recipe."""
        return ["primus", self.backend, self.hw.upper(), *self.configs]

    @property
    def words(self) -> list[str]:
        """Returns every name and tag that selects this recipe."""
        bare = [name.partition("/")[2] for name in self.names]
        return [*self.names, *bare, *self.tags, self.model, self.precision, FAMILY, "all"]

    @property
    def overrides(self) -> list[Override]:
        choices = [Override(group, getattr(self, group)) for group in ("model", "hw", "precision", "backend")]
        return [*choices, Override("tune", False)]  # its figures are compared with AMD's


def all_recipes(catalog: Catalog) -> list[Recipe]:
    return sorted(set(_found(catalog)), key=lambda recipe: recipe.names[0])


def select(recipes: Sequence[Recipe], tags: Sequence[str]) -> dict[str, Recipe]:
    """Returns the recipes that the tags select, by the name that was typed. Tags unite, and `A+B` intersects."""
    words = {recipe: {word.lower() for word in recipe.words} for recipe in recipes}
    names: dict[Recipe, str] = {}
    for tag in (part.strip() for typed in tags for part in typed.split(",") if part.strip()):
        wanted = {_known(part.strip(), recipes) for part in tag.split("+")}
        matches = [recipe for recipe in recipes if wanted <= words[recipe]]
        if not matches:
            raise Refusal(f"No recipe has all of {tag}. `mad discover --tags {tag.split('+')[0]}` lists the first's.")
        for recipe in matches:
            asked = (name for name in recipe.names if any(name.lower().endswith(word) for word in wanted))
            names.setdefault(recipe, next(asked, recipe.names[0]))
    if not names:
        raise Refusal("--tags is empty. Give a recipe's name or a tag; `mad discover` lists them.")
    return {name: recipe for recipe, name in names.items()}


def _known(tag: str, recipes: Sequence[Recipe]) -> str:
    known = {word.lower(): word for recipe in recipes for word in recipe.words}
    if tag.lower() in known:
        return tag.lower()
    nearest = difflib.get_close_matches(tag.lower(), known, n=3)
    nearest = nearest or sorted((word for word in known if tag.lower() in word), key=len)[:3]
    hint = f" Did you mean {one_of(known[word] for word in nearest)}?" if tag and nearest else ""
    raise Refusal(f"No recipe has the tag {tag!r}.{hint} `mad discover` lists them.")


def _found(catalog: Catalog) -> Iterator[Recipe]:
    """Yields the recipe of each file that composing would pick up, which leaves out the files that recipes share."""
    stems = {f"{hw}_{each}": (hw, each) for hw in catalog.options("hw") for each in catalog.options("precision")}
    for root in catalog.dirs:
        for path in root.glob("recipe/*/*/*.yaml"):
            backend, model = path.parts[-3:-1]
            if path.stem in stems and catalog.has("backend", backend) and catalog.has("model", model):
                yield Recipe(backend, model, *stems[path.stem])


@dataclass(frozen=True)
class Entry:
    """One recipe, as this command asks for it."""

    name: str
    recipe: Recipe
    overrides: tuple[Override, ...]
    """The overrides that `launch.py` would be given for the same run."""
    request: Request

    @property
    def config(self) -> Config:
        return self.request.config


def entries_for(
    recipes: dict[str, Recipe], context: Context, typed: Sequence[Override], catalog: Catalog, saved: Sequence[Override]
) -> list[Entry]:
    """Composes each recipe's run.

    Later sources override earlier ones: this machine's container engine, the site file, `saved`, the recipe, the
    context, and `typed`.
    """
    weakest, entries = [Override("container", usual_engine()), *site_overrides(catalog), *saved], []
    for name, recipe in recipes.items():
        vendor: str = catalog.compose({"hw": recipe.hw}).get("hw.vendor") or ""
        if vendor and context.texts.get("gpu_vendor", vendor).lower() != vendor:
            raise Refusal(f"{name} is for {vendor.upper()} GPUs, and the context's gpu_vendor is not. Change one.")
        overrides = (*recipe.overrides, *context.overrides(vendor), *typed)
        stated = (*recipe.overrides, *context.overrides(vendor), *with_experiments(typed, catalog))
        request = compose_over_site(weakest, stated, catalog, lambda: "cpu")
        config = _completed(request.config, name, context, is_one_of_many=len(recipes) > 1)
        in_force = tuple({each.key: each for each in overrides}.values())
        entries.append(Entry(name, recipe, in_force, Request(config, request.given, notes=request.notes)))
    return entries


def _completed(config: Config, name: str, context: Context, *, is_one_of_many: bool) -> Config:
    """Fills in the name, the folder, the secrets and the GPU architecture that madengine gives a run."""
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
    found = local_gpus() if config.runs_here else ()
    if architecture := config.env.get(ARCHITECTURE) or (found[0].arch if found else config.hw.arch):
        changes[f"env.{ARCHITECTURE}"] = architecture
    if found and context.gpus and context.gpus[-1] >= len(found):
        raise Refusal(f"docker_gpus names GPU {context.gpus[-1]}, and this machine's are 0 to {len(found) - 1}.")
    refuse_secrets(changes)
    return updated(config, changes)
