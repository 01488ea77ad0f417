"""Calls of every fused operator at a run's shapes, on random inputs, for the start-up check."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from primus.config.schema import RunConfig
from primus.kernels.fused.formats import Cast, Fp8, HeadNorms, Heads, Positions, fp8_types
from primus.kernels.fused.twins import Operators
from primus.kernels.packed_attention import example_positions


@dataclass(frozen=True)
class Shapes:
    """What decides which kernels a run compiles, and on how many tokens it launches them."""

    batch: int
    tokens: int
    dim: int
    ffn_dim: int
    heads: Heads | None
    """None stands for latent attention, which has no fused rotary embedding."""
    groups: int = 1
    is_qwen3: bool = False
    is_packed: bool = False
    eps: float = 1e-5
    dtype: torch.dtype = torch.bfloat16
    arch: str | None = None


@dataclass
class Results:
    """An operator's outputs, by the names that a message gives them."""

    cast: Fp8 | None = None
    by_token: dict[str, Tensor | None] = field(default_factory=dict)
    """Further outputs, with the tokens in their first dimension or two."""
    sums: dict[str, Tensor] = field(default_factory=dict)
    """The gradients of weights, which are sums over the tokens."""


@dataclass(frozen=True)
class Case:
    name: str
    call: Callable[..., Results]
    """The function under test, which takes the operators, a `Cast`, and the inputs or a stretch of their tokens."""
    fp8_type: torch.dtype | None
    """The type that the operator casts to, or None if it does not cast."""
    inputs: list[Tensor]
    """Each is `[batch, tokens, width]`."""


def shapes_of(config: RunConfig) -> Shapes:
    model, layout = config.model, config.parallelism
    shards = layout.dp_shard * layout.cp
    groups = 1 if model.kv_heads * model.head_size % shards else shards
    return Shapes(
        batch=1 if layout.pp > 1 else config.train.local_batch_size,
        tokens=config.train.seq_len // layout.cp,
        dim=model.dim,
        ffn_dim=model.ffn_dim,
        heads=None if model.has_latent_attention else Heads(model.n_heads, model.kv_heads, model.head_size, groups),
        groups=1 if model.ffn_dim % shards else shards,
        is_qwen3=model.architecture == "qwen3",
        is_packed=config.isolates_documents,
        eps=model.norm_eps,
        dtype=getattr(torch, config.precision.dtype),
        arch=config.hw.arch,
    )


def cases(shapes: Shapes, device: torch.device) -> Iterator[Case]:
    """Yields the cases one at a time, so that only one case's inputs take memory."""
    draw = _Draw(shapes, device)
    values, gradients = fp8_types(shapes.arch)
    attended = shapes.heads.queries * shapes.heads.size if shapes.heads else shapes.dim
    for width in dict.fromkeys((shapes.dim, attended, shapes.ffn_dim)):
        yield Case(f"the cast of {width} columns", _cast, values, draw.tokens(width))
    yield Case("the cast of a gradient", _cast, gradients, draw.tokens(shapes.dim))
    yield from _norm_cases(shapes, draw)
    yield from _swiglu_cases(shapes, draw)
    if shapes.heads:
        yield from _rotary_cases(shapes, shapes.heads, draw)


class _Draw:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.device, self._shapes = device, shapes
        self.normal = functools.partial(torch.randn, device=device, generator=torch.Generator(device))

    def tokens(self, *widths: int) -> list[Tensor]:
        """Returns inputs whose tokens differ in magnitude, down to where a norm's epsilon matters."""
        leading, dtype = (self._shapes.batch, self._shapes.tokens), self._shapes.dtype
        sizes = (self.normal(*leading, 1) * 3).clamp(-7, 1).exp2().to(dtype)
        return [self.normal(*leading, width, dtype=dtype).mul_(sizes) for width in widths]

    def weight(self, width: int) -> Tensor:
        return (1 + self.normal(width) / 2).to(self._shapes.dtype)


def _cast(operators: Operators, to: Cast, x: Tensor) -> Results:
    cast = operators.cast(x, to)
    return Results(cast, {} if cast.rows is None else {"transposition": operators.transpose(cast.rows).t()})


