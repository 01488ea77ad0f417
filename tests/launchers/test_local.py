"""A rank that goes wrong fails the run with its own error, and nothing is left running."""

import re

import pytest

from tests.support.command import losses, primus, processes_of, result, sabotage
from tests.support.configs import TOY

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_ranks")]
FAULTS = {
    "raises": ("raise KeyError('boom')", "KeyError: 'boom'"),
    "crashes": ("os.kill(os.getpid(), signal.SIGSEGV)", "killed by SIGSEGV"),
    "runs out of memory": ("torch.empty(1 << 60, dtype=torch.uint8)", "out of memory"),
    "hangs": ("time.sleep(600)", "hung for 5 s while taking step 3"),
    "exits 0": ("os._exit(0)", "exited with status 0 before the last step"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_rank_that_fails_is_named_with_its_own_error(fault, tmp_path):
    code, expected = FAULTS[fault]
    folder = tmp_path / "run"
    broken = sabotage(tmp_path, rank=1, step=3, code=code)
    done = primus(f"{TOY} hw=cpu gpus_per_node=2 train.timeout_seconds=5 run.dir={folder} {broken}")
    assert done.status == 1
    assert expected in done.stderr
    assert (result(folder)["status"], result(folder)["steps_done"]) == ("failed", 2)
    assert result(folder)["reason"].startswith("rank 1 on ")
    assert expected in result(folder)["reason"]
    assert not processes_of(folder)
    assert f"logs {folder} --rank 1" in done.text
    if fault == "hangs":
        (warning,) = re.findall(r"No progress for .*?\)", done.text)
        assert re.search(r"while taking step 3: rank 1 on \S+ is in \w+ \(.*\.py, line \d+\)", warning)
        assert all("most recent call first" in log.read_text() for log in folder.glob("logs/rank*.log"))


def test_a_nan_loss_fails_the_run_and_is_never_saved(tmp_path):
    done = primus(f"{TOY} hw=cpu optimizer.lr=1e30 checkpoint.every=1 run.dir={tmp_path}")
    assert done.status == 1
    assert "NaN" in result(tmp_path)["reason"]
    assert "Traceback" not in done.text
    assert not (tmp_path / "checkpoints" / f"step-{len(losses(tmp_path)) + 1}").exists()


def test_a_gpu_run_with_a_cpu_torch_says_so(tmp_path, monkeypatch):
    from primus.hardware.detect import Gpu

    monkeypatch.setattr("primus.hardware.match.local_gpus", lambda: [Gpu("amd", "MI300X", "gfx942", 192)])
    done = primus(f"{TOY} hw=mi300x +env.CUDA_VISIBLE_DEVICES= run.dir={tmp_path}")
    assert done.status == 1
    assert "sees 0 GPUs" in done.stderr
    assert "Install a ROCm build" in done.stderr
