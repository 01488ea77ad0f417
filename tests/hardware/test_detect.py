"""Reading the drivers' tools, and choosing `hw` from what they say."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from primus.config.groups import Catalog
from primus.hardware.detect import Gpu, local_gpus, parse_nvidia_smi, parse_rocminfo, visible
from primus.hardware.match import option_for
from tests.support.command import primus, succeed


def agent(number, name, product, kind, gib):
    pools = "".join(
        f"    Pool {pool}      \n      Size:      {size}({size:#x}) KB     \n"
        for pool, size in enumerate([gib * 2**20 - 16384] * 2 + [64], 1)
    )
    return (
        f"*******   \nAgent {number}    \n*******   \n  Name:    {name}   \n  Marketing Name:    {product}   \n"
        f"  Vendor Name:  AMD  \n  Device Type:    {kind}    \n  Pool Info:  \n{pools}"
        f"  ISA Info:  \n    ISA 1  \n      Name:    amdgcn-amd-amdhsa--gfx9-4-generic:sramecc+\n"
    )


def rocminfo(arch, product, gib, count=8):
    gpus = [agent(2 + number, arch, product, "GPU", gib) for number in range(count)]
    return "".join(["ROCk module is loaded\n", agent(1, "AMD EPYC 9654", "AMD EPYC 9654", "CPU", 1024), *gpus])


@pytest.mark.parametrize(
    ("arch", "product", "gib", "expected"),
    [
        ("gfx942", "AMD Instinct MI300X", 192, "mi300x"),
        ("gfx942", "AMD Instinct MI300X VF", 192, "mi300x"),
        ("gfx942", "AMD Instinct MI325X", 256, "mi325x"),
        ("gfx942", "AMD Radeon Graphics", 256, "mi325x"),
        ("gfx942", "", 192, "mi300x"),
        ("gfx942", "AMD Instinct MI300X", 24, "generic"),
        ("gfx942", "AMD Instinct MI308X", 192, "generic"),
        ("gfx950", "AMD Instinct MI350X", 288, "mi350x"),
        ("gfx950", "AMD Instinct MI355X", 288, "mi355x"),
        ("gfx950", "AMD Radeon Graphics", 288, "generic"),
        ("gfx90a", "AMD Instinct MI250X", 64, "generic"),
    ],
)
def test_an_amd_gpu_is_known_by_its_name_and_memory(arch, product, gib, expected):
    gpus = parse_rocminfo(rocminfo(arch, product, gib))
    assert gpus == [Gpu("amd", product, arch, pytest.approx(gib, abs=0.02))] * 8
    assert option_for(gpus[0], Catalog()) == expected


def test_only_the_nvidia_cards_whose_peak_we_know_are_named():
    rows = "NVIDIA H100 80GB HBM3, 9.0, 81559\nNVIDIA H200, 9.0, 143771\nNVIDIA H100 PCIe, 9.0, 81559\n"
    assert [option_for(gpu, Catalog()) for gpu in parse_nvidia_smi(rows)] == ["h100", "h200", "generic"]


@pytest.mark.parametrize(("mask", "count"), [("0,2", 2), ("", 0), ("-1", 0), ("1,9,2", 1), ("GPU-4f2a", 1)])
def test_a_mask_hides_gpus(mask, count):
    assert len(visible(parse_rocminfo(rocminfo("gfx942", "", 192)), {"HIP_VISIBLE_DEVICES": mask})) == count


@given(st.lists(st.sampled_from(rocminfo("gfx942", "X", 192, 1).splitlines()) | st.text()))
def test_any_output_gives_only_usable_gpus(lines):
    text = "\n".join(lines)
    assert all(gpu.memory_gib > 0 for gpu in parse_rocminfo(text) + parse_nvidia_smi(text))


@pytest.fixture
def four_mi325x(tmp_path, monkeypatch):
    (tmp_path / "rocminfo").write_text(
        f"#!/bin/sh\ncat <<END\n{rocminfo('gfx942', 'AMD Instinct MI325X', 256, 4)}END\n"
    )
    (tmp_path / "rocminfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    local_gpus.cache_clear()
    yield
    local_gpus.cache_clear()


def test_the_detected_gpu_picks_the_recipe_and_the_number_of_ranks(four_mi325x):
    config = succeed("model=llama3_8b dry_run=true format=json").json["config"]
    assert (config["recipe"], config["gpus_per_node"]) == ("torchtitan/llama3_8b/mi325x_bf16", 4)


def test_asking_for_other_or_more_gpus_says_what_was_found(four_mi325x):
    for line in ("hw=mi300x", "gpus_per_node=8"):
        assert "found 4 x AMD Instinct MI325X (gfx942, 256 GiB)" in primus(line).stderr
    assert "(gfx942) cannot run precision=mxfp8" in primus("hw=generic precision=mxfp8").stderr
