"""Runs that format version 1 wrote must open and resume in every later release. Never make these again.

Each took four steps, and has lost its last checkpoint: so its metrics say what steps 3 and 4 must be.
"""

import tarfile
from pathlib import Path

import pytest

from primus.runs.folder import RunFolder
from tests.support.command import losses, result, succeed


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torchtitan", "megatron", "diffusion"])
def test_a_run_of_the_first_release_opens_branches_and_resumes(backend, tmp_path):
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    folder, data = tmp_path / backend, tmp_path / ("clips" if backend == "diffusion" else "book.txt")
    expected = losses(folder)
    assert succeed(["report", folder, "--json"]).json[0]["final_loss"] == expected[3]
    branch = f"branch {folder} --step 2 data.path={data} --to {tmp_path}"
    succeed(f"{branch}/same")
    assert losses(tmp_path / "same") == pytest.approx(expected[2:], rel=1e-4)
    if backend == "torchtitan":
        assert "leaves out what its present epoch has" in succeed(f"{branch}/shorter train.seq_len=8").stdout
    assert "Resumed from step 2" in succeed(["resume", folder, f"data.path={data}"]).stdout
    assert result(folder)["status"] == "completed"
    assert losses(folder) == pytest.approx(expected, rel=1e-4)
    assert RunFolder(folder).read_config().data.reader_version == 1
    assert [change["key"] for change in result(folder)["changes"]] == ["data.path"]
