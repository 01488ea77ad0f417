"""Translates between a model's weights as its class holds them and the tensors of its published files."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from primus.errors import RunFailure
from primus.training.loading import load_experts, load_shard, read_whole, sliced
from primus.training.tensors import copy_slice
from primus.weights.tensor_names import Reading


def first_names(model: nn.Module) -> dict[str, str]:
    """Maps every name of a parameter to the first of its names. A tied weight has several."""
    first: dict[Tensor, str] = {}
    return {name: first.setdefault(weight, name) for name, weight in model.named_parameters(remove_duplicate=False)}


def by_block(weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yields a block's weights at a time, since one tensor of the files may be made of several."""
    for _, names in itertools.groupby(sorted(weights), lambda name: re.findall(r"^.*?\.\d+\.", name)):
        yield {name: weights[name] for name in names}


def _read(files: Mapping[str, Any], device: torch.device, key: str) -> Tensor:
    return read_whole(files[key], key, device).to(device)


class PublishedFiles:
    """Where each tensor of some files goes in a model, by the rules that `from_pretrained` applies.

    Writing gives back the names that the files had. The library's own reverse conversion would give the names of its
    present release.
    """

    def __init__(self, model: Any, names: Collection[str]) -> None:
        rules, wanted, ties = get_model_conversion_mapping(model), model.state_dict(), first_names(model)
        self._model, self._prefix = model, model.base_model_prefix
        renamings = [each for each in rules if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in rules if isinstance(each, loading.WeightConverter)]
        # A weight is stored whole (if it is tied, perhaps several times), or is made of several of the files' tensors.
        self._whole: dict[str, list[str]] = defaultdict(list)
        self._parts: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._renamed_parts: dict[str, str] = {}
        self._ignored: set[str] = set()
        for key in sorted(names, key=loading.dot_natural_key):
            renamed, _ = loading.rename_source_key(key, renamings, [])
            name, pattern = loading.rename_source_key(renamed, [], self._converters, self._prefix, wanted)
            if name not in wanted:
                name, pattern = loading.rename_source_key(key, [], [], self._prefix, wanted)
            if name not in wanted:
                unused = model._keys_to_ignore_on_load_unexpected or ()
                self._ignored |= {key for each in unused if re.search(each, renamed) or re.search(each, key)}
            elif pattern:
                self._parts[name].append((key, pattern))
                self._renamed_parts[self._without_prefix(renamed)] = key
            else:  # of a tied weight's tensors, the one under its first name is read
                same = self._whole[ties.get(name, name)]
                same.insert(0 if ties.get(name) == name else len(same), key)

    def reading(self) -> Reading:
        whole = {key: name for name, keys in self._whole.items() for key in keys}
        return Reading(whole | {key: key for key in self._renamed_parts.values()}, self._ignored)

    def read(self, files: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
        """Yields the model's weights one at a time, or together where one tensor of the files gives several."""
        for name, (key, *_) in self._whole.items():
            yield {name: files[key].get_tensor(key)}
        for name, parts in self._parts.items():
            yield self._converted(name, parts, lambda key: files[key].get_tensor(key))

    def load(self, files: Mapping[str, Any], targets: Mapping[str, Tensor]) -> Iterator[tuple[str, list[int]]]:
        """Fills this rank's shards of the weights. It yields each one's name and stored shape just before it does so.

        Only this rank's rows of a plain weight are read, and only its experts, one at a time.
        """
        for name, (key, *_) in self._whole.items():
            yield name, files[key].get_slice(key).get_shape()
            load_shard(targets[name], files[key], key)
        for name, parts in self._parts.items():
            device = targets[name].device
            if experts := self._by_expert(name, parts, files, device):
                yield name, experts[0]
                load_experts(targets[name], experts[1])
                continue
            for each, whole in self._converted(name, parts, partial(_read, files, device)).items():
                yield each, list(whole.shape)
                copy_slice(targets[each], whole)

    def _by_expert(
        self, name: str, parts: list[tuple[str, str]], files: Mapping[str, Any], device: torch.device
    ) -> tuple[list[int], Callable[[int], Tensor]] | None:
        """Returns the shape of a weight of experts and a function that makes one expert's, or else None."""
        converter = self._converter(parts[0][1])
        first, *later = converter.operations
        if type(first) is loading.Transpose and {first.dim0, first.dim1} == {1, 2} and not later and len(parts) == 1:
            stored = sliced(files[parts[0][0]], parts[0][0], device)
            count, rows, columns = shape = stored.get_shape()
            if first.check_dims and shape == list(self._model.get_parameter(name).shape):
                return shape, lambda at: stored[at : at + 1,][0]
            return [count, columns, rows], lambda at: stored[at : at + 1,][0].T
        stacks = type(first) is loading.MergeModulelist and first.dim == 0 and len(converter.target_patterns) == 1
        if not (stacks and all(type(each) is loading.Concatenate and each.dim > 0 for each in later)):
            return None
        lists = [[part for part in parts if part[1] == pattern] for pattern in converter.source_patterns]
        if len({len(each) for each in lists}) > 1:
            raise RunFailure(f"the starting weights lack some expert's part of {name}. Download them again.")
        experts = list(zip(*lists, strict=True))

        def make(at: int, read: Callable[[str], Tensor]) -> Tensor:
            return self._converted(name, experts[at], read)[name][0]

        def empty(key: str) -> Tensor:
            return torch.empty(files[key].get_slice(key).get_shape(), device="meta")

        return [len(experts), *make(0, empty).shape], partial(make, read=partial(_read, files, device))

    def _converted(
        self, name: str, parts: Iterable[tuple[str, str]], read: Callable[[str], Tensor]
    ) -> dict[str, Tensor]:
        """Returns what the library's converter makes of some of the files' tensors."""
        converter = copy.deepcopy(self._converter(next(iter(parts))[1]))
        for key, pattern in parts:
            converter.add_tensor(name, key, pattern, read(key))
        made = converter.convert(name, model=self._model, config=self._model.config)
        return {target: each[0] if isinstance(each, list) else each for target, each in made.items()}

    def write(self, weights: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields the files' tensors for some weights, which must include every weight that such a tensor holds."""
        yield from ((key, weights[name]) for name in weights for key in self._whole.get(name, ()))
        if not (others := {name: each for name, each in weights.items() if name not in self._whole}):
            return
        used = [self._converter(self._parts[name][0][1]) for name in others if name in self._parts]
        self._model._weight_conversions = [each for each in self._converters if each in used]
        for name, tensor in loading.revert_weight_conversion(self._model, others).items():
            yield self._renamed_parts.get(self._without_prefix(name), name), tensor

    def _converter(self, pattern: str) -> Any:
        return next(each for each in self._converters if pattern in each.source_patterns)

    def _without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self._prefix}.")
