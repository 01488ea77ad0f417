"""The exporter of language models, which writes the files of transformers or of peft."""

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from primus.errors import RunFailure
from primus.io.files import read_json
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.dequantise import open_model
from primus.training.export.base import Exporter, NamedTensors, exporter_of
from primus.training.export.like_base import like_the_base, with_routing_biases, with_tied_head
from primus.training.lora.expert_files import Factors, as_saved, changes_to_weights, saved_factors, without_experts
from primus.training.lora.files import open_pretrained, write_adapter
from primus.training.lora.merging import Change, weight_changes
from primus.training.lora.token_rows import is_of_token_rows, saved_changes
from primus.training.saved_weights import SavedWeights
from primus.training.tensors import FILE_BYTES, write_weights
from primus.weights.adapter import OWN_BASE, ROWS, TOKENS, adapter_of, model_below
from primus.weights.architectures import stored_settings
from primus.weights.base import base_of
from primus.weights.base_copy import MODEL_SETTINGS, BaseCopy
from primus.weights.description import base_copy
from primus.weights.export_options import ExportOptions
from primus.weights.quantised_tensors import plain_tensors
from primus.weights.shards import TRANSFORMERS
from primus.weights.tensor_names import Reading, own_reading, refuse_strays, refuse_unequal_ties


