import json

import pytest

from primus import api
from primus.config.convert import updated
from primus.errors import Refusal
from primus.kernels.context_parallel import uses_ring
from primus.plan.long_context import context_of
from primus.runs.folder import RunFolder
from primus.runs.migrate import upgrade_config
from primus.weights.exported_settings import exported_settings
from tests.plan.test_named_model import GPT2, LLAMA_8B, MIXTRAL, QWEN2_7B, QWEN3_06B
from tests.support.chats import write_chat_model, write_lines
from tests.support.configs import plan, resolved

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
QWEN3 = QWEN3_06B | {"max_position_embeddings": 40960}
QWEN2, MISTRAL = (each | {"max_position_embeddings": 32768} for each in (QWEN2_7B, MIXTRAL))


@pytest.fixture
def planned(tmp_path):
    (tmp_path / "text.txt").write_text("Some text.")

    def plan_for(settings, line="", data=f"data=text data.path={tmp_path}/text.txt"):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        (tmp_path / "model.safetensors").touch()
        return api.check(api.compose(f"task=plan model={tmp_path} hw=mi355x {data} {line}".split()))

    return plan_for


def exported(config, base):
    return exported_settings(config, {"config.json": base} if base else {}, None, None)["config.json"]


@pytest.mark.parametrize("rope", [{"rope_scaling": YARN}, {"rope_parameters": YARN | {"rope_theta": 1e6}}])
def test_a_qwen3_whose_config_has_yarn_stays_on_torchtitan_and_takes_its_whole_context(planned, rope):
    config = planned(QWEN3 | rope, "train.seq_len=131072").config
    assert (config.backend.name, config.model.rope_scaling, config.model.rope_original_len) == ("torchtitan", 4, 32768)
    assert exported(config, QWEN3 | rope)["max_position_embeddings"] == 40960


def test_a_yarn_that_torchtitan_lacks_goes_to_transformers_and_megatron_refuses_any(planned):
    assert planned(QWEN3 | {"rope_scaling": YARN | {"attention_factor": 1.0}}).config.backend.name == "transformers"
    with pytest.raises(Refusal, match=r"no YaRN for a Qwen3.*Use backend=torchtitan"):
        planned(QWEN3 | {"rope_scaling": YARN}, "backend=megatron")


@pytest.mark.parametrize("base", [QWEN3, QWEN2, QWEN2 | {"rope_scaling": YARN | {"factor": 2.0}}])
def test_a_factor_alone_gives_the_config_of_qwens_model_cards(planned, base):
    settings = exported(planned(base, "model.rope_scaling=4 train.seq_len=65536").config, base)
    assert (settings["rope_scaling"], settings["max_position_embeddings"]) == (YARN, 131072)


@pytest.mark.parametrize(
    ("settings", "line", "message"),
    [
        (QWEN3, "train.seq_len=65536", r"of 40,960 tokens.*=40960 or less.*rope_scaling=2;.*context_len=65536"),
        (QWEN3, "train.seq_len=131072 model.rope_scaling=2", r"of 65,536 tokens.*rope_scaling=4;"),
        (QWEN3 | {"rope_scaling": YARN}, "train.seq_len=262144", r"of 131,072 tokens.*rope_scaling=8;"),
        (LLAMA_8B | {"max_position_embeddings": 131072}, "train.seq_len=262144", r"of 131,072 tokens.*scaling=32;"),
        (MISTRAL, "train.seq_len=65536", r"=32768 or less; or train past it"),
        (MISTRAL, "train.seq_len=65536 model.context_len=49152", r"of 49,152 tokens"),
        (MISTRAL, "model.rope_scaling=2", "has no meaning"),
        (GPT2, "model.context_len=2048", "table of 1,024 positions"),
    ],
)
def test_published_weights_are_not_trained_past_their_context(planned, settings, line, message):
    with pytest.raises(Refusal, match=message):
        planned(settings, line)


@pytest.mark.parametrize("base", [QWEN3, MISTRAL])
def test_a_longer_context_that_was_asked_for_or_learnt_from_scratch_is_exported(planned, base):
    asked = planned(base, "train.seq_len=49152 model.context_len=65536").config
    assert exported(asked, base) == base | {"max_position_embeddings": 65536}
    from_scratch = planned(base, "train.seq_len=49152 checkpoint.init_from=null").config
    assert exported(from_scratch, None)["max_position_embeddings"] == 49152


def test_a_branch_may_take_the_length_that_an_earlier_release_trained_its_parent_at(planned, tmp_path):
    parent = updated(planned(MISTRAL).config, {"train.seq_len": 49152})
    (folder := RunFolder(tmp_path / "run")).path.mkdir()
    folder.write_config(parent)
    folder.result_file.touch()
    assert context_of(parent) == 32768
    assert context_of(updated(parent, {"branch.parent": str(folder.path)})) == 49152


def test_a_benchmark_past_the_context_is_only_told_so(planned):
    assert any("context of 40,960" in note for note in planned(QWEN3, "train.seq_len=65536", "data=mock").notes)


def test_a_packed_sample_may_pass_the_context_and_a_conversation_may_not(tmp_path):
    model = write_chat_model(tmp_path / "model", "llama", max_position_embeddings=128)

    def launch(length):
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b" * length}]
        chats = write_lines(tmp_path / f"{length}.jsonl", [{"messages": turns}] * 4)
        line = f"model={model} hw=cpu data=chat data.path={chats} data.cache_dir={tmp_path} train.seq_len=512"
        return api.check(api.compose(line.split())).config

    base = json.loads((model / "config.json").read_text())
    assert exported(launch(40), base)["max_position_embeddings"] == 128
    with pytest.raises(Refusal, match=r"context of 128 tokens, and a conversation has 2\d\d"):
        launch(200)


@pytest.mark.parametrize(
    ("line", "is_ring"),
    [
        ("parallelism.cp=2", False),
        ("parallelism.cp=2 kernels.context=ring", True),
        ("parallelism.cp=2 +backend.overrides.parallelism.context_parallel_rotate_method=alltoall", True),
        ("parallelism.cp=8", True),
        ("parallelism.cp=8 data.isolate_documents=true", False),
        ("parallelism.cp=8 backend=transformers", False),
    ],
)
def test_a_ring_is_taken_if_asked_for_or_if_it_can_run_and_the_heads_do_not_divide(line, is_ring):
    found = plan(
        f"task=plan model=llama3_tiny model.n_heads=4 model.n_kv_heads=2 hw=mi300x data=hub data.path=a/b {line}"
    )
    assert uses_ring(found.config) == is_ring
    assert any("padded to 8" in note for note in found.notes) == ("cp=8" in line and not is_ring)


def test_a_stored_run_keeps_its_ring_and_its_rotary_embedding():
    ring = {"backend.name": "torchtitan", "parallelism.cp": 2}
    assert upgrade_config(ring, 3, [])["kernels.context"] == "ring"
    assert upgrade_config(ring | {"kernels.context": "auto"}, 3, [])["kernels.context"] == "auto"
    ignored = {"backend.name": "transformers", "model.family": "qwen3", "model.rope_scaling": 4.0}
    assert upgrade_config(ignored, 3, [])["model.rope_scaling"] == 1
    assert resolved("model=qwen3_tiny").model.rope_original_len == 8192, "a repeated command must be the same run"
