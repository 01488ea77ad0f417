"""The experts' auxiliary loss and routing bias on padded samples, against transformers and the papers' formulas."""

import functools
import json
import math

import pytest
import torch

from tests.backends.ranks import run_cases
from tests.support.chats import write_chat_model
from tests.support.tiny_models import load, write_model

pytestmark = pytest.mark.slow
LENGTHS, EXPERTS, WEIGHT, RATE = [16, 5, 9, 12], 8, 0.5, 0.01
TOKENS = torch.randint(256, (4, 17), generator=torch.Generator().manual_seed(0))
LATENT = {"n_routed_experts": EXPERTS, "first_k_dense_replace": 0, "n_shared_experts": 1}
GROUPS = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "topk_method": "group_limited_greedy"}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "router_aux_loss_coef": WEIGHT},
    "deepseek_v2": LATENT | GROUPS | {"aux_loss_alpha": WEIGHT, "seq_aux": True},
    "deepseek_v3": LATENT,
}
FULL, BY_LAYER = "train.activation_checkpoint=full", "model.moe.aux_scope=layer"
MEGATRON, LIBRARY, ACCUMULATED = "backend=megatron", "backend=transformers", "train.grad_accum=2"
ONE_PASS, TWO_PASSES, EACH_ALONE = ((0, 1, 2, 3),), ((0, 2), (1, 3)), ((0,), (1,), (2,), (3,))
# Each case has its model, its keys, and the samples whose load is counted together.
CASES = [
    *(("qwen3_moe", line, ONE_PASS) for line in ("parallelism.ep=2", MEGATRON, f"{LIBRARY} {FULL}")),
    ("qwen3_moe", f"{BY_LAYER} parallelism.tp=2 {FULL}", ONE_PASS),
    ("qwen3_moe", f"{BY_LAYER} parallelism=ddp {ACCUMULATED}", TWO_PASSES),
    ("qwen3_moe", f"{BY_LAYER} {MEGATRON} parallelism.tp=2 parallelism.ep=2 {FULL}", ONE_PASS),
    ("deepseek_v2", f"parallelism.pp=2 {FULL}", EACH_ALONE),
    ("deepseek_v2", f"{MEGATRON} parallelism.pp=2 {FULL}", EACH_ALONE),
    ("deepseek_v2", f"{MEGATRON} parallelism.tp=2 train.activation_checkpoint=selective", EACH_ALONE),
    ("deepseek_v2", f"{LIBRARY} {ACCUMULATED}", EACH_ALONE),
    *(("deepseek_v3", f"{line} model.moe.bias_rate={RATE}", ()) for line in (FULL, MEGATRON, LIBRARY)),
]
FROZEN = [f"{backend} model.moe.bias_rate=0" for backend in ("", MEGATRON)] + [f"{LIBRARY} lora.rank=2"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_model(tmp_path_factory.mktemp(kind), kind, **fields) for kind, fields in MODELS.items()}


def case(folder, line):
    shared = f"model={folder} train.seq_len=16 train.global_batch_size=4 train.grad_accum=1 tune=false"
    return ["padded_step", f"{shared} {line}", TOKENS.tolist(), LENGTHS]


@pytest.fixture(scope="module")
def results(folders):
    lines = [(kind, line) for kind, line, _ in CASES] + [("deepseek_v3", line) for line in FROZEN]
    return run_cases(2, {f"{kind} {line}": case(folders[kind], line) for kind, line in lines})


