"""Gives a checkpoint's weights the names and shapes of the model's files, and an adapter those of its class."""

from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from primus.backends.transformers.model import blocks_of, library_config, skeleton, weights_on_meta
from primus.backends.transformers.published import PublishedFiles, by_block
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.io.files import read_json, write_json
from primus.training.tensors import write_weights
from primus.weights.export_options import ExportOptions
from primus.weights.shards import TRANSFORMERS
from primus.weights.tensor_names import Reading


def export(config: RunConfig, weights: Mapping[str, Tensor], to: Path, options: ExportOptions) -> None:
    """Writes a model that has no published files to follow, as the library would save it. Buffers keep their type."""
    model, dtype = skeleton(config), options.dtype or "float32"
    trained = dict(model.named_parameters())

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for block in by_block(weights):
            cast = {name: each.to(getattr(torch, dtype)) if name in trained else each for name, each in block.items()}
            for name, tensor in revert_weight_conversion(model, cast).items():
                yield name, tensor.clone(memory_format=torch.contiguous_format)

    write_weights(tensors(), to, TRANSFORMERS)
    settings = read_json(to / "config.json") or {}
    if "text_config" in settings and not hasattr(model.config, "text_config"):  # only its language model was built
        described = {"architectures": [type(model).__name__], "torch_dtype": dtype}
        write_json(to / "config.json", settings["text_config"] | described)


def reading(config: RunConfig, names: Collection[str]) -> Reading:
    return PublishedFiles(skeleton(config), names).reading()


def as_published(
    config: RunConfig, weights: Mapping[str, Tensor], names: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights as the tensors of files with those names. A buffer that they lack is left out if it is new."""
    model = skeleton(config)
    files, buffers = PublishedFiles(model, names), dict(model.named_buffers())
    for name, tensor in (each for block in by_block(weights) for each in files.write(block)):
        if name in names or name not in buffers or not torch.equal(tensor, buffers[name].to(tensor.dtype)):
            yield name, tensor


def changed(
    config: RunConfig, files: Mapping[str, Any], change: Callable[[str, Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors of the files that the model loads, after `change` has had each of the model's weights."""
    published = PublishedFiles(skeleton(config), files)
    for weights in published.read(files):
        yield from published.write({name: change(name, each) for name, each in weights.items()})


def adapter_for_class(config: RunConfig, adapter: Mapping[str, Tensor], name: str) -> tuple[dict[str, Tensor], Any]:
    """Returns the adapter under the layers' names in the class of that name; and the class, if it is another.

    A run builds only the language model of some classes that also see images.
    """
    trained, kind = skeleton(config), getattr(transformers, name, None)
    if kind is None or type(trained).__name__ == name or "text_config" not in kind.config_class.sub_configs:
        return dict(adapter), None
    with weights_on_meta():
        whole = kind._from_config(library_config(config), attn_implementation="eager")
    places, layers, renamed = list(zip(_places(trained), _places(whole), strict=True)), dict(whole.named_modules()), {}
    for key, tensor in adapter.items():
        theirs = next(new + key.removeprefix(old) for old, new in places if key.startswith(old))
        if (layer := theirs.partition(".lora_")[0]) not in layers:
            raise RunFailure(f"the adapter is for {layer}, which {name} does not have. Export it with --merge.")
        renamed[theirs] = tensor
    return renamed, kind


def _places(model: Any) -> list[str]:
    """Returns how the names of a model's blocks, its embedding and its output layer begin."""
    names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
    return [
        f"{names.get(each)}."
        for each in (blocks_of(model), model.get_input_embeddings(), model.get_output_embeddings())
    ]
