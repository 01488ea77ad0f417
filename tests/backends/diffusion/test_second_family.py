"""A diffusion family of one module and one YAML file plans, encodes, trains and samples, with Primus unchanged."""

import math
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from PIL import Image

from primus import plugins
from primus.config.compose import compose
from primus.config.groups import Catalog
from primus.config.overrides import Override
from primus.data.base import open_loader
from primus.data.video.listing import listed_files
from primus.errors import Refusal
from primus.families import parameters
from primus.plan.resolve import resolve
from primus.plugins import backend_of
from tests.backends.diffusion import toy_family

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
ONE_RANK = SimpleNamespace(rank=0, size=1, gather=lambda value: [value], progress=lambda *_: None, say=print)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    entry = EntryPoint("sketcher", f"{toy_family.__name__}:Sketcher", "primus.families")
    monkeypatch.setitem(plugins.installed(), ("families", "sketcher"), entry)
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/sketcher_tiny.yaml").write_text(toy_family.MODEL_FILE)

    def plan_with(keys):
        overrides = [Override(*each) for each in ({"model": "sketcher_tiny"} | keys).items()]
        return resolve(compose(overrides, Catalog.with_dirs([tmp_path / "conf"]), lambda: "cpu"))

    return plan_with


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_second_family_is_planned_by_its_own_sizes_and_refused_in_its_own_terms(plan):
    planned = plan({})
    assert planned.memory.parts["weights"] * 2**30 == 4 * (3 * 16 * 16 + 20 * 16)
    with pytest.raises(Refusal, match="4 pixels to a token"):
        plan({"data.height": 10})
    with pytest.raises(Refusal, match="cannot split a sample"):
        plan({"gpus_per_node": 2, "parallelism.cp": 2})


def test_a_second_family_trains_on_mock_data_with_checkpointed_blocks_in_bf16(plan, one_rank):
    config = plan({"precision": "bf16", "train.activation_checkpoint": "full"}).config
    engine = backend_of(config).build(config, CPU)
    assert sum(each.numel() for each in engine.weights().values()) == parameters(config.model)
    assert math.isfinite(engine.step(open_loader(config, 0).next_step()).loss)
    assert all(each.grad.to_local().any() for each in engine.trained_parameters().values())


def test_a_familys_conditioning_goes_through_the_cache_to_a_step_and_a_sample(plan, one_rank, tmp_path):
    (pictures := tmp_path / "pictures").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (24, 24), colour).save(pictures / f"{colour}.png")
        (pictures / f"{colour}.txt").write_text(f"all {colour}")
    keys = {"data": "video", "data.path": str(pictures), "data.cache_dir": str(tmp_path / "cache")}
    keys |= {"data.shuffle": False, "flow.caption_dropout": 0.0, "generate.every": 1, "run.dir": str(tmp_path / "run")}
    config = plan(keys).config
    config.folder.mkdir()
    backend_of(config).encode(config, CPU, ONE_RANK)
    assert listed_files(config.folder) == {file.name for file in (tmp_path / "cache").rglob("*.npy")}

    (batch,) = open_loader(config, 0).next_step()
    assert batch.latents.shape == (2, 3, 1, 3, 3)
    assert batch.conditioning["mean_colour"].tolist() == [[0, 0, 1], [1, 0, 0]]
    assert batch.conditioning["pooled"][:, 0].tolist() == [-len("all blue"), -len("all red")]
    assert batch.conditioning["text"][0, :, 0].tolist() == [8, 8, 0, 0, 0, 0]
    assert batch.sigmas.min() > 0.99  # under the family's shift of 3000, and not the config's

    engine = backend_of(config).build(config, CPU)
    assert math.isfinite(engine.step([batch]).loss)
    files = engine.generate_samples(config.folder, ONE_RANK).files
    assert {file.name: Image.open(file).size for file in files} == {
        "000-all-blue.png": (3, 3),
        "001-all-red.png": (3, 3),
    }
