"""Runs that format version 1 wrote must open and resume in every later release. Never make these again.

Each took four steps, and has lost its last checkpoint: so its metrics say what steps 3 and 4 must be.
"""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from tests.support.command import losses, result, succeed


@pytest.fixture(autouse=True)
def unpacked(tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torchtitan", "megatron", "diffusion"])
def test_a_run_of_the_first_release_reports_exports_branches_and_resumes(backend, tmp_path):
    folder, data = tmp_path / backend, tmp_path / ("clips" if backend == "diffusion" else "book.txt")
    expected = losses(folder)
    assert succeed(["report", folder, "--json"]).json[0]["final_loss"] == expected[3]
    succeed(["export", folder, "--to", tmp_path / "model"])
    (weights,) = (tmp_path / "model").glob("transformer/*.safetensors" if backend == "diffusion" else "*.safetensors")
    assert sum(each.size for each in load_file(weights).values()) == result(folder)["parameters"]
    assert result(folder)["format_version"] == 1
    branch = f"branch {folder} --step 2 data.path={data} --to {tmp_path}"
    succeed(f"{branch}/same")
    assert losses(tmp_path / "same") == pytest.approx(expected[2:], rel=1e-4)
    if backend == "torchtitan":
        assert "leaves out what its present epoch has" in succeed(f"{branch}/shorter train.seq_len=8").stdout
    assert "Resumed from step 2" in succeed(["resume", folder, f"data.path={data}"]).stdout
    assert (result(folder)["status"], result(folder)["format_version"]) == ("completed", 3)
    assert losses(folder) == pytest.approx(expected, rel=1e-4)
    assert RunFolder(folder).read_config().data.reader_version == 1
    assert [change["key"] for change in result(folder)["changes"]] == ["data.path"]


def test_an_fp8_run_of_the_first_release_keeps_torchao_and_its_published_figure(tmp_path):
    folder = RunFolder(tmp_path / "torchtitan")
    assert "fp8_linear" not in read_result(folder).kernels
    folder.config_file.write_text(folder.config_file.read_text().replace("scaling: null", "scaling: tensorwise"))
    stored, published = result(folder.path), {"source": "AMD", "tokens_per_second_per_device": 9.0}
    stored["plan"]["published"] = published | {"loss": "plain"}
    folder.result_file.write_text(json.dumps(stored))
    upgraded = read_result(folder)
    assert upgraded.kernels == stored["kernels"] | {"fp8_linear": {"chosen": "torchao", "trials": {}}}
    assert "published" not in upgraded.plan
    assert upgraded.plan["nearest_published"].items() >= (published | {"differences": {}}).items()
