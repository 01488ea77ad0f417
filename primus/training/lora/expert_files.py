"""Converts the adapters of routed experts to and from peft's tensors, and finds what they add to a model's weights.

peft wraps a module of experts once for each weight that it adapts, so the first weight's adapter is named after the
inner wrapper, `base_layer`. It stacks the experts' A by expert, and their B by rank.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from primus.errors import RunFailure
from primus.training.expert_weights import EXPERT_DOWN, EXPERT_UP
from primus.training.lora.merging import DOWN, PEFT_PREFIX, UP, Change

_INNER = ".base_layer"
_JOINED = {
    "gate_up_proj": ("gate_up_proj", "input_linear"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj", "output_linear"),
}
"""The names that files have for a weight of all the experts."""
_SEPARATE = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""The names that files have for one expert's parts of that weight, from its first rows to its last."""


class Factors(NamedTuple):
    """The adapter of one weight of a layer's experts. It adds `up[expert] @ down[expert]` to an expert's matrix."""

    down: Tensor
    up: Tensor

    def transposed(self) -> "Factors":
        return Factors(self.up.mT, self.down.mT)


def is_of_experts(name: str) -> bool:
    return name.rpartition(".")[2].startswith((EXPERT_DOWN, EXPERT_UP))


def without_experts(adapter: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: each for name, each in adapter.items() if not is_of_experts(name)}


def saved_factors(adapter: Mapping[str, Tensor]) -> dict[str, Factors]:
    """Returns the experts' adapters in a run's LoRA, by the name of the weight."""
    found = {}
    for name in adapter:
        module, is_down, weight = name.rpartition(f".{EXPERT_DOWN}")
        if is_down:
            found[f"{module}.{weight}"] = Factors(adapter[name], adapter[f"{module}.{EXPERT_UP}{weight}"])
    return found


def as_saved(factors: Mapping[str, Factors]) -> dict[str, Tensor]:
    """Returns the adapters under the names that a run saves them by."""
    tensors: dict[str, Tensor] = {}
    for name, (down, up) in factors.items():
        module, _, weight = name.rpartition(".")
        tensors |= {f"{module}.{EXPERT_DOWN}{weight}": down, f"{module}.{EXPERT_UP}{weight}": up}
    return tensors


def as_peft_saves(factors: Mapping[str, Factors]) -> dict[str, Tensor]:
    """Returns peft's tensors for the adapters. A module's weights must come in the order that its class gives them."""
    by_module, tensors = defaultdict(list), dict[str, Tensor]()
    for name, each in factors.items():
        by_module[name.rpartition(".")[0]].append(each)
    for module, of_weights in by_module.items():
        for depth, (down, up) in enumerate(reversed(of_weights)):
            wrapper = module + _INNER * depth
            tensors |= {wrapper + DOWN: down.flatten(0, 1), wrapper + UP: up.permute(1, 2, 0).flatten(1)}
    return tensors


def take_from_peft(tensors: dict[str, Tensor], weights: Sequence[str], rank: int) -> dict[str, dict[str, Factors]]:
    """Removes the experts' adapters from peft's tensors, and returns them by module and by weight.

    `weights` names the inner and the outer wrapper's weight.
    """
    found: dict[str, dict[str, Factors]] = {}
    for module in [name.removesuffix(_INNER + DOWN) for name in tensors if name.endswith(_INNER + DOWN)]:
        of_module = found[module.removeprefix(PEFT_PREFIX)] = {}
        for weight, wrapper in zip(weights, (module + _INNER, module), strict=True):
            down, up = tensors.pop(wrapper + DOWN), tensors.pop(wrapper + UP)
            of_module[weight] = Factors(down.unflatten(0, (-1, rank)), up.unflatten(1, (rank, -1)).permute(2, 0, 1))
    return found


