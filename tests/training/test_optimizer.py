"""Every backend's optimizer, compared with PyTorch's own on whole copies of the weights."""

import functools

import pytest
import torch

from primus.errors import Refusal
from primus.training.optim.build import MATRICES, build_optimizers, kinds_of
from tests.backends.ranks import run_cases
from tests.support.configs import SMALL, plan, resolved
from tests.support.ranks import on_tier
from tests.support.tiny_models import write_model

RATE = "optimizer.lr=0.01 optimizer.max_grad_norm=0.5"
SHARED = f"{SMALL} {RATE} train.global_batch_size=8 train.local_batch_size=2"
MUON, BF16 = "optimizer.algorithm=muon optimizer.no_decay=[norms,embeddings]", "optimizer.state_dtype=bfloat16"
EXPERTS = "model=deepseek_v3_tiny model.moe.n_experts=4"
TP, PP, DDP = "parallelism.tp=2", "parallelism.pp=2", "parallelism=ddp"
MEGATRON, TIED = "backend=megatron", "model.tie_embeddings=true"
WAN = f"model=wan2.1_tiny {RATE} precision=bf16"
# By the number of ranks. `{gpt2}` stands for the folder of such a model.
WITH_MUON = {
    1: {"llama": "train.fuse_projections=false", "megatron": MEGATRON},
    2: {
        "fsdp": "train.fuse_projections=false",
        "fused projections": "train.fuse_projections=true train.activation_checkpoint=full",
        "ddp": DDP,
        "tp": TP,
        "pp": PP,
        "lora": "lora.rank=4",
        "ep": EXPERTS,
        "transformers": f"backend=transformers {EXPERTS} parallelism=fsdp",
        "megatron fsdp": MEGATRON,
        "megatron ep": f"{MEGATRON} {EXPERTS} precision=bf16",
    },
    4: {
        "uneven fsdp": "model.ffn_dim=98",
        "fp8": "precision=fp8",
        "experts under tp": f"{EXPERTS} {TP} parallelism.ep=1",
        "hsdp": "parallelism.dp_replicate=2",
        "fsdp+tp": TP,
        "fsdp+pp": f"{PP} +backend.overrides.parallelism.pipeline_parallel_schedule=Interleaved1F1B",
        "experts cut by fsdp": f"{EXPERTS} model.moe.n_experts=2 model.moe.top_k=1 parallelism.ep=2",
        "fsdp+tp+ep": f"{EXPERTS} {TP} parallelism.ep=2",
        "transformers hsdp": "backend=transformers parallelism.dp_replicate=2",
        "transformers ddp": f"backend=transformers {EXPERTS} {DDP}",
        "megatron hsdp": f"{MEGATRON} parallelism.dp_replicate=2",
        "megatron fsdp+tp": f"{MEGATRON} {TP}",
        "megatron dp+pp": f"{MEGATRON} {PP} {TIED}",
        "megatron dp+tp+ep": f"{MEGATRON} {EXPERTS} {TP} parallelism.ep=2",
    },
}
NO_DECAY = {
    "norms": f"{SHARED} optimizer.no_decay=norms model=qwen3_tiny train.activation_checkpoint=full",
    "tied embeddings": f"{SHARED} optimizer.no_decay=embeddings {TIED} {TP}",
    "untied embeddings": f"{SHARED} optimizer.no_decay=embeddings {MEGATRON}",
    "a pipeline's two copies": f"{SHARED} optimizer.no_decay=[embeddings,norms] {MEGATRON} {PP} {TIED}",
    "biases": f"model={{gpt2}} {RATE} train.seq_len=32 optimizer.no_decay=biases",
    "wan": f"{WAN} optimizer.no_decay=[norms,biases] optimizer.algorithm=muon",
}
IN_BF16 = {"bf16 ddp": DDP, "bf16 tp": TP, "bf16 megatron": f"{MEGATRON} {PP} {TIED}"}
MOVES = {
    "muon, fsdp to pp": (f"{MUON} train.fuse_projections=true", f"{MUON} {PP}"),
    "muon, megatron's ddp to tp": (f"{MUON} {MEGATRON} {DDP}", f"{MUON} {MEGATRON} {TP}"),
    "bf16": (f"{MUON} {BF16}",) * 2,
    "bf16, megatron": (f"{MUON} {BF16} {MEGATRON} {DDP}",) * 2,
}
# Newton-Schulz runs in BF16, and magnifies a last bit's difference in the clipped gradient. A wrong split gives 0.3.
MUON_ERROR, ADAMW_ERROR = 0.02, 1e-4


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def on(ranks):
        cases = {name: ["against_pytorch", f"{SHARED} {MUON} {line}"] for name, line in WITH_MUON[ranks].items()}
        if ranks == 2:
            scratch = tmp_path_factory.mktemp
            gpt2 = write_model(scratch("gpt2"), "gpt2")
            cases |= {name: ["against_pytorch", line.format(gpt2=gpt2)] for name, line in NO_DECAY.items()}
            cases |= {name: ["against_pytorch", f"{SHARED} {BF16} {line}"] for name, line in IN_BF16.items()}
            cases["small rounds"] = [*cases["fsdp"], 5000]
            for name, lines in MOVES.items():
                cases[name] = ["moved", *(f"{SHARED} {line}" for line in lines), str(scratch("checkpoint"))]
        return run_cases(ranks, cases)

    return on


