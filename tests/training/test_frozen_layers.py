"""A LoRA's frozen layers, against peft's own and against FP8 written out by hand."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from primus.config.convert import updated
from primus.kernels.checks import check_fp8, randomise
from primus.kernels.comparison import forward_and_backward, relative_error
from primus.training.lora.fp8_checks import describe_quantised, quantised_layers
from primus.training.lora.frozen import QuantisedLinear, freeze_layers
from primus.training.lora.layers import acts_as_linear, add_adapters
from primus.training.lora.products import Format
from primus.training.tensors import plain_name, trained_weights
from tests.support.configs import resolved

LORA = "lora.rank=4 lora.alpha=12"
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
TOKENS = 7


class Block(nn.Module):
    """Three siblings, of which one has a bias; a layer with no adapter; and a layer whose size FP8 cannot take."""

    def __init__(self, values_read_another_input=False):
        super().__init__()
        self.q_proj = nn.Linear(32, 48)
        self.k_proj, self.v_proj = (nn.Linear(32, 16, bias=False) for _ in range(2))
        self.bare, self.odd, self.values_read_another_input = (
            nn.Linear(80, 32),
            nn.Linear(32, 24),
            values_read_another_input,
        )

    def forward(self, x):
        outputs = self.q_proj(x), self.k_proj(x), self.v_proj(x.cos() if self.values_read_another_input else x)
        return self.odd(self.bare(torch.cat(outputs, -1)))


def with_peft(model, targets, line=""):
    """Returns the model with peft's layers, and a copy with Primus's."""
    torch.manual_seed(0)
    add_adapters(model, config := resolved(f"{LORA} {line}"), targets)
    randomise(model)
    return model, frozen(model, config)


def frozen(model, config):
    freeze_layers(ours := copy.deepcopy(model), config, lambda layer, _: type(layer) in (nn.Linear, Conv1D))
    return ours


def adapted_block(line="", **options):
    return with_peft(Block(**options), ["q_proj", "k_proj", "v_proj", "odd"], line)


def results(model, x):
    weights = sorted((plain_name(f".{name}"), each) for name, each in trained_weights(model).items())
    return forward_and_backward(model, [x], [each for _, each in weights])


@pytest.mark.parametrize("another_input", [False, True])
def test_unquantised_layers_have_pefts_outputs_gradients_and_names(another_input):
    (theirs, ours), x = adapted_block(values_read_another_input=another_input), torch.randn(1, TOKENS, 32)
    for _ in range(2):  # the first call must leave nothing behind
        torch.testing.assert_close(results(ours, x), results(theirs, x), rtol=1e-4, atol=1e-3)
    assert ours.state_dict().keys() == set(map(plain_name, theirs.state_dict()))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp8", 0.1)])
def test_a_conv1d_keeps_its_transposed_weight(precision, tolerance):
    theirs, ours = with_peft(nn.Sequential(Conv1D(48, 32)), ["0"], f"precision={precision}")
    x = torch.randn(TOKENS, 32)
    assert max(map(relative_error, results(ours, x), results(theirs, x))) < tolerance
    assert relative_error(ours.state_dict()["0.weight"], theirs[0].weight) < tolerance


def test_a_subclass_counts_as_a_linear_layer_only_if_it_computes_the_same():
    def subclass(forward):
        return type("Layer", (nn.Linear,), {"forward": lambda layer, x: forward(nn.Linear.forward(layer, x))})(8, 8)

    with torch.device("meta"):
        assert acts_as_linear(FalconLinear(8, 8)) and acts_as_linear(FalconLinear(8, 8, bias=False))
        assert not any(acts_as_linear(subclass(each)) for each in (torch.tanh, torch.Tensor.float, lambda y: (y, y)))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        self.calls.append((operator.__name__.partition(".")[0], out))
        return out


def test_siblings_share_one_cast_and_one_gemm_and_no_pass_adds_their_adapters():
    (_, ours), x = adapted_block("precision=fp8"), torch.randn(TOKENS, 32)
    with Operators() as seen:
        ours.q_proj(x), ours.k_proj(x), ours.v_proj(x)
    assert [out.shape for name, out in seen.calls if name == "mm"] == [(TOKENS, 3 * 4)]
    assert [out.shape for name, out in seen.calls if name == "_to_copy" and out.dtype == E4M3] == [x.shape]
    assert not [name for name, _ in seen.calls if name.startswith("add")]


def rounded(values, dtype, *, by_row, power_of_two=False):
    maximum = values.abs().amax(1, keepdim=True) if by_row else values.abs().max()
    scale = (torch.finfo(dtype).max / maximum.double()).float()
    scale = scale.log2().floor().exp2() if power_of_two else scale
    return (values * scale).to(dtype).float() / scale, scale


@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
def test_a_quantised_layer_rounds_its_weight_input_and_gradient_and_not_its_adapter(precision):
    (theirs, ours), by_row = adapted_block(f"precision={precision}"), precision == "fp8_rowwise"
    layer, x, grad = theirs.q_proj, torch.randn(TOKENS, 32).pow(5).requires_grad_(), torch.randn(TOKENS, 48).pow(5)
    weight, weight_scale = rounded(layer.weight, E4M3, by_row=by_row, power_of_two=True)
    of_adapter = 3 * layer.lora_B.default.weight @ layer.lora_A.default.weight
    expected = rounded(x, E4M3, by_row=by_row)[0] @ weight.T + layer.bias + x @ of_adapter.T
    in_fp8 = rounded(grad / weight_scale.t(), E4M3 if by_row else E5M2, by_row=by_row)[0] * weight_scale.t()

    (out := ours.q_proj(x)).backward(grad)
    assert relative_error(out, expected) < 1e-6 < 1e-3 < relative_error(out, layer(x))
    assert relative_error(x.grad, in_fp8 @ weight + grad @ of_adapter) < 1e-6
    assert relative_error(ours.q_proj.lora_B.weight.grad, 3 * grad.T @ layer.lora_A.default(x)) < 1e-6
    assert torch.equal(ours.state_dict()["q_proj.weight"], weight)


def test_weights_take_a_byte_each_where_fp8_takes_their_sizes_and_the_others_are_named():
    _, ours = adapted_block("precision=fp8")
    matrices = [each for each in ours.parameters() if each.ndim == 2 and not each.requires_grad]
    assert sum(each.nbytes for each in matrices) == 32 * (48 + 16 + 16 + 80) + 4 * 32 * 24
    facts, notes = describe_quantised(resolved(f"{LORA} precision=fp8"), ours)
    assert (facts["fp8_layers"], notes[1]) == (4, "These stay in float32: odd.")


def test_a_weight_that_two_layers_share_stays_shared():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    _, ours = with_peft(model, ["0"], "precision=fp8")
    assert ours[0].weight is ours[1].weight


@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
def test_a_saved_weight_loads_again_unchanged_and_a_broken_one_shows_in_the_output(precision):
    (_, ours), x = adapted_block(f"precision={precision}"), torch.randn(TOKENS, 32)
    before, weight = ours(x), ours.state_dict()["bare.weight"]
    saved = weight.to(torch.bfloat16)
    weight.copy_(torch.zeros_like(saved))
    assert not torch.equal(ours(x), before)
    weight.copy_(saved)
    assert torch.equal(ours(x), before)
    saved[0, 0] = torch.inf
    weight.copy_(saved)
    assert ours(x).isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("precision", ["fp8", "fp8_rowwise"])
def test_the_start_up_check_passes_on_the_gpus_gemms_and_catches_a_wrong_one(precision, dtype, monkeypatch):
    theirs, _ = adapted_block()
    arch = getattr(torch.cuda.get_device_properties(0), "gcnArchName", "").partition(":")[0] or None
    config = updated(resolved(f"{LORA} precision={precision}"), {"hw.device": "gpu", "hw.arch": arch})
    ours = frozen(theirs.to("cuda", getattr(torch, dtype)), config)
    assert [check_fp8(path).passed for path in quantised_layers(ours, TOKENS)] == [True] * 3
    stock = torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **options: stock(*args, **options) * 1.1)
    assert not any(check_fp8(path).passed for path in quantised_layers(ours, TOKENS))


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e4m3fnuz])
def test_packed_fp8_bytes_never_read_as_a_nan_whose_bits_a_gather_could_change(dtype):
    torch.manual_seed(0)
    layer = QuantisedLinear(nn.Linear(64, 4096, dtype=torch.bfloat16), 1.0, Format(dtype, dtype, True))
    layer.load(torch.randn(4096, 64))
    assert layer.packed.isfinite().all()