@functools.cache
def expected(folder, passes, by_layer):
    """Runs each sample alone and without its padding, in transformers."""
    model, seen, summed = load(folder), [], 0
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, out: seen.append(out))
    for tokens, length in zip(TOKENS, LENGTHS, strict=True):
        logits = model(tokens[None, :length], use_cache=False).logits[0]
        summed += torch.nn.functional.cross_entropy(logits[1:], tokens[2 : length + 1], reduction="sum")
    figures, layers = {"loss": summed / (sum(LENGTHS) - len(LENGTHS))}, [seen[0::2], seen[1::2]]

    def load_of(layer, samples):
        return torch.cat([layer[each][2] for each in samples]).flatten().bincount(minlength=EXPERTS).float()

    def switch_loss(layer, samples):
        """Computes equation 23 of DeepSeek V2's report, weighed by the samples' fraction of the tokens."""
        counts, scores = load_of(layer, samples), torch.cat([layer[each][0] for each in samples]).softmax(-1)
        return EXPERTS * (counts / counts.sum() * scores.mean(0)).sum() * len(scores) / sum(LENGTHS)

    loads = [load_of(layer, range(len(LENGTHS))) for layer in layers]
    if passes and by_layer:
        figures["aux_loss"] = sum(switch_loss(layer, samples) for layer in layers for samples in passes)
    elif passes:
        is_token = torch.arange(16) < torch.tensor(LENGTHS)[:, None]
        figures["aux_loss"] = model(TOKENS[:, :-1], attention_mask=is_token, output_router_logits=True).aux_loss
    figures["loss"] = figures["loss"] + WEIGHT * figures.get("aux_loss", 0)
    figures["loss"].backward()
    figures["grad_norm"] = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    figures["expert_load_max"] = max(each.max() / each.mean() for each in loads)
    return {name: each.item() for name, each in figures.items()}, loads


def check_step(found, folder, kind, line, passes):
    figures, _ = expected(folder, passes, kind == "deepseek_v2" or BY_LAYER in line)
    assert ("aux_loss" in found) == bool(passes)
    assert {name: found[name] for name in figures} == pytest.approx(figures, rel=2e-5)


@pytest.mark.parametrize(("kind", "line", "passes"), CASES)
def test_a_step_has_the_published_loss_and_its_gradient_and_counts_no_padding(results, folders, kind, line, passes):
    check_step(results[f"{kind} {line}"], folders[kind], kind, line, passes)


@pytest.mark.parametrize("line", [line for kind, line, _ in CASES if kind == "deepseek_v3"])
def test_the_bias_rises_for_the_experts_that_too_few_tokens_chose(results, folders, line):
    signs = torch.stack([torch.sign(each.mean() - each) for each in expected(folders["deepseek_v3"], (), False)[1]])
    moves = torch.tensor(results[f"deepseek_v3 {line}"]["moves"])
    torch.testing.assert_close(moves, RATE * (signs - signs.mean(1, keepdim=True)))


@pytest.mark.parametrize("line", FROZEN)
def test_a_bias_that_is_not_trained_still_routes_and_stays(results, folders, line):
    found, (figures, _) = results[f"deepseek_v3 {line}"], expected(folders["deepseek_v3"], (), False)
    assert found["loss"] == pytest.approx(figures["loss"], rel=2e-5)
    assert found["moves"] == [[0] * EXPERTS] * 2


def test_dpo_stays_on_its_reference_at_a_rate_too_small_to_change_a_weight(tmp_path):
    write_chat_model(tmp_path / "base", "deepseek_v3", **LATENT)
    pairs = ({"prompt": f"Quay {n}?", "chosen": f"Berth {n}", "rejected": "No idea"} for n in range(4))
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    line = f"model={tmp_path}/base data=preference data.path={tmp_path}/pairs.jsonl data.cache_dir={tmp_path}/cache"
    line += " train.steps=3 optimizer.lr=1e-12 model.moe.bias_rate=0.1 checkpoint.every=0"
    ways = ("backend=torchtitan", "backend=transformers", "precision=fp8_delayed")
    found = run_cases(1, {each: ["preferences", f"{line} {each}", f"{tmp_path}/{at}"] for at, each in enumerate(ways)})
    for way in ways:
        assert found[way] == [pytest.approx([math.log(2), 0], abs=1e-5)] * 3
