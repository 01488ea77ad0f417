"""The native options, the models and the recipes, held against TorchTitan itself."""

import dataclasses
import typing

import pytest
import torch

from primus.backends.torchtitan.native_options import native_options
from primus.backends.torchtitan.overrides import known_options
from primus.config.groups import Catalog, shipped
from primus.config.keys import flatten
from primus.families import parameters
from primus.families.decoder import flops_per_token
from primus.importing.torchtitan import defaults
from tests.support.configs import resolved

pytestmark = pytest.mark.usefixtures("torchtitan")
RECIPES = sorted(f"{path.parent.name}/{path.stem}" for path in shipped("conf").glob("recipe/torchtitan/*/mi*.yaml"))
FLAVOURS = {
    "llama3_8b": "8B",
    "llama3_70b": "70B",
    "llama3_405b": "405B",
    "deepseek_v3_16b": "16B",
    "deepseek_v3_236b": "236B",
    "deepseek_v3_671b": "671B",
    "qwen3_0.6b": "0.6B",
    "qwen3_8b": "8B",
    "qwen3_32b": "32B",
    "qwen3_30b_a3b": "30B-A3B",
}
OF_TORCHTITAN = [name for name in Catalog().options("model") if not name.startswith(("wan", "gpt_oss", "mixtral"))]
# The published models' parameter counts.
PARAMETERS = {
    "llama3_8b": 8_030_261_248,
    "llama3_70b": 70_553_706_496,
    "llama3_405b": 405_853_388_800,
    "deepseek_v3_16b": 15_706_484_224,
    "qwen3_0.6b": 596_049_920,
    "qwen3_8b": 8_190_735_360,
    "qwen3_32b": 32_762_123_264,
    "qwen3_30b_a3b": 30_532_122_624,
    "qwen3_235b_a22b": 235_093_634_560,
    "smollm2_135m": 134_515_008,
}
# AMD's local batch and its global batch on 8 GPUs, in BF16 and then in FP8.
AMD_BATCHES = {
    "llama3_8b": {"mi300x": (4, 32, 5, 40), "mi325x": (5, 40, 7, 56), "mi355x": (6, 48, 8, 64)},
    "llama3_70b": {"mi300x": (2, 16, 1, 8), "mi325x": (3, 48, 3, 24), "mi355x": (6, 48, 6, 96)},
}


def dry(line):
    return resolved(f"{line} dry_run=true")


def on_meta(config):
    from primus.backends.torchtitan.models import build_model, job_config, model_args

    args = model_args(config)
    args.update_from_config(job_config(config))
    with torch.device("meta"):
        return build_model(config, args), args


def test_the_list_of_options_is_torchtitans():
    from torchtitan.config import JobConfig

    def kinds(annotation):
        origin, members = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Literal:
            return [f"={word}" for word in members]
        if origin in (None, list):
            return [annotation.__name__.removesuffix("Type")]
        return [kind for member in members for kind in kinds(member)]

    def walk(cls, prefix=""):
        for field in dataclasses.fields(cls):
            if dataclasses.is_dataclass(field.type):
                yield from walk(field.type, f"{prefix}{field.name}.")
            else:
                yield prefix + field.name, kinds(field.type)

    assert known_options() == dict(walk(JobConfig))
    assert defaults() == flatten(dataclasses.asdict(JobConfig()))


def test_every_gpu_has_its_recipes():
    assert len(RECIPES) == 3 * (6 * 2 + 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", [pytest.param(each, marks=[pytest.mark.exhaustive] * ("mi355x" not in each)) for each in RECIPES]
)
def test_torchtitan_accepts_a_recipe_and_builds_a_model_of_the_right_size(recipe):
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims
    from torchtitan.protocols.model_converter import build_model_converters

    from primus.backends.torchtitan.fp8 import converted_layers
    from primus.backends.torchtitan.models import job_config

    name, (hw, precision) = recipe.split("/")[0], recipe.split("/")[1].split("_")
    config = dry(f"model={name} hw={hw} precision={precision} nodes={16 if '405b' in name or '235b' in name else 1}")
    assert config.recipe == f"torchtitan/{recipe}"

    flags = ["--job.dump_folder", "."]
    for option, value in native_options(config).items():
        section, _, last = option.rpartition(".")
        if isinstance(value, bool):
            flags.append(f"--{section}.{'' if value else 'no-'}{last}")
        else:
            flags += [f"--{option}", ",".join(value) if isinstance(value, list) else str(value)]
    parsed, ours = ConfigManager().parse_args(flags), job_config(config)
    assert parsed.to_dict() == ours.to_dict()

    layout = config.parallelism
    dims = ParallelDims(
        layout.dp_replicate, layout.dp_shard, layout.cp, layout.tp, layout.pp, layout.ep, 1, config.world_size
    )
    model, _ = on_meta(config)
    build_model_converters(parsed, dims).convert(model)
    assert sum(weight.numel() for weight in model.parameters()) == PARAMETERS[name]
    dense_layers = 4 if "_a" in name else 6  # Qwen3's mixtures of experts have only their attention's
    assert (len(converted_layers(model)) >= dense_layers * config.model.n_layers) == (precision == "fp8")


@pytest.mark.parametrize("model", AMD_BATCHES)
@pytest.mark.parametrize("hw", ["mi300x", "mi325x", "mi355x"])
def test_a_recipe_has_amds_batch(model, hw):
    configs = [dry(f"model={model} hw={hw} precision={precision} tune=false") for precision in ("bf16", "fp8")]
    batches = [size for each in configs for size in (each.train.local_batch_size, each.global_batch_size)]
    assert tuple(batches) == AMD_BATCHES[model][hw]


@pytest.mark.slow
@pytest.mark.parametrize("name", OF_TORCHTITAN)
def test_a_models_shape_and_counts_are_those_of_torchtitans_own(name):
    from torchtitan.protocols.train_spec import get_train_spec

    from primus.backends.torchtitan.models import job_config

    config = dry(f"model={name} hw=mi355x")
    model, args = on_meta(config)
    assert parameters(config.model) == sum(weight.numel() for weight in model.parameters())
    if name in PARAMETERS:
        assert parameters(config.model) == PARAMETERS[name]
    # TorchTitan leaves a tied output layer's multiplication out.
    tied = 6 * config.model.vocab_size * config.model.dim * config.model.tie_embeddings
    seq_len = config.train.seq_len
    assert flops_per_token(config.model, seq_len) == args.get_nparams_and_flops(model, seq_len)[1] + tied

    if name in FLAVOURS:
        spec = get_train_spec(config.model.family)
        flavour = spec.model_args[FLAVOURS[name]]
        flavour.update_from_config(job_config(config))
        with torch.device("meta"):
            stock = spec.model_cls(flavour)
        shapes = [{name: each.shape for name, each in built.state_dict().items()} for built in (model, stock)]
        assert shapes[0] == shapes[1]
        assert args.rope_theta == flavour.rope_theta
        if config.model.n_moe_layers:
            assert dataclasses.replace(flavour.moe_args, use_grouped_mm=args.moe_args.use_grouped_mm) == args.moe_args


def test_a_native_override_reaches_torchtitan():
    from primus.backends.torchtitan.models import job_config

    assert job_config(resolved("+backend.overrides.training.max_norm=0.5")).training.max_norm == 0.5
