"""FlashAttention, AITER and Primus-Turbo as a custom operator, against PyTorch's SDPA."""

import contextlib
import functools
import importlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from primus.kernels.attention import ATTENTION_OPS, attention_kernel
from primus.kernels.catalog import is_installed
from primus.kernels.comparison import TOLERANCES, forward_and_backward
from primus.kernels.external_attention import external_attention
from tests.support.compiling import keeping, one_graph, worst_error

pytestmark = pytest.mark.filterwarnings("error:kernels.attention")  # the warning that a library runs twice
BF16 = TOLERANCES[torch.bfloat16]


@pytest.fixture(params=["flash", "aiter", "turbo"])
def library(request, device):
    if not is_installed(request.param):
        pytest.skip(f"needs {request.param}")
    return request.param


@pytest.fixture
def stand_in(stand_ins):
    return importlib.import_module("stand_in_attention")


def heads(device, batch=2, kv_heads=2, sizes=(64, 64), kv_tokens=None):
    torch.manual_seed(0)
    tokens = 16 if device == "cpu" else 512
    shapes = [(tokens, 4, sizes[0]), *((kv_tokens or tokens, kv_heads, size) for size in sizes)]
    return [torch.randn(batch, *shape, device=device, dtype=torch.bfloat16) for shape in shapes]


def two_layers(name):
    """Returns two calls of one kind, so that the first call's backward pass runs on the graph of the second."""
    attend = functools.partial(attention_kernel(name), causal=True)
    return lambda q, k, v: attend(q + attend(q * 0.5, k * 2, v.sin()), k.cos(), v * 2).tanh()


def expected(function, inputs):
    return forward_and_backward(function, [each.float() for each in inputs])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"causal": True}),
        ({"batch": 1, "kv_heads": 4, "sizes": (192, 128)}, {"causal": True, "scale": 0.05}),
        ({"kv_heads": 4, "kv_tokens": 24}, {"causal": False}),
    ],
    ids=["grouped", "latent", "cross"],
)
def test_a_library_has_sdpas_output_and_gradients(library, device, shape, options):
    ours, sdpa = (functools.partial(attention_kernel(name), **options) for name in (library, "sdpa_math"))
    inputs = heads(device, **shape)
    compiled = device == "cuda" or library == "flash"  # to the compiler, only flash's padding sets a stand-in apart
    got = forward_and_backward(one_graph(ours, device) if compiled else ours, inputs)
    assert worst_error(got, expected(sdpa, inputs)) < BF16


def test_the_fake_has_the_real_outputs_shapes_and_strides(library, device):
    q, k, v = heads(device, batch=1)
    inputs = [q.transpose(1, 2).contiguous().transpose(1, 2), k, torch.cat([k, v], -1)[..., 64:]]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    inputs = [each.requires_grad_() for each in inputs]
    torch.library.opcheck(external_attention, (*inputs, library, True, None), test_utils=checks)
    with torch.no_grad():
        outputs = external_attention(*inputs, library, True, None)
    arguments = (outputs[0], [each.detach() for each in (*inputs, *outputs)], library, True, None)
    torch.library.opcheck(torch.ops.primus.external_attention_backward, arguments, test_utils=checks[::2])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_checkpointed_layers_compile_as_one_graph(library, device):
    inputs, layers = heads(device), one_graph(keeping(ATTENTION_OPS, two_layers(library)), device)
    assert worst_error(forward_and_backward(layers, inputs), expected(two_layers("sdpa_math"), inputs)) < BF16


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kept", "forwards"), [(ATTENTION_OPS, 2), ((), 4)], ids=["selective", "full"])
def test_a_policy_that_keeps_attention_does_not_repeat_it(stand_in, compiled, kept, forwards):
    layers, inputs = keeping(kept, two_layers("turbo")), heads("cpu")
    got = forward_and_backward(one_graph(layers, "cpu") if compiled else layers, inputs)
    assert stand_in.calls == ["forward"] * forwards + ["backward"] * 2
    assert worst_error(got, expected(two_layers("sdpa_math"), inputs)) < BF16


@pytest.mark.parametrize(("kept", "forwards"), [(ATTENTION_OPS, 2), ((), 4)], ids=["selective", "full"])
def test_the_same_policy_does_not_repeat_pytorchs_attention(kept, forwards):
    with torch.profiler.profile() as profile:
        forward_and_backward(keeping(kept, two_layers("sdpa")), heads("cpu"))
    kernel = "aten::_scaled_dot_product_flash_attention_for_cpu"
    # The profiler also lists the calls that the policy answers from what it kept. Those allocate nothing.
    ran = [
        each
        for each in profile.events()
        if each.name == kernel and "aten::empty" in [c.name for c in each.cpu_children]
    ]
    assert len(ran) == forwards


def test_the_operator_holds_no_tensor_of_a_finished_call(library, device):
    inputs = [each.requires_grad_() for each in heads(device)]
    outputs = external_attention(*inputs, library, True, None)
    outputs[0].sum().backward()
    storages = [StorageWeakRef(each.untyped_storage()) for each in (*inputs, *outputs)]
    del inputs, outputs
    assert [each.expired() for each in storages] == [True] * 5


@pytest.mark.parametrize(("keeps", "forwards"), [("permuted views", 2), ("a copy", 4), ("an attribute", 4)])
def test_a_version_that_keeps_other_tensors_stays_right_and_says_if_it_is_slower(stand_in, keeps, forwards):
    stand_in.keeps, inputs = keeps, heads("cpu")
    with pytest.warns(UserWarning, match="runs twice") if forwards > 2 else contextlib.nullcontext():
        got = forward_and_backward(two_layers("aiter"), inputs)
    assert stand_in.calls.count("forward") == forwards
    assert worst_error(got, expected(two_layers("sdpa_math"), inputs)) < BF16


def test_a_call_whose_keys_are_its_values_does_not_mislead_another(stand_in):
    def layers(name):
        attend = functools.partial(attention_kernel(name), causal=False)
        return lambda q, k, v: attend(attend(q, k, v), k, k)

    inputs = heads("cpu")
    assert worst_error(forward_and_backward(layers("flash"), inputs), expected(layers("sdpa_math"), inputs)) < BF16


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_operator_runs_without_autograd(library, device, mode):
    with mode():
        got, wanted = (two_layers(name)(*heads(device)) for name in (library, "sdpa_math"))
    assert worst_error([got], [wanted]) < BF16