LAYOUTS = [on_tier(ranks, ranks, name) for ranks, lines in WITH_MUON.items() for name in lines]


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_muon_and_adamw_move_each_weight_as_pytorchs_own_do(results, ranks, layout):
    found = results(ranks)[layout]
    assert max(found["muon"].values()) < MUON_ERROR
    if layout == "lora":  # its adapters are all matrices
        assert not found["adamw"]
    else:
        assert max(found["adamw"].values()) < ADAMW_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("case", WITH_MUON[1])
def test_the_trained_parameters_have_their_clipped_gradients_after_a_step(results, case):
    assert results(1)[case]["norm_after_step"] == pytest.approx(0.5, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["fsdp", "fused projections", "ddp", "tp", "pp"])
def test_two_ranks_follow_one_and_each_orthogonalises_half_of_the_matrices(results, layout):
    found = results(2)[layout]
    assert found["loss"] == pytest.approx(results(1)["llama"]["loss"], rel=1e-4)
    assert found["orthogonalised"] == [found["muon_elements"] / 2] * 2


@pytest.mark.slow
def test_the_size_of_muons_rounds_changes_nothing(results):
    assert results(2)["small rounds"]["digests"] == results(2)["fsdp"]["digests"]


@pytest.mark.slow
@pytest.mark.parametrize("case", NO_DECAY)
def test_weight_decay_skips_what_is_named_and_nothing_else(results, case):
    assert max(results(2)[case]["adamw"].values()) < ADAMW_ERROR
    if "algorithm=muon" in NO_DECAY[case]:
        assert max(results(2)[case]["muon"].values()) < MUON_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("case", IN_BF16)
