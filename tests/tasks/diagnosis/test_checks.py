"""What preflight makes of made-up clusters."""

import dataclasses
import errno
import itertools
from types import SimpleNamespace

import pytest
import torch

from primus.hardware.detect import Gpu
from primus.runs.events import RankError
from primus.tasks.preflight import probes
from primus.tasks.preflight.checks import Facts, broken_nodes, check_setup, conclusion
from primus.tasks.preflight.stages import (
    Exchange,
    Speed,
    check_devices,
    check_inside_nodes,
    check_links,
    check_values,
    pairings,
)
from tests.support.configs import resolved

MI300X = Gpu("amd", "AMD Instinct MI300X", "gfx942", 191.98)
VERSIONS = {"python": "3.12.3", "torch": "2.12.0+rocm7.1", "kernel": "6.8.0"}
NODES, SIZE = ("a", "b", "c", "d"), 2**28


@pytest.fixture(scope="module")
def config():
    return resolved("task=preflight hw=mi300x launcher=slurm nodes=4 dry_run=true")


def cluster(on=("c",), **changes):
    ranks = [
        Facts(rank, node, index, (MI300X,) * 8 * (not index), 0.6, None, VERSIONS, False, 65536, None, True, None)
        for rank, (node, index) in enumerate(itertools.product(NODES, range(8)))
    ]
    return [dataclasses.replace(each, **changes) if each.node in on and not each.index else each for each in ranks]


def links(speed, nodes=NODES, wrong=lambda pair: False):
    pairs = [pair for pairs in pairings(nodes, 3) for pair in pairs]
    return [Exchange(pair, SIZE, speed(pair), pair if wrong(pair) else ()) for pair in pairs]


def test_a_healthy_cluster_passes_every_check_of_its_set_up(config):
    document = conclusion(config, check_setup(config, cluster()), [])
    assert {check["status"] for check in document["checks"]} == {"pass"}
    assert (document["verdict"], document["exclude"]) == ("pass", None)


@pytest.mark.parametrize(
    ("changes", "name", "status", "words"),
    [
        ({"tcp_fallback": "the verbs library cannot open a"}, "RDMA", "fail", "would fall back to TCP, since the"),
        ({"rdma_doubt": "ibv_devinfo is not installed"}, "RDMA", "warn", "not installed"),
        ({"gpus": (MI300X,) * 7}, "GPUs", "fail", "found 7 x AMD Instinct MI300X"),
        ({"gpus": (Gpu("amd", "AMD Instinct MI325X", "gfx942", 256),) * 8}, "GPUs", "fail", "not 8 x mi300x"),
        ({"gpus": (dataclasses.replace(MI300X, memory_gib=24),) * 64}, "GPU memory", "fail", "24 GiB, not 192"),
        ({"used_gib": 80}, "GPU memory", "warn", "80 GiB of GPU 0"),
        ({"torch_problem": "torch 2.13.0 sees 0 GPUs"}, "torch", "fail", "sees 0 GPUs"),
        ({"versions": VERSIONS | {"torch": "2.11.0"}}, "versions", "fail", "torch is 2.11.0 (elsewhere 2.12.0"),
        ({"versions": VERSIONS | {"kernel": "5.15"}}, "versions", "warn", "kernel is 5.15"),
        ({"numa_balancing": True}, "NUMA balancing", "warn", "on"),
        ({"open_files": 1024}, "open files", "warn", "at most 1024"),
        ({"locked_bytes": 65536}, "locked memory", "fail", "at most 64 KiB"),
        ({"locked_bytes": 65536, "has_rdma": False}, "locked memory", "warn", "at most 64 KiB"),
        ({"folder_problem": "cannot write in it"}, "run folder", "fail", "cannot write"),
    ],
)
def test_each_fault_is_found_on_its_node_and_has_a_fix(config, changes, name, status, words):
    checks = check_setup(config, cluster(**changes))
    (found,) = [check for check in checks if check.status != "pass"]
    assert (found.name, found.status, found.nodes) == (name, status, ("c",))
    assert words in found.detail
    assert found.fix
    assert conclusion(config, checks, [])["exclude"] == ("launcher.exclude=c" if status == "fail" else None)


def test_a_fault_that_every_node_has_excludes_none(config):
    document = conclusion(config, check_setup(config, cluster(NODES, torch_problem="it is built for CPUs only")), [])
    assert (document["verdict"], document["exclude"]) == ("fail", None)


def test_a_rank_that_dies_names_its_node_and_ranks_that_wait_do_not(config):
    document = {"devices": [vars(each) for each in cluster()]}
    waiting = [RankError(rank, "waited for the other ranks for 180 s") for rank in (0, 8)]
    assert broken_nodes(config, document, [RankError(17, "killed by SIGBUS", is_cause=True), *waiting]) == ["c"]
    assert broken_nodes(config, {}, [RankError(9, "HIP error", host="b.example"), *waiting]) == ["b.example"]
    assert broken_nodes(config, document, waiting) == []
    assert broken_nodes(config, document, [RankError(rank, "hung", is_cause=True) for rank in range(32)]) == []


