"""Gives a checkpoint's weights the names and shapes of the model's files, and a LoRA the names of its class."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from primus.backends.transformers.adapters import oriented_factors
from primus.backends.transformers.blocks import blocks_of
from primus.backends.transformers.model import library_config, skeleton, weights_on_meta
from primus.backends.transformers.published import PublishedFiles, by_block
from primus.backends.transformers.towers import towers_of
from primus.errors import RunFailure
from primus.io.files import read_json, write_json
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.export.base import NamedTensors
from primus.training.export.language import LanguageExporter
from primus.training.lora.expert_files import Factors, changes_to_weights
from primus.training.lora.merging import Change
from primus.training.saved_weights import SavedWeights
from primus.training.tensors import FILE_BYTES, seeded_for, write_weights
from primus.weights.architectures import stored_settings
from primus.weights.base_copy import BaseCopy
from primus.weights.description import base_copy
from primus.weights.export_options import ExportOptions
from primus.weights.shards import TRANSFORMERS
from primus.weights.tensor_names import Reading


class TransformersExporter(LanguageExporter):
    def loaded_from(self, names: Collection[str]) -> Reading:
        return PublishedFiles(skeleton(self.config), names).reading()

    def as_in_files(self, weights: Mapping[str, Tensor], base: BaseCopy, options: ExportOptions) -> NamedTensors:
        """Yields the weights as the base's tensors. A buffer that its files lack is left out while it is unchanged."""
        model = skeleton(self.config, towers=True)  # an earlier release's checkpoint has them
        files, buffers = PublishedFiles(model, base.tensors), dict(model.named_buffers())
        for name, tensor in (each for block in by_block(weights) for each in files.write(block)):
            if name in base.tensors or name not in buffers or not torch.equal(tensor, buffers[name].to(tensor.dtype)):
                yield name, _as_stored(tensor, base.tensors[name][1]) if name in base.tensors else tensor

    def towers_in(self, checkpoint: Path, base: BaseCopy) -> NamedTensors:
        if "text_config" not in stored_settings(self.config.model):
            return ()
        saved = SavedWeights(checkpoint, adapter=False)
        towers = tuple(f"{name}." for name in towers_of(skeleton(self.config, towers=True)))
        weights = {name: saved[name] for name in saved if f"{name}.".startswith(towers)}
        return self.as_in_files(weights, base, ExportOptions())

    def changed_files(self, files: Mapping[str, Any], change: Callable[[str, Tensor], Tensor]) -> NamedTensors:
        published = PublishedFiles(skeleton(self.config), files)
        for weights in published.read(files):
            for name, tensor in published.write({name: change(name, each) for name, each in weights.items()}):
                yield name, _as_stored(tensor, files[name].get_slice(name).get_shape()) if name in files else tensor

    def experts_for_peft(self, adapter: Mapping[str, Tensor]) -> dict[str, Factors]:
        return oriented_factors(self.config, adapter, for_peft=True)

    def expert_changes(self, adapter: Mapping[str, Tensor], files: Mapping[str, Any]) -> dict[str, Change]:
        return changes_to_weights(oriented_factors(self.config, adapter, for_peft=False), self.config.lora.scale)

    def adapter_for_class(self, adapter: dict[str, Tensor], class_name: str) -> tuple[dict[str, Tensor], type | None]:
        """Renames the LoRA's layers for a class that also sees images, of which a run built only the language model."""
        trained, base_class = skeleton(self.config), getattr(transformers, class_name, None)
        is_causal = (
            self.config.model.trust_remote_code or type(trained.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        if not is_causal and trained.config.get_text_config() is not trained.config:  # the run built the wrapper itself
            return adapter, type(trained)
        if base_class is None or type(trained).__name__ == class_name:
            return adapter, None
        if "text_config" not in base_class.config_class.sub_configs:
            return adapter, None
        with weights_on_meta():
            whole = base_class._from_config(library_config(self.config), attn_implementation="eager")
        prefixes = list(zip(_prefixes(trained), _prefixes(whole), strict=True))
        layers, renamed = dict(whole.named_modules()), {}
        for key, tensor in adapter.items():
            name = next(new + key.removeprefix(old) for old, new in prefixes if key.startswith(old))
            if (layer := name.partition(".lora_")[0]) not in layers:
                raise RunFailure(
                    f"the adapter is for {layer}, which {class_name} does not have. Export it with --merge."
                )
            renamed[name] = tensor
        return renamed, base_class

    def write_model(
        self, folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
    ) -> None:
        if (base := base_copy(self.config, folder)).tensors:
            super().write_model(folder, step, to, options, file_bytes)
        else:
            weights = SavedWeights(checkpoint_dir(folder, step), adapter=False)
            # Random towers must not pass for those of a base that is gone.
            towers = {} if base.source else self._random_towers()
            missing = {name: each for name, each in towers.items() if name not in weights}
            whole = ChainMap(missing, weights)  # type: ignore[arg-type]
            self._write_without_base(whole, to, options.dtype or "float32", file_bytes)

    def _write_without_base(self, weights: Mapping[str, Tensor], to: Path, dtype: str, file_bytes: int) -> None:
        """Writes a model that has no published files to follow as the library saves it. Buffers keep their type."""
        model = skeleton(self.config, towers=True)
        trained = dict(model.named_parameters())

        def tensors() -> NamedTensors:
            for block in by_block(weights):
                block |= {name: each.to(getattr(torch, dtype)) for name, each in block.items() if name in trained}
                for name, tensor in revert_weight_conversion(model, block).items():
                    yield name, tensor.clone(memory_format=torch.contiguous_format)

        write_weights(tensors(), to, TRANSFORMERS, file_bytes)
        settings = read_json(to / "config.json") or {}
        if "text_config" in settings and not hasattr(model.config, "text_config"):  # only its language model was built
            described = {"architectures": [type(model).__name__], "torch_dtype": dtype}
            write_json(to / "config.json", settings["text_config"] | described, allow_nan=True)

    def _random_towers(self) -> dict[str, Tensor]:
        """Returns new weights for a wrapper's towers, which a run from random weights has no base to copy from."""
        model = skeleton(self.config, towers=True)
        if not (towers := tuple(f"{name}." for name in towers_of(model))):
            return {}
        for name, weight in model.named_parameters():
            if f"{name}.".startswith(towers):
                torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros_like(weight, device="cpu")))
        for module in model.modules():
            module._is_hf_initialized = False
        with seeded_for("towers", self.config.seed, torch.device("cpu")):
            model.initialize_weights()
        return {name: each for name, each in model.state_dict().items() if f"{name}.".startswith(towers)}


def _as_stored(tensor: Tensor, shape: list[int]) -> Tensor:
    """Returns joined experts in the files' order of axes. The library reads Qwen3-VL's in either, and writes in one."""
    return tensor.mT if tensor.ndim == 3 and list(tensor.shape) != shape == list(tensor.mT.shape) else tensor


def _prefixes(model: Any) -> list[str]:
    """Returns how the names of a model's blocks, its embedding and its output layer begin."""
    names: dict[nn.Module, str] = {module: name for name, module in model.named_modules()}
    return [
        f"{names.get(each)}."
        for each in (blocks_of(model), model.get_input_embeddings(), model.get_output_embeddings())
    ]
