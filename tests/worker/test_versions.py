import torch

from primus.hardware import host
from primus.worker.monitor.versions import software_versions


def test_a_rank_that_could_not_use_its_gpu_still_names_the_driver(monkeypatch):
    monkeypatch.setattr(host, "gpu_driver", lambda: "6.14.14")
    cpu = torch.device("cpu")
    assert software_versions(cpu, (), expects_gpu=True)["driver"] == "6.14.14"
    assert "driver" not in software_versions(cpu, ())
