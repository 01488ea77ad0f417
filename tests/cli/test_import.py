"""The `import` verb, on the settings of TorchTitan 0.2.2's `train_configs` and AMD-AGI/Primus@fd1eeab's examples."""

import pytest
import yaml

from primus import api
from primus.config.convert import to_flat
from primus.config.keys import nest
from tests.support.command import primus, succeed

LLAMA = """
model = {name = "llama3", flavor = "8B", hf_assets_path = "./assets/hf/Llama-3.1-8B"}
optimizer = {name = "AdamW", lr = 3e-4, eps = 1e-8}
lr_scheduler.warmup_steps = 200
training = {local_batch_size = 1, seq_len = 8192, max_norm = 1.0, steps = 1000, dataset = "c4"}
compile = {enable = false, components = ["model", "loss"]}
activation_checkpoint = {mode = "selective", selective_ac_option = "op"}
quantize.linear.float8.filter_fqns = ["output"]
"""
DEEPSEEK = """
model = {name = "deepseek_v3", flavor = "16B", hf_assets_path = "./assets/hf/deepseek-moe-16b-base"}
optimizer.lr = 2.2e-4
lr_scheduler = {warmup_steps = 200, decay_ratio = 0.8, decay_type = "cosine", min_lr_factor = 0.1}
training = {local_batch_size = 4, seq_len = 4096, steps = 1000, dataset = "c4"}
parallelism = {pipeline_parallel_schedule = "Interleaved1F1B", expert_parallel_degree = 8}
activation_checkpoint = {mode = "selective", selective_ac_option = "op"}
compile = {enable = true, components = ["loss"]}
"""
AMD_LLAMA = {"lr_scheduler.warmup_steps": 10, "activation_checkpoint.mode": "none", "training.mock_data": False}
AMD_LLAMA |= {"training.seq_len": 8192, "training.steps": 50, "training.gc_freq": 100}
GATHERS = {
    "quantize.linear.float8.enable_fsdp_float8_all_gather": True,
    "quantize.linear.float8.filter_fqns": ["output"],
}
AMD_DEEPSEEK = {"optimizer.lr": 2.2e-4, "debug.moe_force_load_balance": True, "parallelism.expert_parallel_degree": 8}
AMD_DEEPSEEK |= {
    "lr_scheduler": {"warmup_steps": 200, "decay_ratio": 0.8, "decay_type": "cosine", "min_lr_factor": 0.1}
}
AMD_DEEPSEEK |= {"training.seq_len": 4096, "training.steps": 15, "training.dataset": "c4_test"}
AMD_MEGATRON = {"train_iters": 50, "micro_batch_size": 2, "global_batch_size": 128, "seq_length": 8192, "lr": "1.0e-5"}
AMD_MEGATRON |= {"min_lr": 0.0, "lr_warmup_iters": 2, "weight_decay": 0.1, "adam_beta2": 0.95, "mock_data": True}
AMD_MEGATRON |= {"overlap_grad_reduce": True, "gradient_accumulation_fusion": False, "norm_epsilon": 1e-6}
AMD_EXPERTS = AMD_MEGATRON | {"global_batch_size": 32, "seq_length": 4096, "expert_model_parallel_size": 8}
AMD_EXPERTS |= {"moe_router_force_load_balancing": True}
AMD_GPT_OSS = {"optimizer.lr": 2.2e-4, "lr_scheduler.warmup_steps": 10, "training.seq_len": 4096, "training.steps": 50}
AMD_GPT_OSS |= {"parallelism.expert_parallel_degree": 8, "primus_turbo.use_moe_fp8": False}
AMD_GPT_OSS |= {"activation_checkpoint.mode": "selective"}
BATCH = "training.local_batch_size"


def amd_file(folder, preset, overrides, framework="torchtitan", **more):
    module = {"framework": framework, "config": "pre_trainer.yaml", "model": preset, "overrides": nest(overrides)}
    (path := folder / "MI300X" / "theirs.yaml").parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump({"exp_name": "${NO_SUCH_NAME:mine}", "modules": {"pre_trainer": module}, **more}))
    return path


def imported(source, *words):
    answer = succeed(["import", source, "--to", source.parent / "ours.yaml", "--json"]).json
    return api.plan([answer["override"], *words]).config, answer["not_carried"]


