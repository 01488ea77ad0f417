"""Reading the drivers' tools, and choosing `hw` from what they say."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from primus.config.groups import Catalog
from primus.hardware.detect import Gpu, local_gpus, parse_amd_smi, parse_nvidia_smi, parse_rocminfo, visible
from primus.hardware.match import option_for
from tests.support.command import primus, succeed
from tests.support.hosts import agent, amd_smi, rocminfo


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
    assert all(gpu.memory_gib > 0 for gpu in parse_rocminfo(text) + parse_nvidia_smi(text) + parse_amd_smi(text))


@pytest.fixture
def four_mi325x(host):
    host(rocminfo=rocminfo("gfx942", "AMD Instinct MI325X", 256, 4))


def test_the_detected_gpu_picks_the_recipe_and_the_number_of_ranks(four_mi325x):
    config = succeed("model=llama3_8b dry_run=true format=json").json["config"]
    assert (config["recipe"], config["gpus_per_node"]) == ("torchtitan/llama3_8b/mi325x_bf16", 4)


def test_asking_for_other_or_more_gpus_says_what_was_found(four_mi325x):
    for line in ("hw=mi300x", "gpus_per_node=8"):
        assert "found 4 x AMD Instinct MI325X (gfx942, 256 GiB)" in primus(line).stderr
    assert "(gfx942) cannot run precision=mxfp8" in primus("hw=generic precision=mxfp8").stderr


def dry_run(line=""):
    return succeed(f"{line} dry_run=true format=json").json


def test_a_partition_is_planned_with_its_own_memory_and_its_share_of_the_peak(host):
    host(rocminfo=rocminfo("gfx942", "AMD Instinct MI300X", 24, 64, units=38))
    shown = dry_run("hw=mi300x")
    hw = shown["config"]["hw"]
    assert (round(hw["memory_gib"]), hw["bf16_tflops"], shown["config"]["gpus_per_node"]) == (24, 1307 / 8, 64)
    assert "this machine has 64 x AMD Instinct MI300X (gfx942, 24 GiB)" in shown["notes"][0]
    assert "hw=mi300x has 24.0" in primus("hw=mi300x model=llama3_70b").stderr
    assert dry_run("hw=mi300x task=preflight")["config"]["hw"]["memory_gib"] == 192
    assert dry_run("hw=mi300x launcher=slurm")["config"]["hw"]["memory_gib"] == 192


@pytest.mark.parametrize(("units", "expected"), [(80, "generic"), (304, "mi300x")])
def test_a_nameless_card_is_told_by_its_compute_units(host, units, expected):
    host(rocminfo=rocminfo("gfx942", "AMD Radeon Graphics", 192, units=units))
    assert dry_run()["config"]["hw"]["name"] == expected
    assert ("could not start here" in " ".join(dry_run("hw=mi300x")["notes"])) == (expected == "generic")


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("builtin", [("gfx1036", ""), ("gfx1100", "APU")])  # HSA_OVERRIDE_GFX_VERSION renames it
def test_one_rank_runs_on_the_card_beside_an_integrated_gpu(host, place, builtin):
    agents = [agent(1, builtin[0], "AMD Radeon Graphics", "GPU", 62, units=2, properties=builtin[1])]
    agents.insert(place, agent(2, "gfx1100", "Radeon RX 7900 XTX", "GPU", 24, units=96))
    host(rocminfo="".join(agents))
    shown = dry_run()
    assert (shown["config"]["gpus_per_node"], round(shown["config"]["hw"]["memory_gib"])) == (1, 24)
    assert shown["environment"]["HIP_VISIBLE_DEVICES"] == str(place)
    assert "could not start" not in " ".join(shown["notes"])


def test_an_nvidia_card_beats_an_integrated_gpu(host):
    host(rocminfo=rocminfo("gfx1036", "AMD Radeon Graphics", 62, 1), nvidia_smi="NVIDIA H200, 9.0, 143771\n")
    assert dry_run()["config"]["hw"]["name"] == "h200"


@pytest.mark.parametrize("line", ["", "hw=mi300x"])
@pytest.mark.parametrize("mask", ["4,5", "1,2"])
def test_two_masks_that_undo_each_other_are_refused_by_name(host, monkeypatch, line, mask):
    host(rocminfo=rocminfo("gfx942", "AMD Instinct MI300X", 192, 2))
    for name in ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, mask)
    done = primus(line)
    assert done.status == 2
    assert f"ROCR_VISIBLE_DEVICES={mask} and CUDA_VISIBLE_DEVICES={mask}" in done.stderr
    assert dry_run("hw=cpu")["config"]["hw"]["name"] == "cpu"


def test_a_mask_past_the_last_gpu_is_refused_and_an_empty_one_means_the_cpu(four_mi325x, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4")
    assert "HIP_VISIBLE_DEVICES=4 names none of this machine's GPUs" in primus("").stderr
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "")
    local_gpus.cache_clear()
    assert dry_run()["config"]["hw"]["name"] == "cpu"


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"gpu_data": rows}])
def test_amd_smi_stands_in_for_rocminfo_and_its_gpus_are_masked_too(host, monkeypatch, wrap):
    host(amd_smi=json.dumps(wrap(amd_smi("gfx950", "AMD Instinct MI355X", 294896, 256))))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5,6")
    config = dry_run()["config"]
    assert (config["hw"]["name"], config["gpus_per_node"]) == ("mi355x", 3)