def _norm_cases(shapes: Shapes, draw: _Draw) -> Iterator[Case]:
    (values, gradients), dim, weight = fp8_types(shapes.arch), shapes.dim, draw.weight(shapes.dim)

    def rstd_of(total: Tensor) -> Tensor:
        return (
            (torch.linalg.vector_norm(total, dim=-1, dtype=torch.float32).square() / dim + shapes.eps).rsqrt().flatten()
        )

    def forward(operators: Operators, to: Cast, x: Tensor, branch: Tensor | None = None) -> Results:
        cast, total, rstd = operators.norm(x, weight, shapes.eps, to, branch)
        return Results(cast, {"sum": total, "normalised sum": total.flatten(0, 1) * rstd[:, None]})

    def again(operators: Operators, to: Cast, total: Tensor) -> Results:
        return Results(operators.normed(total, weight, rstd_of(total), to))

    def backward(operators: Operators, to: Cast | None, grad: Tensor, total: Tensor, residual: Tensor) -> Results:
        total_grad, weight_grad, cast = operators.norm_backward(grad, total, weight, rstd_of(total), to, residual)
        assert weight_grad is not None
        return Results(cast, {"input's gradient": total_grad}, {"weight's gradient": weight_grad})

    yield Case("the norm", forward, values, draw.tokens(dim))
    yield Case("the residual sum and norm", forward, values, draw.tokens(dim, dim))
    yield Case("the repeated norm", again, values, draw.tokens(dim))
    yield Case("the norm's backward pass", backward, None, draw.tokens(dim, dim, dim))
    yield Case("the norm's backward pass with a cast", backward, gradients, draw.tokens(dim, dim, dim))


def _swiglu_cases(shapes: Shapes, draw: _Draw) -> Iterator[Case]:
    (values, gradients), width = fp8_types(shapes.arch), shapes.ffn_dim
    product = Cast(values, torch.full((), 50.0, device=draw.device), rows=False)

    def forward(operators: Operators, to: Cast, gate_up: Tensor) -> Results:
        return Results(operators.swiglu(gate_up, to, shapes.groups))

    def backward(operators: Operators, to: Cast, grad: Tensor, gate_up: Tensor) -> Results:
        cast, columns = operators.swiglu_backward(grad, gate_up, to, shapes.groups, product)
        return Results(cast, {"product": None if columns is None else columns.t()})

    yield Case("SwiGLU", forward, values, draw.tokens(2 * width))
    yield Case("SwiGLU's backward pass", backward, gradients, draw.tokens(width, 2 * width))


def _rotary_cases(shapes: Shapes, heads: Heads, draw: _Draw) -> Iterator[Case]:
    leading, widths = (shapes.batch, shapes.tokens), [width * heads.groups for width in heads.widths]
    angles, norms = draw.normal(shapes.tokens, heads.size // 2) * 3, None
    table = torch.complex(angles.cos(), angles.sin())
    if shapes.is_qwen3:
        table = torch.cat([angles.cos(), angles.cos(), angles.sin(), angles.sin()], -1)
        norms = HeadNorms(draw.weight(heads.size), draw.weight(heads.size), shapes.eps)
    counting = torch.arange(shapes.tokens, device=draw.device).repeat(shapes.batch, 1)
    indices = (example_positions(*leading, draw.device) if shapes.is_packed else counting)[..., None]

    def positions(given: Tensor) -> Positions:
        """Returns what the run would pass. A stretch of the tokens needs their indices in any case."""
        return Positions(table, None if given is indices and not shapes.is_packed else given[..., 0])

    def forward(operators: Operators, _: None, indices: Tensor, qkv: Tensor) -> Results:
        rotated = operators.rotary(qkv, heads, positions(indices), norms)
        return Results(None, dict(zip(("queries", "keys", "values"), (x.flatten(2) for x in rotated), strict=True)))

    def backward(operators: Operators, to: Cast, indices: Tensor, qkv: Tensor, *grads: Tensor) -> Results:
        dq, dk, dv = (each.unflatten(-1, (-1, heads.size)) for each in grads)
        cast, of_norms = operators.rotary_backward((dq, dk, dv), heads, positions(indices), to, norms, qkv)
        return Results(
            cast, {}, dict(zip(("query norm's gradient", "key norm's gradient"), of_norms or (), strict=False))
        )

    yield Case("the rotary embedding", forward, None, [indices, *draw.tokens(sum(widths))])
    inputs = [indices, *draw.tokens(sum(widths), *widths)]
    yield Case("the rotary embedding's backward pass", backward, fp8_types(shapes.arch)[1], inputs)