def changes_to_files(
    by_module: Mapping[str, Mapping[str, Factors]], scale: float, files: Mapping[str, Any]
) -> dict[str, Change]:
    """Returns what peft's adapters of experts do to each tensor of their base's files.

    Whether a product is transposed depends on the model's class and on the release of peft, so the shapes decide it.
    """
    changes: dict[str, Change] = {}
    for module, factors in by_module.items():
        in_layer = _in_the_same_layer(module, files)
        parts = {weight: _parts(module, weight, each, in_layer) for weight, each in factors.items()}
        is_flipped = _is_flipped(module, factors, parts, lambda name: files[name].get_slice(name).get_shape())
        for weight, each in factors.items():
            changes |= _changes(each.transposed() if is_flipped else each, parts[weight], scale)
    return changes


def changes_to_weights(factors: Mapping[str, Factors], scale: float, names: Collection[str] = ()) -> dict[str, Change]:
    """Returns what a run's adapters of experts do to each weight.

    `names` are those of the tensors, if each expert is stored separately. Otherwise the weights keep their names.
    """
    changes: dict[str, Change] = {}
    for name, each in factors.items():
        module, _, weight = name.rpartition(".")
        parts = _parts(module, weight, each, _in_the_same_layer(module, names)) if names else [_Part(name)]
        changes |= _changes(each, parts, scale)
    return changes


class _Part(NamedTuple):
    """A stored tensor that holds a weight of all the experts, or one of `pieces` equal parts of one expert's."""

    name: str
    expert: int | None = None
    piece: int = 0
    pieces: int = 1


def _in_the_same_layer(module: str, names: Collection[str]) -> list[str]:
    """Returns the names of the tensors of a module's block. Those that share most words with its name come last."""
    number, words = re.findall(r"\.\d+\.", module)[:1], set(module.split("."))
    in_layer = (name for name in names if re.findall(r"\.\d+\.", name)[:1] == number and "shared" not in name)
    return sorted(in_layer, key=lambda name: len(words.intersection(name.split("."))))


def _parts(module: str, weight: str, factors: Factors, in_layer: Sequence[str]) -> list[_Part]:
    def by_ending(pattern: str) -> dict[str, str]:
        return {found[1]: name for name in in_layer if (found := re.search(pattern, name))}

    joined = by_ending(r"(?:experts|moe)\.(\w+)(?:\.weight)?$")
    separate, experts = by_ending(r"experts\.(\d+\.\w+)\.weight$"), range(len(factors.down))
    if name := next(filter(None, map(joined.get, _JOINED[weight])), None):
        return [_Part(name)]
    for leaves in _SEPARATE[weight]:
        wanted = {f"{expert}.{leaf}": (expert, piece) for expert in experts for piece, leaf in enumerate(leaves)}
        if wanted.keys() <= separate.keys() and f"{len(experts)}.{leaves[0]}" not in separate:
            return [_Part(separate[ending], *place, len(leaves)) for ending, place in wanted.items()]
    raise RunFailure(
        f"the adapter is for {len(experts)} experts in {module}.{weight}, which its base's files do not have in a "
        "form that Primus knows. Merge it with peft, and give that model."
    )


def _is_flipped(
    module: str,
    factors: Mapping[str, Factors],
    parts: Mapping[str, Sequence[_Part]],
    shape_of: Callable[[str], Sequence[int]],
) -> bool:
    for weight, (down, up) in factors.items():
        if up.shape[1] != down.shape[2]:
            return shape_of(parts[weight][0].name)[-1] != down.shape[2]
    raise RunFailure(
        f"the experts of {module} are square, so their adapter may be transposed or not. "
        "Merge it with peft, and give that model."
    )


def _changes(factors: Factors, parts: Sequence[_Part], scale: float) -> dict[str, Change]:
    return {part.name: functools.partial(_add_products, factors, part, scale) for part in parts}


def _add_products(factors: Factors, part: _Part, scale: float, weight: Tensor) -> Tensor:
    down, up = factors if part.expert is None else (each[part.expert] for each in factors)
    up = up.chunk(part.pieces, -2)[part.piece]
    if (*up.shape[:-1], down.shape[-1]) != weight.shape:
        raise RunFailure(f"the adapter's {part.name} does not fit its base's, which is {list(weight.shape)}.")
    return (up.float() @ down.float()).mul_(scale).add_(weight)
