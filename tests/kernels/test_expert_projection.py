"""The experts' projection with a LoRA, against each expert's weight with its adapter added in."""

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from primus.config.schema.training import Lora
from primus.kernels.comparison import relative_error
from primus.kernels.expert_projection import project, project_together
from primus.kernels.grouped_mm import grouped_mm_kernel
from primus.training.expert_weights import projection_of
from primus.training.lora.experts import add_expert_adapters, quantise_experts
from primus.training.lora.layers import initialise_adapters
from primus.training.tensors import trained_weights
from tests.training.test_frozen_layers import Operators, rounded

SIZES, INPUTS, OUTPUTS, LORA = [16, 0, 32], 32, 48, Lora(rank=3, alpha=6)


def frozen_experts(names=("up_proj",), *, is_transposed=False, adapted=True):
    torch.manual_seed(0)
    experts, shape = nn.Module(), (OUTPUTS, INPUTS)[:: -1 if is_transposed else 1]
    experts.is_transposed = is_transposed
    for name in names:
        experts.register_parameter(name, nn.Parameter(torch.randn(len(SIZES), *shape), requires_grad=False))
    if adapted:
        add_expert_adapters(experts, LORA)
    for weight in trained_weights(experts).values():
        nn.init.normal_(weight)
    return experts


def by_expert(rows, weights):
    return torch.cat([each @ weight.T for each, weight in zip(rows.split(SIZES), weights, strict=True)])


def with_gradients(output, *inputs):
    return [output, *torch.autograd.grad(output, inputs, torch.arange(output.numel()).cos().view_as(output).to(output))]


def errors(kernel, device, dtype, *, quantised, is_transposed, compiled=False):
    experts = frozen_experts(is_transposed=is_transposed).to(device, dtype)
    weights, down, up = experts.up_proj.mT if is_transposed else experts.up_proj, *trained_weights(experts).values()
    if quantised:
        quantise_experts(experts)
        in_fp8 = (rounded(each.float(), torch.float8_e4m3fn, by_row=True, power_of_two=True)[0] for each in weights)
        weights = torch.stack(list(in_fp8))
    rows = torch.randn(sum(SIZES), INPUTS).to(device, dtype).requires_grad_()
    counts, multiply = torch.tensor(SIZES, dtype=torch.int32, device=device), grouped_mm_kernel(kernel)
    compute = torch.compile(project, fullgraph=True) if compiled else project
    ours = with_gradients(compute(multiply, rows, counts, projection_of(experts, "up_proj")), rows, down, up)
    expected = with_gradients(by_expert(rows.float(), weights.float() + 2 * up.float() @ down.float()), rows, down, up)
    return list(map(relative_error, ours, expected))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("quantised", [False, True])
def test_the_output_and_gradients_are_those_of_the_merged_weights(quantised, is_transposed):
    assert max(errors("loop", "cpu", torch.float32, quantised=quantised, is_transposed=is_transposed)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("quantised", "compiled"), [(False, False), (True, True)])
def test_pytorchs_grouped_gemm_takes_a_rank_that_is_no_multiple_of_eight(quantised, compiled):
    assert (
        max(errors("torch", "cuda", torch.bfloat16, quantised=quantised, is_transposed=True, compiled=compiled)) < 0.02
    )


def test_a_separate_gate_and_up_projection_are_the_halves_of_one_adapter():
    experts, rows = frozen_experts(("w1", "w3")), torch.randn(sum(SIZES), INPUTS)
    both = (projection_of(experts, name) for name in ("w1", "w3"))
    ours = project_together(grouped_mm_kernel("loop"), rows, torch.tensor(SIZES), *both)
    joined = torch.cat([experts.w1, experts.w3], 1) + 2 * experts.lora_B_gate_up_proj @ experts.lora_A_gate_up_proj
    assert relative_error(torch.cat(ours, 1), by_expert(rows, joined)) < 1e-5


def test_no_pass_makes_a_tensor_as_large_as_the_frozen_weights():
    experts, rows = frozen_experts(), torch.randn(sum(SIZES), INPUTS, requires_grad=True)
    with Operators() as seen:
        project(
            grouped_mm_kernel("loop"), rows, torch.tensor(SIZES), projection_of(experts, "up_proj")
        ).sum().backward()
    made = [out for _, out in seen.calls if isinstance(out, torch.Tensor)]
    large = {each.data_ptr() for each in made if each.numel() >= experts.up_proj.numel()}
    assert large <= {experts.up_proj.data_ptr()} and rows.grad is not None


@pytest.mark.parametrize("quantised", [False, True])
def test_experts_without_adapters_keep_neither_their_input_nor_a_copy_of_their_weights(quantised):
    experts, rows, kept = frozen_experts(adapted=False), torch.randn(sum(SIZES), INPUTS, requires_grad=True), []
    if quantised:
        quantise_experts(experts)
    with saved_tensors_hooks(kept.append, lambda _: None):
        project(grouped_mm_kernel("loop"), rows, torch.tensor(SIZES), projection_of(experts, "up_proj"))
    assert {each.data_ptr() for each in kept if each.is_floating_point()} == {
        each.data_ptr() for each in experts.parameters()
    }


def test_quantised_experts_take_a_byte_each_and_load_their_saved_weights_unchanged():
    quantise_experts(experts := frozen_experts(is_transposed=True, adapted=False))
    assert experts.up_proj.nbytes == len(SIZES) * INPUTS * OUTPUTS
    ((name, weight),) = experts.state_dict().items()
    saved = weight.to(torch.bfloat16)
    weight.copy_(torch.ones_like(saved))
    assert (name, weight.shape, weight.unique().tolist()) == ("up_proj", (len(SIZES), INPUTS, OUTPUTS), [1])
    weight.copy_(saved)
    assert torch.equal(weight, saved.float())


def test_each_experts_a_starts_in_the_range_that_peft_gives_it():
    weights = {f"experts.{name}": each for name, each in trained_weights(frozen_experts()).items()}
    initialise_adapters(weights, 0, torch.device("cpu"))
    down, up = weights.values()
    assert down.abs().max().item() == pytest.approx(INPUTS**-0.5, rel=0.05) and not up.any()
