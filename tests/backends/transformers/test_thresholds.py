"""Windows and thresholds: packed or padded documents train as they would alone, and the self-check verifies it."""

import contextlib
from pathlib import Path

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from primus import api
from primus.backends.transformers import attention, causal_lm, description, documents
from primus.backends.transformers.miniatures import miniatures
from primus.backends.transformers.thresholds import lowered
from primus.errors import Refusal, RunFailure
from primus.training.patching import replaced
from tests.backends.transformers.cases import run_cases
from tests.backends.transformers.thresholds import CASES, LIMIT, chats_line, engine_of, step_and_library
from tests.support.tiny_models import load, write_model

FAULTS = {
    "temperature": lambda: replaced(attention, _with_temperature=lambda _, query, __: query),
    "rotary table": lambda: replaced(documents, rotary_tables_by_length=lambda *_: contextlib.nullcontext()),
}
FAR = 80
"""A threshold past the self-check's samples, and within the run's."""


def outcome(line):
    try:
        return engine_of(line).facts
    except RunFailure as failure:
        return str(failure)


def with_fault(folder, fault, kind, fields, more=""):
    with FAULTS[fault]():
        return outcome(f"{chats_line(folder, kind, **fields)} {more}")


def with_default_attention_that_sees_ahead(folder):
    """Builds a model whose default attention sees ahead. Primus's path is made to fail too, so the run falls back."""
    transformers.AttentionInterface.register(
        "sdpa", lambda *args, **named: sdpa_attention_forward(*args, **named | {"is_causal": False})
    )
    try:
        with replaced(causal_lm, linear_cross_entropy=None):
            return outcome(f"model={write_model(Path(folder), 'qwen2')}")
    finally:
        transformers.AttentionInterface.register("sdpa", sdpa_attention_forward)


def encoder(folder):
    with replaced(description, _check_causal=lambda *_: None):  # as for an encoder that the launch does not know
        return outcome(f"model={write_model(Path(folder), 'bert')}")


def decoding_error(folder):
    """Returns the largest error in the logits of two prompts, of which only one passes LongRoPE's limit."""
    engine = engine_of(chats_line(folder, "phi3"))
    model, state, errors = load(Path(folder, "phi3")), {}, []
    tokens, is_token = torch.randint(256, (2, LIMIT + 3)), torch.arange(LIMIT + 3) >= torch.tensor([[0], [10]])
    for end in range(LIMIT - 1, LIMIT + 4):
        ours = engine._root.next_logits(tokens[:, :end], is_token[:, :end], state)
        alone = [model(tokens[None, row, first:end]).logits[0, -1] for row, first in enumerate((0, 10))]
        errors.append((ours - torch.stack(alone)).abs().max().item())
    return max(errors)


def call(case):
    name, *arguments = case
    return (step_and_library if name == "step_and_library" else globals()[name])(*arguments)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    def case(name, *arguments):
        return [name, str(tmp_path_factory.mktemp("model")), *arguments]

    recomputed = "train.activation_checkpoint=full"
    cases = {f"{kind} {packed}": case("step_and_library", kind, packed, recomputed) for kind, packed in CASES}
    longrope = {"original_max_position_embeddings": FAR}
    cases["temperature"] = case("with_fault", "temperature", "llama4_text", {"floor_scale": FAR})
    cases["out of reach"] = case("with_fault", "temperature", "llama4_text", {"floor_scale": 8192})
    cases["rotary table"] = case("with_fault", "rotary table", "phi3", longrope, "data.pack=false")
    cases |= {name: case(name) for name in ("with_default_attention_that_sees_ahead", "encoder", "decoding_error")}
    return run_cases(1, call, cases)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_packed"), CASES)
def test_a_step_has_the_loss_and_gradient_of_each_document_alone(results, kind, is_packed):
    found = results[f"{kind} {is_packed}"]
    assert found["passed"]
    assert found["ours"] == pytest.approx(found["library"], rel=2e-5)


@pytest.mark.slow
def test_the_self_check_finds_a_fault_past_any_threshold_that_the_run_can_reach(results):
    assert "cannot keep packed conversations apart" in results["temperature"]
    assert "padding changes what phi3 computes" in results["rotary table"]
    assert results["out of reach"]["self_check"]["passed"]


@pytest.mark.slow
def test_a_fallback_that_sees_its_labels_is_passed_over(results):
    facts = results["with_default_attention_that_sees_ahead"]
    assert (facts["self_check"]["passed"], facts["attention"]) == (False, "eager")


@pytest.mark.slow
def test_a_model_that_is_not_causal_does_not_train(results, tmp_path):
    assert "would train while seeing its labels" in results["encoder"]
    with pytest.raises(Refusal, match="use_bidirectional_attention=true, so it would train while seeing its labels"):
        api.plan([f"model={write_model(tmp_path, 'gemma3_text', use_bidirectional_attention=True)}", "hw=cpu"])
    with pytest.raises(Refusal, match="is a bert encoder, so it would train while seeing its labels"):
        api.plan([f"model={write_model(tmp_path / 'bert', 'bert')}", "hw=cpu"])


@pytest.mark.slow
def test_an_answer_has_the_rotary_table_of_its_own_length(results):
    assert results["decoding_error"] < 1e-4


def test_a_threshold_is_found_under_a_name_that_is_not_known():
    fields = {"hidden_size": 512, "eos_token_id": 99, "far_reach": 300, "index_topk": 200, "floor_scale": 8192}
    assert lowered(fields, 1024, 16, only_known=False) == {"far_reach": 16, "index_topk": 16}
    assert lowered(fields, 1024, 16, only_known=True) == {"index_topk": 16}


def test_a_miniature_keeps_the_groups_of_experts_and_few_of_their_members(tmp_path):
    """GLM-4.5's class, routed as DeepSeek V3 is: 8 of 256 experts, from 4 of 8 groups."""
    routing = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    transformers.AutoConfig.for_model("glm4_moe", **routing).save_pretrained(tmp_path)
    config = api.plan([f"model={tmp_path}", "checkpoint.init_from=null", "hw=mi355x"]).config
    assert [each.moe.n_experts for each in miniatures(config, 16)][:2] == [32, 256]
