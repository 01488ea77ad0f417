import pytest

from tests.support.command import succeed
from tests.support.softgpu.counts import read_counts


@pytest.fixture
def counted(tmp_path_factory, monkeypatch):
    """`counted(line)` runs that command on the software GPU, and returns the counts of its last step."""

    def run(line):
        folder = tmp_path_factory.mktemp("counted")
        monkeypatch.setenv("SOFTGPU_COUNTS_FILE", str(folder / "counts.jsonl"))
        succeed(f"{line} run.dir={folder / 'run'}")
        return read_counts(folder / "counts.jsonl")[-1]

    return run
