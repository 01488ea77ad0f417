"""Takes out of a multimodal wrapper the parts that text never passes through, such as its vision tower.

The wrapper keeps its class and its forward pass. An export copies those parts from the model that the run started from.
"""

import re
from typing import Any, NoReturn

from torch import nn

from primus.errors import RunFailure

_OTHER_MODALITY = re.compile(
    r"vision|visual|image|video|audio|speech|sound|projector|connector|merger|aligner|perceiver|resampler|qformer"
    r"|multi_?modal|vqmodel|^(mm|vit)_"
)
_READ_FOR_TEXT = {"gemma3n": ("embed_vision", "embed_audio")}
"""The parts that a wrapper calls even without images or sound."""


class LeftOut(nn.Module):
    """Stands in for a tower, so that a wrapper which does need it for text fails instead of passing it over."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise RunFailure(f"the model calls its {self._name} on text, and Primus builds only its language model.")


def towers_of(model: Any) -> list[str]:
    """Returns the names of the modules and weights beside a wrapper's language model that serve another modality."""
    if model.config.get_text_config() is model.config:
        return []
    embedding, needed = model.get_input_embeddings(), _READ_FOR_TEXT.get(model.config.model_type, ())
    path = next(name for name, each in model.named_modules() if each is embedding).split(".")
    found, owner, prefix = [], model, ""
    for step in path[:-1]:
        beside = [name for name, _ in (*owner.named_children(), *owner.named_parameters(recurse=False)) if name != step]
        found += [prefix + name for name in beside if _OTHER_MODALITY.search(name) and name not in needed]
        owner, prefix = owner.get_submodule(step), f"{prefix}{step}."
    return found


def remove_towers(model: Any) -> None:
    for path in towers_of(model):
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        setattr(owner, name, LeftOut(name) if isinstance(getattr(owner, name), nn.Module) else None)