def test_nodes_that_were_already_excluded_stay_so(config):
    config = dataclasses.replace(config, launcher=dataclasses.replace(config.launcher, exclude="n[1-2]"))
    document = conclusion(config, check_setup(config, cluster(("b", "d"), gpus=())), [])
    assert document["exclude"] == "'launcher.exclude=n[1-2],b,d'"


@pytest.mark.parametrize(("speed", "status"), [(570, "pass"), (450, "warn"), (250, "fail")])
def test_one_slow_gpu_or_most_of_the_job_is_held_against_the_rest(config, speed, status):
    for slow, nodes in ((1, ("b",)), (8, ("b",)), (11, ("a", "b"))):
        speeds = [Speed(f"GPU {at}", "ab"[at // 8], speed if at >= 16 - slow else 600) for at in range(16)]
        check = check_devices(config, "matmul", "TFLOP/s", speeds)
        assert (check.status, check.nodes) == (status, () if status == "pass" else nodes)


def test_nodes_that_are_all_slow_inside_fall_short_of_the_reference(config):
    assert check_inside_nodes(config, [Exchange((node,), SIZE, 290) for node in NODES]).status == "pass"
    check = check_inside_nodes(config, [Exchange((node,), SIZE, 100) for node in NODES])
    assert (check.status, check.avoid) == ("fail", False)


@pytest.mark.parametrize("nodes", [NODES[:3], NODES, tuple("abcdefghi")])
def test_a_slow_adapter_is_blamed_on_its_node_and_not_on_its_partners(config, nodes):
    check = check_links(config, links(lambda pair: 40 if "c" in pair else 300, nodes))
    assert (check.status, check.nodes, check.avoid) == ("fail", ("c",), True)


def test_one_slow_link_or_a_slow_network_blames_no_node(config):
    assert check_links(config, links(lambda pair: 300)).status == "pass"
    one = check_links(config, links(lambda pair: 200 if set(pair) == {"a", "d"} else 300))
    assert (one.status, one.nodes, "a to d" in one.detail) == ("warn", (), True)
    every = check_links(config, links(lambda pair: 3))
    assert (every.status, every.nodes, "TCP" in every.fix) == ("warn", (), True)


def test_wrong_sums_are_traced_to_the_node_that_every_bad_group_has(config):
    everywhere, fine = Exchange(NODES, SIZE, 1, NODES), [Exchange((node,), SIZE, 1) for node in NODES]
    assert check_values(fine, links(len, wrong=lambda pair: "b" in pair), everywhere, 32).nodes == ("b",)
    assert check_values([Exchange(("d",), SIZE, 1, ("d",))], links(len), everywhere, 32).nodes == ("d",)
    unclear = check_values(fine, links(len), everywhere, 32)
    assert (unclear.status, unclear.nodes) == ("fail", ())
    assert check_values(fine, links(len), Exchange(NODES, SIZE, 1), 32).status == "pass"


@pytest.mark.parametrize("count", range(1, 10))
def test_enough_partners_time_every_pair_once_and_no_node_twice_at_a_time(count):
    nodes = list("abcdefghi"[:count])
    rounds = pairings(nodes, count)
    assert sorted(tuple(sorted(pair)) for each in rounds for pair in each) == list(itertools.combinations(nodes, 2))
    assert all(len({node for pair in each for node in pair}) == 2 * len(each) for each in rounds)
    few = [node for each in pairings(nodes, 2) for pair in each for node in pair]
    assert all(min(2, count - 1) <= few.count(node) <= 3 for node in nodes)


def test_a_folder_that_is_full_or_is_the_nodes_own_is_noticed(tmp_path, monkeypatch):
    def as_rank(rank):
        return probes.folder_problem(tmp_path, SimpleNamespace(rank=rank, gather=lambda value: [value]))

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(probes, "_VISIBLE_WITHIN_SECONDS", 0)
    assert as_rank(0) is None
    assert "does not see" in as_rank(1)
    monkeypatch.setattr(probes.os, "fsync", full)
    assert "No space left" in as_rank(0)
    assert list(tmp_path.iterdir()) == []


def test_a_torch_for_other_hardware_is_a_finding_and_not_a_crash(config, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.version, "hip", None)
    for cuda, words in ((None, "CPUs only"), ("13.0", "NVIDIA GPUs")):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        device, problem = probes.own_device(config)
        assert device.type == "cpu"
        assert problem.endswith(words)


@pytest.mark.parametrize(("without", "status"), [(["c"], "fail"), (NODES, "warn")])
def test_a_node_without_the_others_adapters_fails_and_a_cluster_without_any_is_warned_of(config, without, status):
    ranks = [dataclasses.replace(each, has_rdma=each.node not in without) for each in cluster()]
    (found,) = [check for check in check_setup(config, ranks) if check.status != "pass"]
    assert (found.name, found.status, "TCP" in found.detail) == ("RDMA", status, True)
