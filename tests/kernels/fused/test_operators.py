"""The twins and Triton's operators against autograd in float64, and against torchao's casts."""

import pytest
import torch
from torch.nn.functional import rms_norm, silu
from torch.utils.checkpoint import checkpoint

from primus.kernels.fused import Cast, HeadNorms, Positions, fp8_types

EPS = 1e-5


@pytest.fixture
def draw(smollm2, implementation):
    torch.manual_seed(0)
    return lambda *width: torch.randn(width if len(width) > 1 else (2, 37, *width)).bfloat16().to(implementation[1])


def exact(*tensors):
    return [each.cpu().double().requires_grad_() for each in tensors]


def assert_rounded(got, wanted):
    """Allows one rounding to BF16, which has 8 bits."""
    torch.testing.assert_close(got.cpu().double(), wanted.detach(), rtol=2**-8, atol=1e-5)


def assert_cast(cast, wanted, dtype):
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic

    assert_rounded(cast.plain, wanted)
    theirs = hp_tensor_to_float8_dynamic(cast.plain.cpu().flatten(0, 1), dtype, None)
    rows, columns = cast.rows.cpu().float(), cast.columns.cpu().float()
    assert (cast.rows.dtype, cast.scale.item()) == (dtype, theirs._scale.item())
    assert torch.equal(rows, theirs._data.float())
    assert torch.equal(columns, torch.cat([rows, torch.zeros(80 - 74, rows.shape[1])]).t())
    assert cast.rows.is_contiguous() and cast.columns.is_contiguous()


def test_the_norm_and_its_gradients(implementation, smollm2, draw):
    (operators, _), (values, gradients) = implementation, fp8_types(smollm2.arch)
    x, branch, grad, residual, weight = *(draw(576) for _ in range(4)), draw(1, 576)[0]
    cast, total, rstd = operators.norm(x, weight, EPS, Cast(values, plain=True), branch)
    assert torch.equal(total, x + branch)
    leaves = exact(total, weight)
    assert_cast(cast, normed := rms_norm(leaves[0], (576,), leaves[1], EPS), values)
    assert_cast(operators.normed(total, weight, rstd, Cast(values, plain=True)), normed, values)

    normed.backward(grad.cpu().double())
    _, weight_grad, cast = operators.norm_backward(grad, total, weight, rstd, Cast(gradients, plain=True), residual)
    assert_cast(cast, leaves[0].grad + residual.cpu(), gradients)
    assert_rounded(weight_grad, leaves[1].grad)
    total_grad, *nothing = operators.norm_backward(grad, total, weight, rstd, trains_weight=False)
    assert_rounded(total_grad, leaves[0].grad)
    assert nothing == [None, None]


def joined(parts, groups):
    """Lays out layers' outputs as a fused projection does: a slice of each for every group."""
    return torch.cat([part.chunk(groups, -1)[group] for group in range(groups) for part in parts], -1)


def test_swiglu_and_its_gradient(implementation, smollm2, draw):
    (operators, _), (values, gradients) = implementation, fp8_types(smollm2.arch)
    gate, up, grad = draw(1536) * 4, draw(1536), draw(1536)
    leaves, gate_up = exact(gate, up), joined([gate, up], 8)
    forward = operators.swiglu(gate_up, Cast(values, plain=True), 8)
    assert_cast(forward, product := silu(leaves[0]) * leaves[1], values)

    product.backward(grad.cpu().double())
    again = Cast(values, forward.scale, rows=False)
    cast, columns = operators.swiglu_backward(grad, gate_up, Cast(gradients, plain=True), 8, again)
    assert_cast(cast, joined([each.grad for each in leaves], 8), gradients)
    assert torch.equal(columns.float(), forward.columns.float())


