"""Fixtures with a finished run and a finished sweep, which the tests of `runs`, `jobs` and `reports` share."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from primus.launchers.lifeline import Child
from primus.runs.folder import RunFolder
from primus.weights.export_options import ExportOptions
from tests.support.command import succeed, write_prose
from tests.support.configs import TOY
from tests.support.tokenizers import write_tokenizer


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return _write_inputs(tmp_path_factory.getbasetemp() / "inputs-of-finished")


@functools.cache  # pytest sets a fixture up once for each conftest.py that imports it
def _write_inputs(folder):
    folder.mkdir()
    write_prose(folder / "book.txt", 20_000)
    write_tokenizer(folder / "ours")
    write_tokenizer(folder / "other", reverse=True)
    return folder


@pytest.fixture(scope="session")
def line(inputs):
    data = f"data=text data.path={inputs / 'book.txt'} data.tokenizer={inputs / 'ours'}"
    return f"hw=cpu {TOY} {data} train.steps=6 checkpoint.every=2 checkpoint.keep=3"


@pytest.fixture(scope="session")
def finished_sweep(line, tmp_path_factory):
    return _run_sweep(line, tmp_path_factory.getbasetemp() / "finished" / "sweep")


@functools.cache
def _run_sweep(line, folder):
    succeed(f"-m {line} seed=1,2 run.dir={folder}")
    return folder


@pytest.fixture
def sweep(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep, tmp_path / "sweep")


@pytest.fixture
def run(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep / "0", tmp_path / "outputs" / "run")


@pytest.fixture
def exporting_here(monkeypatch):
    """Makes exports run in this process. Returns a list of functions that are called before the weights are read."""
    from primus.worker.checkpoint.export import export_weights

    meanwhile = []

    def call(command, log, env):
        *_, folder, step, to, options = command
        for event in meanwhile:
            event()
        export_weights(RunFolder(Path(folder)), int(step), Path(to), ExportOptions(**json.loads(options)))
        return Child(["true"])

    monkeypatch.setattr("primus.jobs.export.Child", call)
    return meanwhile
