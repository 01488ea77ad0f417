"""The fused operators in plain PyTorch: the reference, the CPU's path, and what `kernels.fused=inductor` compiles."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from primus.kernels.fused.formats import Cast, Fp8, HeadNorms, Heads, Positions, padded, saturated, scale_for

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


class Operators:
    """The operators between a block's GEMMs. They compute in float32, and round each result once.

    None of them is differentiable: a caller pairs each with its backward pass in an autograd function. The last
    dimension of an input is its width, and all others count as tokens.
    """

    def cast(self, x: Tensor, to: Cast) -> Fp8:
        """Casts a tensor that another kernel wrote: attention's output, an incoming gradient or a weight."""
        matrix = x.reshape(-1, x.shape[-1])
        maximum = matrix.abs().max().float()
        scale = scale_for(maximum, to.dtype) if to.scale is None else to.scale
        rows = columns = None
        if to.rows or to.columns:
            rows = saturated(matrix, scale, to.dtype).contiguous()
            columns = _transposed(rows) if to.columns else None
        return Fp8(rows if to.rows else None, columns, x if to.plain else None, scale, maximum)

    def transpose(self, rows: Tensor, after: Tensor | None = None) -> Tensor:
        """Returns the layout `Fp8.columns` of a matrix that is in FP8 already.

        `after` is never read. As an input of the Triton operator, it keeps the compiler from running that earlier.
        """
        return _transposed(rows)

    def norm(
        self, x: Tensor, weight: Tensor, eps: float, to: Cast, branch: Tensor | None = None
    ) -> tuple[Fp8, Tensor, Tensor]:
        """Adds `branch` to the residual stream `x`, and casts the sum's RMS norm.

        Returns the cast, the sum (`x` itself if there is no branch), and each token's reciprocal root mean square.
        """
        total = x if branch is None else x + branch
        rstd = _rstd(total.float(), eps)
        return self.normed(total, weight, rstd.flatten(), to), total, rstd.flatten()

    def normed(self, total: Tensor, weight: Tensor, rstd: Tensor, to: Cast) -> Fp8:
        """Casts the norm again from the sum and the `rstd` that `norm` returned, so that no cast need be kept."""
        return self.cast((total.float() * rstd.view(*total.shape[:-1], 1) * weight.float()).to(total.dtype), to)

    def norm_backward(
        self,
        grad: Tensor,
        total: Tensor,
        weight: Tensor,
        rstd: Tensor,
        to: Cast | None = None,
        residual_grad: Tensor | None = None,
        trains_weight: bool = True,
    ) -> tuple[Tensor, Tensor | None, Fp8 | None]:
        """Returns the gradient of `norm`'s sum, that of its weight, and the first one's cast if `to` asks for it.

        `grad` is the gradient of the norm's output. `residual_grad` is what reaches the sum along the residual stream.
        """
        normed = total.float() * (rstd := rstd.view(*total.shape[:-1], 1))
        total_grad, weight_grad = _norm_backward(grad.float().reshape(total.shape), normed, weight, rstd)
        total_grad = (total_grad if residual_grad is None else total_grad + residual_grad.float()).to(total.dtype)
        return total_grad, weight_grad if trains_weight else None, None if to is None else self.cast(total_grad, to)

    def swiglu(self, gate_up: Tensor, to: Cast, groups: int = 1) -> Fp8:
        """Casts `silu(gate) * up`. Each of the input's `groups` has a slice of the gate, and then that slice of up."""
        gate, up = gate_up.float().unflatten(-1, (groups, 2, -1)).unbind(-2)
        return self.cast((silu(gate) * up).flatten(-2).to(gate_up.dtype), to)

    def swiglu_backward(
        self, grad: Tensor, gate_up: Tensor, to: Cast, groups: int = 1, product: Cast | None = None
    ) -> tuple[Fp8, Tensor | None]:
        """Casts the gradient of `swiglu`'s input, given that of its output.

        With `product`, which must have a scale, it also returns the `columns` of `swiglu`'s own result. The next
        layer's weight needs them for its gradient, and this pass reads what they are made of anyway.
        """
        gate, up = gate_up.float().unflatten(-1, (groups, 2, -1)).split(1, -2)
        sigmoid, is_gate = gate.sigmoid(), torch.arange(2, device=grad.device)[:, None] == 0
        # Inductor would write a concatenation out before it casts it, but it fuses a choice.
        slopes = torch.where(is_gate, up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid)
        cast = self.cast((grad.float().reshape(gate.shape) * slopes).flatten(-3).to(gate_up.dtype), to)
        return cast, None if product is None else self.swiglu(gate_up, product, groups).columns

    def rotary(self, qkv: Tensor, heads: Heads, positions: Positions, norms: HeadNorms | None = None) -> Triple:
        """Splits `[batch, tokens, width]` into queries, keys and values, and rotates the first two.

        Each is contiguous, as `[batch, tokens, heads, size]`.
        """
        q, k, v = _split(qkv, heads)
        q, k = q.float(), k.float()
        if norms is not None:
            q, k = q * _rstd(q, norms.eps) * norms.query.float(), k * _rstd(k, norms.eps) * norms.key.float()
        q, k = _rotate(q, positions, 1).to(qkv.dtype), _rotate(k, positions, 1).to(qkv.dtype)
        return q.contiguous(), k.contiguous(), v.contiguous()

    def rotary_backward(
        self,
        grads: Triple,
        heads: Heads,
        positions: Positions,
        to: Cast,
        norms: HeadNorms | None = None,
        qkv: Tensor | None = None,
    ) -> tuple[Fp8, Pair | None]:
        """Returns the cast gradient of `rotary`'s input, and the gradients of the norms' weights.

        Only with `norms` does it need `qkv`, that input.
        """
        dq, dk = _rotate(grads[0].float(), positions, -1), _rotate(grads[1].float(), positions, -1)
        weight_grads = None
        if norms is not None:
            assert qkv is not None
            q, k, _ = _split(qkv.float(), heads)
            q_rstd, k_rstd = _rstd(q, norms.eps), _rstd(k, norms.eps)
            dq, query_grad = _norm_backward(dq, q * q_rstd, norms.query, q_rstd)
            dk, key_grad = _norm_backward(dk, k * k_rstd, norms.key, k_rstd)
            weight_grads = query_grad, key_grad
        parts = [each.to(grads[2].dtype).flatten(-2).unflatten(-1, (heads.groups, -1)) for each in (dq, dk, grads[2])]
        return self.cast(torch.cat(parts, -1).flatten(-2), to), weight_grads


