"""The models of `conf/model` that only transformers builds, and their recipes."""

import json

import pytest

from primus import api
from primus.families import parameters
from primus.weights.architectures import resized_settings, stored_settings
from tests.support.command import succeed
from tests.support.configs import resolved
from tests.support.tiny_models import write_model

# The totals of the published models' weight files, as plain tensors.
PARAMETERS = {
    "gpt_oss_20b": 20_914_757_184,
    "gpt_oss_120b": 116_829_156_672,
    "mixtral_8x7b": 46_702_792_704,
    "mixtral_8x22b": 140_620_634_112,
}
# The nodes, and AMD's local and global batch on them for MI355X, in BF16 and then in FP8.
AMD_BATCHES = {
    "gpt_oss_20b": (1, (8, 64, 10, 80)),
    "gpt_oss_120b": (4, (2, 64, 2, 64)),
    "mixtral_8x7b": (1, (4, 256, 2, 32)),
    "mixtral_8x22b": (4, (2, 128, 2, 128)),
}


def planned(line):
    return api.plan(f"hw=mi355x {line}".split()).config


def with_config(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "model.safetensors").touch()
    return folder


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_shipped_model_has_the_published_size_and_lends_its_recipe_to_a_model_of_its_shape(name, tmp_path):
    shipped = planned(f"model={name} nodes=4")
    assert parameters(shipped.model) == PARAMETERS[name]
    assert resized_settings(shipped.model) == stored_settings(shipped.model), "its sizes are those of its config"
    named = planned(f"model={with_config(tmp_path, stored_settings(shipped.model))} nodes=4")
    assert (named.recipe, named.parallelism.ep) == (f"transformers/{name}/mi355x_bf16", 8)


@pytest.mark.parametrize("name", AMD_BATCHES)
def test_a_recipe_has_amds_batch_and_expert_parallelism(name):
    nodes, batches = AMD_BATCHES[name]
    configs = [planned(f"model={name} nodes={nodes} precision={each} tune=false") for each in ("bf16", "fp8")]
    assert tuple(size for each in configs for size in (each.train.local_batch_size, each.global_batch_size)) == batches
    assert [each.parallelism.ep for each in configs] == [8, 8]


def test_the_starting_weights_config_replaces_a_shipped_models(tmp_path):
    theirs = stored_settings(resolved("model=mixtral_8x7b hw=mi355x task=plan").model) | {"sliding_window": 4096}
    config = resolved(f"model=mixtral_8x7b hw=mi355x dry_run=true checkpoint.init_from={with_config(tmp_path, theirs)}")
    assert resized_settings(config.model)["sliding_window"] == 4096


@pytest.mark.slow
def test_a_named_models_run_keeps_its_length_and_rate_where_the_defaults_are_others(tmp_path):
    line = f"model={write_model(tmp_path / 'base', 'llama')} checkpoint.init_from=null backend=toy checkpoint.every=2"
    succeed(f"{line} train.steps=2 train.seq_len=24 optimizer.lr=0.0123 run.dir={tmp_path / 'run'}")
    again = api.check(api.compose(f"{line} train.steps=3 run.dir={tmp_path / 'run'}".split())).config
    assert (again.train.seq_len, again.optimizer.lr) == (24, 0.0123)