@pytest.mark.parametrize("family", ["smollm2", "qwen3"])
def test_the_rotary_embedding_is_a_product_of_complex_numbers(implementation, draw, family, request):
    (operators, device), shapes = implementation, request.getfixturevalue(family)
    heads, size, gradients = shapes.heads, shapes.heads.size, fp8_types(shapes.arch)[1]
    parts = [draw(count * size) for count in (heads.queries, heads.keys, heads.keys)]
    weights, angles = [draw(1, size)[0], draw(1, size)[0]], torch.randn(50, size // 2) * 3
    leaves, turns = exact(*parts, *weights), torch.polar(torch.ones_like(angles), angles)
    q, k, v = (each.unflatten(-1, (-1, size)) for each in leaves[:3])
    if shapes.is_qwen3:
        table, indices = torch.cat([turns.real, turns.real, turns.imag, turns.imag], -1), torch.randint(50, (2, 37))
        positions, norms = Positions(table.to(device), indices.to(device)), HeadNorms(*weights, EPS)
        normed = rms_norm(q, (size,), leaves[3], EPS), rms_norm(k, (size,), leaves[4], EPS)
        products = [torch.complex(*each.chunk(2, -1)) * turns[indices][:, :, None] for each in normed]
        q, k = (torch.cat([each.real, each.imag], -1) for each in products)
    else:
        positions, norms = Positions(turns.to(device)), None
        products = [torch.complex(each[..., ::2], each[..., 1::2]) * turns[:37, None] for each in (q, k)]
        q, k = (torch.view_as_real(each).flatten(-2) for each in products)
    qkv = joined(parts, heads.groups)
    for got, wanted in zip(operators.rotary(qkv, heads, positions, norms), (q, k, v), strict=True):
        assert_rounded(got, wanted)
        assert got.is_contiguous()

    grads = tuple(draw(2, each.shape[2], 37, size).transpose(1, 2) for each in (q, k, v))  # as attention's may be
    torch.autograd.backward((q, k, v), [each.cpu().double() for each in grads])
    cast, of_norms = operators.rotary_backward(grads, heads, positions, Cast(gradients, plain=True), norms, qkv)
    assert_cast(cast, joined([each.grad for each in leaves[:3]], heads.groups), gradients)
    for got, leaf in zip(of_norms or (), leaves[3:] if norms else (), strict=True):
        assert_rounded(got, leaf.grad)


@pytest.mark.parametrize("outlier", [1e6, -torch.inf, torch.nan])
def test_an_outlier_saturates_and_reaches_the_maximum(implementation, smollm2, outlier):
    (operators, device), dtype = implementation, fp8_types(smollm2.arch)[0]
    x, largest = torch.ones(1, 576, dtype=torch.bfloat16), 240 if smollm2.arch == "gfx942" else 448
    x[0, -1] = outlier
    cast = operators.cast(x.to(device), Cast(dtype, torch.tensor(2.0, device=device), columns=False))
    wanted = torch.tensor([*[2.0] * 575, outlier]).clamp(-largest, largest)
    torch.testing.assert_close(cast.rows.cpu().float()[0], wanted, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(cast.maximum.cpu(), x[0, -1].abs().float(), rtol=0, atol=0, equal_nan=True)
    assert (cast.columns, cast.plain) == (None, None)


def test_one_compiled_graph_serves_any_number_of_tokens_under_checkpointing(implementation, smollm2, draw):
    (operators, _), (values, gradients), weight = implementation, fp8_types(smollm2.arch), draw(1, 576)[0]

    @torch.compiler.allow_in_graph
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            cast, _, rstd = operators.norm(x, weight, EPS, Cast(values))
            ctx.save_for_backward(x, weight, rstd)
            return cast.rows.to(x.dtype) / cast.scale

        @staticmethod
        def backward(ctx, grad):
            return operators.norm_backward(grad, *ctx.saved_tensors, Cast(gradients))[:2]

    def squared(x):
        return checkpoint(lambda x: Norm.apply(x, weight).square(), x, use_reentrant=False, preserve_rng_state=False)

    torch.compiler.reset()
    compiled = torch.compile(squared, fullgraph=True, backend="aot_eager")
    for tokens, stance in ((90, "default"), (150, "fail_on_recompile")):
        x = draw(tokens, 576).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            got, wanted = (torch.autograd.grad(each(x).sum(), x)[0] for each in (compiled, squared))
        assert torch.equal(got, wanted)