class LanguageExporter(Exporter):
    """Exports checkpoints whose weights have the names of a Llama, a Qwen3 or a DeepSeek in transformers.

    A backend that has other names, or other models, overrides the first eight methods as far as it needs to.
    """

    def to_hugging_face(self, weights: Mapping[str, Tensor]) -> NamedTensors:
        """Yields a checkpoint's weights under Hugging Face's names."""
        return weights.items()

    def adapter_to_hugging_face(self, adapter: Mapping[str, Tensor]) -> NamedTensors:
        """Yields a checkpoint's LoRA under the names of the layers in transformers."""
        return adapter.items()

    def adapter_for_class(self, adapter: dict[str, Tensor], class_name: str) -> tuple[dict[str, Tensor], type | None]:
        """Returns the LoRA under the layers' names in the base's class, and that class if the run built another."""
        return adapter, None

    def experts_for_peft(self, adapter: Mapping[str, Tensor]) -> dict[str, Factors]:
        """Returns the adapters of routed experts in the order and the orientation in which peft applies them."""
        return saved_factors(adapter)

    def expert_changes(self, adapter: Mapping[str, Tensor], files: Mapping[str, Any]) -> dict[str, Change]:
        """Returns what the adapters of routed experts do to each weight, by the names that `changed_files` gives."""
        return changes_to_weights(saved_factors(adapter), self.config.lora.scale, files)

    def loaded_from(self, names: Collection[str]) -> Reading:
        """Returns which of the tensors in a model's files the backend loads, and into which weights."""
        return own_reading(self.config.model, names)

    def as_in_files(self, weights: Mapping[str, Tensor], base: BaseCopy, options: ExportOptions) -> NamedTensors:
        """Yields a checkpoint's weights as the tensors that the base's files have."""
        model = self.config.model
        tensors = with_routing_biases(model, self.to_hugging_face(weights), base, options)
        return with_tied_head(model, tensors, base.tensors)

    def changed_files(self, files: Mapping[str, Any], change: Callable[[str, Tensor], Tensor]) -> NamedTensors:
        """Yields the files' tensors that the backend loads, after passing each weight through `change`."""
        tensors = ((name, change(name, files[name].get_tensor(name))) for name in self.loaded_from(files).loaded)
        return with_tied_head(self.config.model, tensors, files)

    def check_pretrained(self, folder: Path) -> None:
        folder = model_below(folder)
        source, stored = self.config.checkpoint.init_from or "", plain_tensors(folder)
        reading = self.loaded_from(stored)
        refuse_strays(source, stored, reading, read_json(folder / MODEL_SETTINGS) or {})
        refuse_unequal_ties(source, stored, reading)

    def base_to_keep(self, folder: RunFolder) -> BaseCopy:
        base = base_copy(self.config, folder)
        if not (base.files and base.tensors) or base.untrained is not None:
            return base
        loaded = self.loaded_from(base.tensors).loaded
        stored = plain_tensors(base.published_files(self.config).folder())
        return replace(base, untrained={name: each.sha256() for name, each in stored.items() if name not in loaded})

    def write_model(
        self, folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
    ) -> None:
        config, weights = self.config, SavedWeights(checkpoint_dir(folder, step), adapter=False)
        base = base_copy(config, folder)

        def open_untrained() -> Mapping[str, Any]:
            return open_model(base.find_untrained(config, [folder.path]))

        tensors = like_the_base(config, self.as_in_files(weights, base, options), base, open_untrained, options)
        write_weights(tensors, to, TRANSFORMERS, file_bytes)

    def write_lora(self, folder: RunFolder, step: int, to: Path, options: ExportOptions) -> None:
        config, checkpoint, own_base = self.config, checkpoint_dir(folder, step), to / OWN_BASE
        adapter = dict(self.adapter_to_hugging_face(SavedWeights(checkpoint, adapter=True)))
        model_folder = to if options.merge else own_base if own_base.is_dir() else None
        with tempfile.TemporaryDirectory(dir=to) as scratch:
            files: dict[str, Any] = {}
            if model_folder or saved_changes(adapter):
                files = open_pretrained(self._frozen_files(folder, step, model_folder or to, Path(scratch)))
            if model_folder:
                self._write_merged(folder, files, adapter if options.merge else {}, model_folder, options)
            if options.merge:
                return
            adapter = self._with_whole_rows(without_experts(adapter) | as_saved(self.experts_for_peft(adapter)), files)
        dtype = getattr(torch, options.dtype or "float32")
        adapter = {name: each.to(dtype) if each.is_floating_point() else each for name, each in adapter.items()}
        settings, base_class = read_json(own_base / MODEL_SETTINGS) or stored_settings(config.model), None
        if settings.get("architectures"):
            adapter, base_class = self.adapter_for_class(adapter, settings["architectures"][0])
        (to / MODEL_SETTINGS).unlink(missing_ok=True)  # or transformers would look for the base in this folder
        write_adapter(config, adapter, base_of(checkpoint), to, base_class)

    def _frozen_files(self, folder: RunFolder, step: int, settings_folder: Path, scratch: Path) -> Path:
        """Returns a folder that has the weights below a LoRA as safetensors files.

        Weights that are in a checkpoint are exported into `settings_folder`, which has their config, and then moved
        to `scratch`.
        """
        if base := base_of(checkpoint_dir(folder, step)):
            place = base.folder(self.config)  # this refuses a base that is gone or has changed
            if not base.step:
                return place
            folder, step = RunFolder(Path(base.source)), base.step
        exporter_of(folder, step).write_model(folder, step, settings_folder, ExportOptions())
        for file in settings_folder.glob("model*.safetensors*"):
            file.rename(scratch / file.name)
        return scratch

    def _write_merged(
        self,
        folder: RunFolder,
        files: Mapping[str, Any],
        adapter: Mapping[str, Tensor],
        to: Path,
        options: ExportOptions,
    ) -> None:
        """Writes the frozen weights in `files` with the adapter added in."""
        base, changes = (
            base_copy(self.config, folder),
            weight_changes(without_experts(adapter), adapter_of(self.config)),
        )
        changes |= self.expert_changes(adapter, files)
        if not base.tensors:  # the frozen weights were first trained by Primus, and the files are their export
            base = replace(base, tensors=dict.fromkeys(files, ("F32", [])))
        base = replace(base, untrained=None)  # every tensor that is not loaded is copied

        def change(name: str, weight: Tensor) -> Tensor:
            return changes.pop(name)(weight) if name in changes else weight

        tensors = like_the_base(self.config, self.changed_files(files, change), base, lambda: files, options)
        write_weights(tensors, to, TRANSFORMERS)
        if changes:
            raise RunFailure(f"the adapter is for {min(changes)}, which its base does not have.")

    def _with_whole_rows(self, adapter: dict[str, Tensor], files: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the adapter with whole token rows, as peft stores them. A checkpoint holds only what is added."""
        whole = {name: each for name, each in adapter.items() if not is_of_token_rows(name)}
        for layer, rows in saved_changes(adapter).items():
            name = next(name for name, weight in self.loaded_from(files).loaded.items() if weight == f"{layer}.weight")
            whole[f"{layer}.{ROWS}.0"] = files[name].get_tensor(name)[rows.tokens].float() + rows.values
            whole[f"{layer}.{TOKENS}.0"] = rows.tokens
        return whole
