"""The recipes in `conf/recipe` under madengine's names, and which of them some tags select."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from primus.config.groups import Catalog
from primus.config.overrides import Override
from primus.errors import Refusal, one_of

FAMILY = "primus_train"


@dataclass(frozen=True)
class Recipe:
    backend: str
    model: str
    hw: str
    precision: str

    @property
    def configs(self) -> list[str]:
        """What AMD calls its config file, and then what earlier releases called it."""
        model = self.model.replace("llama3_", "llama3.1_")
        if not model.startswith("deepseek"):
            model = re.sub(r"_a?[\d.]+b(?=_|$)", lambda size: size[0].upper(), model)
        has_short_name = self.precision == "bf16" and self.model.startswith(("deepseek", "qwen"))
        return [f"{model}-{self.precision.upper()}-pretrain", *[f"{model}-pretrain"] * has_short_name]

    @property
    def names(self) -> list[str]:
        return [f"{FAMILY}/{self.backend}_{self.hw.upper()}_{config}" for config in self.configs]

    @property
    def tags(self) -> list[str]:
        """madengine's own."""
        return ["primus", self.backend, self.hw.upper(), *self.configs]

    @property
    def words(self) -> list[str]:
        """All that selects it."""
        bare = [name.partition("/")[2] for name in self.names]
        return [*self.names, *bare, *self.tags, self.model, self.precision, FAMILY, "all"]

    @property
    def overrides(self) -> list[Override]:
        return [Override(group, getattr(self, group)) for group in ("model", "hw", "precision", "backend")]


def all_recipes(catalog: Catalog) -> list[Recipe]:
    return sorted(set(_found(catalog)), key=lambda recipe: recipe.names[0])


def select(recipes: Sequence[Recipe], tags: Sequence[str]) -> dict[str, Recipe]:
    """By name, in the spelling that was asked for. Tags are a union, and `A+B` is an intersection."""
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
    """A file counts if composing would pick it up, which leaves out those that recipes share."""
    stems = {f"{hw}_{each}": (hw, each) for hw in catalog.options("hw") for each in catalog.options("precision")}
    for root in catalog.dirs:
        for path in root.glob("recipe/*/*/*.yaml"):
            backend, model = path.parts[-3:-1]
            if path.stem in stems and catalog.has("backend", backend) and catalog.has("model", model):
                yield Recipe(backend, model, *stems[path.stem])
