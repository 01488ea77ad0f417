"""Writes `perf.csv`, with madengine's columns."""

import contextlib
import csv
import fcntl
import os
import shlex
import socket
from pathlib import Path
from typing import Any, Literal

from primus.config.schema import Config
from primus.config.schema.launch import listed
from primus.errors import Refusal
from primus.io.files import as_text
from primus.mad.image import Built
from primus.mad.recipes import Entry
from primus.runs.result import Result

COLUMNS = (
    *("model", "n_gpus", "nnodes", "gpus_per_node", "training_precision", "pipeline", "args", "tags", "docker_file"),
    *("base_docker", "docker_sha", "docker_image", "git_commit", "machine_name", "deployment_type", "launcher"),
    *("gpu_architecture", "performance", "metric", "relative_change", "status", "build_duration", "test_duration"),
    *("dataname", "data_provider_type", "data_size", "data_download_duration", "build_number"),
    "additional_docker_run_options",
)

Status = Literal["SUCCESS", "FAILURE", "SKIPPED"]
Row = dict[str, Any]


def rows_for(
    entry: Entry, config: Config, built: Built, status: Status, result: Result, seconds: float | None = None
) -> list[Row]:
    """Returns a row for each figure of a completed run, or else one row without a figure. `config` is what ran."""
    gpus = config.gpus_per_node or config.hw.gpus
    row = {
        "model": entry.name,
        "n_gpus": config.nodes * gpus,
        "nnodes": config.nodes,
        "gpus_per_node": gpus,
        "training_precision": config.precision.name,
        "pipeline": os.environ.get("pipeline"),  # noqa: SIM112 (madengine's name for it)
        "args": shlex.join(map(str, entry.overrides)),
        "tags": ",".join([*entry.recipe.tags, "rehearsal"] if config.rehearse else entry.recipe.tags),
        **vars(built),
        "git_commit": result.git_commit,
        "machine_name": ",".join(result.hardware.get("hosts", [])) or socket.gethostname(),
        "deployment_type": config.launcher.name,
        "launcher": "primus",
        "gpu_architecture": "cpu" if config.on_cpu else config.hw.arch,
        "status": status,
        "test_duration": None if seconds is None else round(seconds, 2),
        "dataname": config.data.name,
        "build_number": os.environ.get("BUILD_NUMBER", "0"),
        "additional_docker_run_options": shlex.join(listed(config.container.options)),
    }
    figures = {
        f"{config.unit}_per_second": result.speed,
        "tflops": result.tflops_per_device,
        "model_flops_utilization": result.mfu and 100 * result.mfu,
    }
    measured = [{"metric": name, "performance": value} for name, value in figures.items() if value]
    return [dict.fromkeys(COLUMNS) | row | figure for figure in (measured if status == "SUCCESS" else []) or [{}]]


def check_appendable(path: Path) -> None:
    """Refuses a file that the rows could not be added to, before hours of runs. It does not create the file."""
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not os.access(nearest, os.W_OK) or nearest.is_dir() == (nearest == path):
        raise Refusal(f"Cannot write {path}. Choose another file with --output.")
    if (header := _header(path)) and not {"model", "performance", "metric", "status"} <= set(header):
        raise Refusal(f"{path} does not have madengine's columns. Move it, or choose another file with --output.")


def append(path: Path, rows: list[Row]) -> None:
    """Appends the rows under the file's own header, which another release of madengine may have written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", newline="", encoding="utf-8", errors="replace") as file:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        header = _header(path)
        writer = csv.DictWriter(file, header or COLUMNS, extrasaction="ignore", lineterminator="\n")
        if not header:
            writer.writeheader()
        elif not path.read_bytes().endswith(b"\n"):
            file.write("\n")
        writer.writerows({name: as_text(cell) for name, cell in row.items()} for row in rows)


def _header(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        return [name.strip() for name in next(csv.reader([file.readline(65536).replace("\0", "")]), [])]