def differences(ours, theirs):
    a, b = to_flat(ours), to_flat(theirs)
    return {key for key in a | b if a.get(key) != b.get(key)} - {"recipe", "experiment", "run.name"}


@pytest.mark.parametrize(
    ("recipe", "framework", "preset", "overrides"),
    [
        ("llama3_8b bf16", "torchtitan", "llama3.1_8B.yaml", AMD_LLAMA | {BATCH: 4}),
        ("llama3_8b fp8", "torchtitan", "llama3.1_8B-fp8.yaml", AMD_LLAMA | GATHERS | {BATCH: 5}),
        ("deepseek_v3_16b bf16", "torchtitan", "deepseek_v3_16b.yaml", AMD_DEEPSEEK | {BATCH: 6}),
        ("deepseek_v3_16b fp8", "torchtitan", "deepseek_v3_16b-fp8.yaml", AMD_DEEPSEEK | {BATCH: 8}),
        ("llama3_8b bf16", "megatron", "llama3.1_8B.yaml", AMD_MEGATRON),
        ("llama3_8b fp8", "megatron", "llama3.1_8B.yaml", AMD_MEGATRON | {"fp8": "hybrid"}),
    ],
)
def test_amds_settings_import_to_our_recipe(recipe, framework, preset, overrides, tmp_path):
    config, _ = imported(amd_file(tmp_path, preset, overrides, framework))
    model, precision = recipe.split()
    ours = api.plan(f"model={model} precision={precision} backend={framework} hw=mi300x tune=false".split()).config
    on_c4 = {"data.name", "data.kind", "checkpoint.on_stop"} if "training.mock_data" in overrides else set()
    assert (differences(config, ours), config.recipe, config.run.name) == (on_c4, None, "mine")


@pytest.mark.parametrize(
    ("recipe", "framework", "preset", "overrides"),
    [
        ("gpt_oss_20b bf16 transformers", "torchtitan", "gpt_oss_20b.yaml", AMD_GPT_OSS | {BATCH: 4}),
        ("gpt_oss_20b fp8 transformers", "torchtitan", "gpt_oss_20b-fp8.yaml", AMD_GPT_OSS | {BATCH: 6}),
        ("mixtral_8x7b bf16 transformers", "megatron", "mixtral_8x7B_v0.1.yaml", AMD_EXPERTS),
        ("qwen3_30b_a3b bf16 megatron", "megatron", "qwen3_30B_A3B.yaml", AMD_EXPERTS | {"global_batch_size": 256}),
    ],
)
def test_amds_mixtures_of_experts_import_with_our_recipes_batch_and_backend(
    recipe, framework, preset, overrides, tmp_path
):
    config, _ = imported(amd_file(tmp_path, preset, overrides, framework))
    model, precision, backend = recipe.split()
    ours = api.plan(f"model={model} precision={precision} backend={backend} hw=mi300x tune=false".split()).config
    same = ("model.", "backend.name", "parallelism.ep", "precision.experts", "optimizer.lr", "optimizer.warmup_steps")
    same += ("train.steps", "train.seq_len", "train.local_batch_size", "train.grad_accum", "train.even_routing")
    assert [key for key in differences(config, ours) if key.startswith(same)] == []


def test_what_only_megatron_has_is_listed_for_a_model_that_runs_on_transformers(tmp_path):
    recompute = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 4}
    more = recompute | {"pipeline_model_parallel_size": 2, "apply_rope_fusion": True, "fp8": "hybrid"}
    config, left = imported(amd_file(tmp_path, "gpt_oss_20B.yaml", AMD_EXPERTS | more, "megatron"))
    assert (config.parallelism.pp, config.backend.overrides, config.precision.name) == (1, {}, "fp8")
    listed = {"pipeline_model_parallel_size", "apply_rope_fusion", "recompute_num_layers", "model", "norm_epsilon"}
    assert left.keys() == listed


def test_recomputing_no_layer_is_no_recomputation(tmp_path):
    recompute = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 0}
    config, left = imported(amd_file(tmp_path, "llama3.1_8B.yaml", AMD_MEGATRON | recompute, "megatron"))
    assert (config.train.activation_checkpoint, left.keys()) == ("none", {"norm_epsilon"})


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        (LLAMA, "model=llama3_8b optimizer.decay=linear optimizer.min_lr_factor=0"),
        (DEEPSEEK, "model=deepseek_v3_16b train.local_batch_size=4 optimizer.decay_ratio=0.8"),
    ],
    ids=["llama", "deepseek"],
)
def test_torchtitans_settings_import_to_those_of_our_model(text, ours, tmp_path):
    (source := tmp_path / "theirs.TOML").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    config, left = imported(source, "hw=mi300x")
    ours += " recipe=none tune=false"
    rest = "hw=mi300x data=hub checkpoint.every=0 train.compile=false optimizer.warmup_steps=200"
    assert (differences(config, api.plan([*ours.split(), *rest.split()]).config), left) == (set(), {})