def test_bf16_moments_move_float32_weights_as_float32_ones_do_to_bf16s_precision(results, case):
    found = results(2)[case]
    assert (found["moments"], found["weights"]) == (["torch.bfloat16"], ["torch.float32"])
    assert max(found["adamw"].values()) < 2**-8


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ddp", "bf16 ddp"])
def test_replicas_stay_identical(results, case):
    assert len(set(results(2)[case]["digests"])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("case", MOVES)
def test_the_state_loads_into_an_engine_that_has_taken_no_step(results, case):
    found, (saved_by, loaded_by) = results(2)[case], MOVES[case]
    assert found["same"]
    of_mlps = {name.rpartition(".")[2] for name in found["names"] if "mlp" in name or "feed_forward" in name}
    assert of_mlps == {"weight", "momentum_buffer", *([] if MEGATRON in saved_by else ["step"])}
    assert found["resumed"][0] == pytest.approx(found["unbroken"][0], rel=1e-4)
    assert found["resumed"] == found["unbroken"] or saved_by != loaded_by


@pytest.mark.parametrize("kind", ["gemma3_text", "olmo2", "cohere", "gpt_oss", "opt", "qwen2_moe", "mamba"])
def test_norms_and_matrices_are_found_in_the_librarys_classes(kind):
    import transformers

    from tests.support.tiny_models import FIELDS, SIZES

    with torch.device("meta"):
        settings = transformers.AutoConfig.for_model(kind, **SIZES | FIELDS[kind])
        model = transformers.AutoModelForCausalLM.from_config(settings)
    blocks = next(each for name, each in model.named_modules() if name.endswith("layers"))
    kinds, named = kinds_of([model], blocks), dict(model.named_parameters())

    def names(of):
        return {name for name, weight in named.items() if of in kinds[weight]}

    assert names("norms") == {name for name in named if "norm" in name}
    linear = ("proj.weight", "_proj", "fc1.weight", "fc2.weight")
    assert names(MATRICES) == {name for name in named if name.endswith(linear)}


def second_moment_after_a_fall(device, line=""):
    """Returns Adam's second moment after gradients that were 1 for long, and then 0.1 for 300 steps."""
    config = resolved(f"{SMALL} {BF16} optimizer.beta2=0.999 {line}")
    weight = torch.zeros(64, device=device)
    (optimizer,) = build_optimizers(config, weight.device, {"weight": weight}, {weight: set()})
    optimizer.state[weight]["exp_avg_sq"].fill_(1)
    weight.grad = torch.full_like(weight, 0.1)
    for _ in range(300):
        optimizer.step()
    return optimizer.state[weight]["exp_avg_sq"].tolist()


@pytest.mark.parametrize(
    ("device", "line"),
    [
        ("cpu", ""),
        pytest.param("cpu", "train.compile=true", marks=pytest.mark.thorough),
        pytest.param("cuda", "", marks=pytest.mark.gpu),
        pytest.param("cuda", "train.compile=true", marks=pytest.mark.gpu),
    ],
)
def test_a_bf16_second_moment_falls_at_its_rate_where_rounding_to_nearest_would_hold_it_at_one(device, line):
    assert second_moment_after_a_fall(device, line) == pytest.approx([0.01 + 0.99 * 0.999**300] * 64, rel=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_of_experts_moves_as_pytorchs_muon_moves_each(device):
    torch.manual_seed(0)
    experts, config = torch.zeros(3, 96, 32, device=device), resolved(f"{SMALL} {RATE} {MUON} optimizer.momentum=0.8")
    (ours,) = build_optimizers(config, experts.device, {"experts": experts}, {experts: {MATRICES}})
    apart = [each.clone() for each in experts]
    theirs = torch.optim.Muon(apart, 0.01, momentum=0.8, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        experts.grad = torch.randn_like(experts) * torch.tensor([1, 100, 0.01], device=device).view(3, 1, 1)
        for each, gradient in zip(apart, experts.grad, strict=True):
            each.grad = gradient
        ours.step()
        theirs.step()
    assert (experts - torch.stack(apart)).norm() < MUON_ERROR * experts.norm()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimizer.algorithm=muon +backend.overrides.optimizer.name=Adam", "has no optimizer.algorithm=muon"),
        ("optimizer.no_decay=norms +backend.overrides.optimizer.early_step_in_backward=true", "own optimizer"),
        (f"{BF16} +backend.overrides.optimizer.implementation=foreach", "own optimizer"),
        (f"{BF16} +backend.overrides.training.dtype=bfloat16", "needs float32 weights"),
        ("optimizer.algorithm=muon +backend.overrides.training.enable_cpu_offload=true", "on the device"),
    ],
)
def test_a_native_option_that_would_undo_a_key_is_refused(line, message):
    with pytest.raises(Refusal, match=message):
        plan(line)


@pytest.mark.parametrize("key", ["optimizer.algorithm=muon", "optimizer.no_decay=norms", BF16])
def test_a_plug_in_that_builds_its_own_optimizer_is_refused_the_keys(key):
    with pytest.raises(Refusal, match=f"would ignore {key}"):
        plan(f"backend=toy {key}")
