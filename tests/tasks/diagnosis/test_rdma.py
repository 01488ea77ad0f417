"""Whether RCCL would use the adapters that the kernel lists."""

import pytest

from primus.tasks.preflight.probes import Rdma, judge_rdma, probe_rdma
from tests.support.hosts import ibv_devinfo

BOTH = ibv_devinfo(bnxt_re0="PORT_ACTIVE", bnxt_re1="PORT_ACTIVE")


@pytest.mark.parametrize(
    ("devinfo", "variables", "fallback", "doubt"),
    [
        (BOTH, {}, None, None),
        (BOTH, {"NCCL_IB_HCA": "^mlx5,ionic"}, None, None),
        (BOTH, {"NCCL_IB_HCA": "=bnxt_re1:1"}, None, None),
        ("", {}, "the verbs library cannot open bnxt_re0, bnxt_re1", None),
        (ibv_devinfo(bnxt_re0="PORT_DOWN", bnxt_re1="PORT_INIT"), {}, "no port of bnxt_re0, bnxt_re1 is active", None),
        (BOTH, {"NCCL_IB_HCA": "=bnxt"}, "NCCL_IB_HCA==bnxt selects none of the working adapters", None),
        (ibv_devinfo(bnxt_re0="PORT_ACTIVE"), {}, None, "the verbs library cannot open bnxt_re1"),
        (ibv_devinfo(bnxt_re0="PORT_ACTIVE"), {"NCCL_IB_HCA": "bnxt_re0"}, None, None),
        ("", {"NCCL_IB_DISABLE": "1"}, None, "NCCL_IB_DISABLE=1 makes RCCL use TCP"),
    ],
)
def test_the_kernels_adapters_are_held_against_ibv_devinfo(
    host, tmp_path, monkeypatch, devinfo, variables, fallback, doubt
):
    for name in ("bnxt_re0", "bnxt_re1"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr("primus.tasks.preflight.probes.ADAPTERS", tmp_path)
    host(ibv_devinfo=devinfo)
    found = probe_rdma(variables)
    assert (found.has_adapters, found.fallback and found.fallback.partition(" (")[0], found.doubt) == (
        True,
        fallback,
        doubt,
    )


def test_without_the_tool_nothing_is_claimed():
    assert "unchecked" in judge_rdma(["mlx5_0"], None, {}).doubt
    assert judge_rdma([], None, {}) == Rdma(has_adapters=False)