def test_what_is_not_imported_is_listed_and_torchtitans_own_options_are_passed_on(tmp_path):
    more = "comm.trace_buf_size = 5\nmine.own = 1\nparallelism.disable_loss_parallel = true\ndebug.seed = -4\n"
    (source := tmp_path / "theirs.toml").write_text(LLAMA.replace('"op"', '"2"') + more)
    config, left = imported(source, "hw=mi300x")
    assert left.keys() == {"comm.trace_buf_size", "mine.own", "debug.seed"}
    assert all(name in (tmp_path / "ours.yaml").read_text().partition("defaults:")[0] for name in left)
    native = {"activation_checkpoint.selective_ac_option": "2", "parallelism.disable_loss_parallel": True}
    assert config.backend.overrides == native


def test_megatrons_rarer_settings_are_imported_or_listed(tmp_path):
    more = {"recompute_activations": True, "bf16": False, "tensor_model_parallel_size": 2, "sequence_parallel": False}
    config, left = imported(
        amd_file(tmp_path, "llama3.1_8B.yaml", AMD_MEGATRON | more | {"mock_data": False}, "megatron")
    )
    assert (config.train.activation_checkpoint, config.precision.name, config.parallelism.tp) == (
        "selective",
        "fp32",
        2,
    )
    assert left.keys() == {"sequence_parallel", "mock_data", "norm_epsilon"}


def test_variables_and_extends_are_followed_and_a_secret_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPS", "77")
    monkeypatch.setenv("MY_TOKEN", "opensesame")
    overrides = AMD_MEGATRON | {"train_iters": "${STEPS:5}", "mock_data": False, "tokenizer_model": "${MY_TOKEN}"}
    base = amd_file(tmp_path, "llama3.1_8B.yaml", overrides | {"train_data_path": "0.3 /a 0.7 /b"}, "megatron")
    (child := base.with_name("child.yml")).write_text("extends: theirs.yaml\nmodules.pre_trainer.overrides.lr: 3e-4\n")
    config, left = imported(child)
    assert (config.train.steps, config.optimizer.lr, "tokenizer_model" in left) == (77, 3e-4, True)
    assert (config.data.kind, config.data.path, config.data.weights) == ("tokens", ("/a", "/b"), (0.3, 0.7))
    assert "opensesame" not in base.with_name("ours.yaml").read_text()


def test_an_unknown_model_must_be_given_and_an_edited_file_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = amd_file(tmp_path, "llama4_17Bx16E.yaml", AMD_LLAMA)
    assert "Primus ships no llama4 17bx16e" in succeed(["import", source]).stdout
    assert "model is left open" in primus("-cd conf +experiment=torchtitan_mi300x_theirs task=plan").stderr
    succeed(["import", source])
    (tmp_path / "conf/experiment/torchtitan_mi300x_theirs.yaml").write_text("seed: 1\n")
    assert primus(["import", source]).status == 2
    assert (tmp_path / "conf/experiment/torchtitan_mi300x_theirs.yaml").read_text() == "seed: 1\n"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.toml", "[training\n", "not valid TOML"),
        ("a.toml", "[project]\nname = 'x'\n", "none of TorchTitan's options"),
        ("a.toml", "training.steps = 'many'\n", "training.steps=many is not valid"),
        ("a.toml", "#" * 2**21, "over 1 MiB"),
        ("a.yaml", "train: {steps: 3}\n", "no experiment of AMD's Primus"),
        ("a.yaml", "modules: {pre_trainer: {framework: maxtext}}\n", "of maxtext"),
        ("a.yaml", "extends: a.yaml\n", "extends itself"),
        ("a.json", "{}", "neither"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_imported_is_named(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content)
    done = primus(["import", tmp_path / name, "--to", tmp_path / "out"])
    assert (done.status, expected in done.stderr, (tmp_path / "out").exists()) == (2, True, False), done.stderr
