"""Writes the tensors of an export, through the exporter of the run's backend."""

import os
from pathlib import Path

from primus.runs.folder import RunFolder
from primus.training.export.base import exporter_of
from primus.training.tensors import FILE_BYTES
from primus.weights.export_options import ExportOptions


def export_weights(
    folder: RunFolder, step: int, to: Path, options: ExportOptions, file_bytes: int = FILE_BYTES
) -> None:
    """Writes a checkpoint's weights, or its LoRA, as safetensors files in `to`."""
    exporter = exporter_of(folder, step)
    if exporter.config.lora.rank:
        exporter.write_lora(folder, step, to, options)
    else:
        exporter.write_model(folder, step, to, options, file_bytes)
    os.umask(umask := os.umask(0))
    for file in to.rglob("*.safetensors"):  # the library makes them readable by their owner alone
        file.chmod(0o666 & ~umask)
