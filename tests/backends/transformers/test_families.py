"""Each architecture trains as it does in plain transformers, on one rank and on two."""

import functools

import pytest

from primus import api
from tests.backends.transformers import cases
from tests.support.command import write_prose
from tests.support.tiny_models import load, write_model

pytestmark = pytest.mark.slow
COMMON = ("qwen2", "mixtral", "gemma3_text", "gpt_oss", "cohere", "mamba", "gpt2")
OTHERS = ("mistral", "phi3", "olmo2", "gemma2", "granite", "phi", "gpt_neox", "opt", "qwen2_moe", "phimoe")
OTHERS += ("deepseek_v3",)
PUBLISHED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
EVERY = [
    *COMMON,
    *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in OTHERS),
    *(pytest.param(name, marks=[pytest.mark.exhaustive, pytest.mark.network]) for name in PUBLISHED),
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @functools.cache
    def of_group(group):
        scratch = tmp_path_factory.mktemp
        sources = {each: each if "/" in each else str(write_model(scratch(each), each, "100KB")) for each in group}
        # Trained weights get text and a rate to fine-tune at. On random tokens they magnify rounding so much that
        # the library's own float32 gradient norm is 1.3e-4 from its float64 one.
        text = f"data=text data.path={write_prose(scratch('text') / 'book.txt', 20_000)} optimizer.lr=3e-5"
        lines = {each: f"model={sources[each]} {text if group == PUBLISHED else ''}" for each in group}
        alone = {each: [sources[each], lines[each]] for each in group}
        two = {each: [lines[each], str(scratch("checkpoint"))] for each in group}
        ran = cases.run_cases(1, cases.against_the_library, alone), cases.run_cases(2, cases.interrupted, two)
        return sources, *ran

    def of(kind, part):
        group = next(each for each in (COMMON, OTHERS, PUBLISHED) if kind in each)
        return dict(zip(("source", "alone", "two ranks"), of_group(group), strict=True))[part][kind]

    return of


@pytest.mark.parametrize("kind", EVERY)
def test_the_first_loss_and_gradient_norm_are_those_of_plain_transformers(outcome, kind):
    alone = outcome(kind, "alone")
    assert alone["facts"]["self_check"]["passed"], alone["facts"]
    assert alone["first"] == pytest.approx(alone["library"], rel=1e-4)


@pytest.mark.parametrize("kind", EVERY)
def test_two_ranks_equal_one(outcome, kind):
    alone, (first, second, *_) = outcome(kind, "alone"), outcome(kind, "two ranks")
    assert first == pytest.approx(alone["first"], rel=1e-4)
    assert second == pytest.approx(alone["second"], rel=1e-4)


@pytest.mark.parametrize("kind", EVERY)
def test_what_a_checkpoint_holds_is_enough_to_go_on_bit_for_bit(outcome, kind):
    steps = outcome(kind, "two ranks")
    assert steps[4:] == steps[2:4]


@pytest.mark.parametrize("kind", EVERY)
def test_the_plan_counts_the_parameters_that_transformers_builds(outcome, kind):
    source = outcome(kind, "source")
    assert api.plan([f"model={source}", "backend=transformers"]).parameters == load(source).num_parameters()


@pytest.mark.parametrize(("kind", "attention"), [("qwen2", "primus"), ("gemma3_text", "primus"), ("gpt_oss", "primus")])
def test_our_attention_is_used_where_the_model_allows(outcome, kind, attention):
    assert outcome(kind, "alone")["facts"]["attention"] == attention
