"""The base class of exporters."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.plugins import backend_of
from primus.runs.folder import RunFolder
from primus.training.tensors import FILE_BYTES
from primus.weights.base_copy import BaseCopy
from primus.weights.description import config_to_export
from primus.weights.export_options import ExportOptions

NamedTensors = Iterable[tuple[str, Tensor]]


class Exporter(ABC):
    """Writes the checkpoints of one run's model as safetensors files.

    It works in one process, builds no model with values, and holds one file's tensors at a time.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @abstractmethod
    def write_model(
        self, folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
    ) -> None:
        """Writes a checkpoint's weights into the folder `to`, without any adapter."""

    @abstractmethod
    def write_lora(self, folder: RunFolder, step: int, to: Path, options: ExportOptions) -> None:
        """Writes a checkpoint's adapter into `to`, or with `options.merge` the whole model with the adapter added in.

        If `to` has a subfolder named `OWN_BASE`, that gets the frozen weights.
        """

    def check_pretrained(self, folder: Path) -> None:
        """Refuses a Hugging Face folder that has a tensor which a run would drop in silence."""

    def base_to_keep(self, folder: RunFolder) -> BaseCopy:
        """Returns what a run must keep of the model that it starts from, so that an export can replace that model."""
        return BaseCopy()

    def towers_in(self, checkpoint: Path, base: BaseCopy) -> NamedTensors:
        """Yields, as the base's tensors, the vision and audio weights that an earlier release kept in a checkpoint."""
        return ()


def exporter_of(folder: RunFolder, step: int) -> Exporter:
    """Returns the exporter of a run's checkpoint. It needs no GPU, whatever the run was trained on."""
    config = updated(config_to_export(folder, step), {"hw.device": "cpu"})
    return backend_of(config).exporter(config)