def _transposed(rows: Tensor) -> Tensor:
    if extra := padded(rows.shape[0]) - rows.shape[0]:
        # PyTorch pads no FP8 type, and zero has no bits set in any of them.
        return pad(rows.view(torch.uint8).t(), (0, extra)).contiguous().view(rows.dtype)
    return rows.t().contiguous()


def _rstd(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _norm_backward(grad: Tensor, normed: Tensor, weight: Tensor, rstd: Tensor) -> Pair:
    """Returns the gradients of an RMS norm's input and weight. `normed` is its input, multiplied by `rstd`."""
    weighted = grad * weight.float()
    input_grad = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * rstd
    return input_grad, (grad * normed).reshape(-1, weight.shape[0]).sum(0).to(weight.dtype)


def _split(qkv: Tensor, heads: Heads) -> list[Tensor]:
    parts = qkv.unflatten(-1, (heads.groups, -1)).split(heads.widths, -1)
    return [each.flatten(-2).unflatten(-1, (-1, heads.size)) for each in parts]


def _rotate(x: Tensor, positions: Positions, direction: int) -> Tensor:
    """Rotates `[batch, tokens, heads, size]` forward, or with a `direction` of -1 back, as its gradient needs."""
    is_interleaved = positions.table.is_complex()
    table = torch.view_as_real(positions.table) if is_interleaved else positions.table.float()
    table = (table[None, : x.shape[1]] if positions.indices is None else table[positions.indices])[:, :, None]
    signs = (torch.arange(2, device=x.device) * 2 - 1) * direction
    if is_interleaved:
        (cos, sin), pairs = table.split(1, -1), x.unflatten(-1, (-1, 2))
        return (pairs * cos + pairs.flip(-1) * (sin * signs)).flatten(-2)
    (cos, sin), halves = table.unflatten(-1, (2, 2, -1)).unbind(-3), x.unflatten(-1, (2, -1))
    return (halves * cos + halves.flip(-2) * (sin * signs[:, None])).flatten(-2)
