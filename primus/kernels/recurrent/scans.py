"""The gated delta rule and Mamba 2's scan, whose states start anew with each document.

Tensors are `[batch, tokens, heads, size]`. `positions` is `[batch, tokens]` and is 0 where a document begins, or is
None if every sample is one document. No shape depends on the documents, and the host never reads their bounds.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from primus.kernels.recurrent import chunked, libraries

_FORGET = chunked.NEGLIGIBLE - 10
"""The logarithm of the decay at a document's first token. It leaves 4e-18 of the state, or in plain PyTorch nothing."""


def gated_delta_rule(
    kernel: str, positions: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Tensor:
    """Returns the output for queries and keys that are not yet normalised, and may have fewer heads than `v`.

    `beta` has a number for each head, and `g`, the logarithm of the decay, has one for each head or each key channel.
    """
    q, k = _normalised(q, q.shape[-1] ** -0.5).to(v.dtype), _normalised(k, 1).to(v.dtype)
    g = _forgetting(positions, g.float() if g.ndim == 4 else g.float()[..., None])
    # fla can take offsets instead. But it reads them on the host, and the shapes of its buffers then vary.
    return (_fla if kernel == "fla" else _plain_delta_rule)([q, k, v, g, beta[..., None]])[0]


def state_space_scan(
    kernel: str, positions: Tensor | None, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, rate: Tensor
) -> Tensor:
    """Returns Mamba 2's output without its skip connection. `dt` is the step, and `rate` is each head's `A`."""
    if kernel != "mamba":
        return _plain_state_space(_as_linear_attention(positions, x, dt, b, c, rate))[0]
    numbers = x.new_zeros(x.shape[:2], dtype=torch.int32) if positions is None else (positions == 0).cumsum(1).int()
    return _mamba([x, dt.float(), rate.float(), b, c, numbers])[0]


def state_space_prefill(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scan's output for prompts, and its last state as `[batch, heads, head size, state size]`."""
    out, states = chunked.forward(chunked.state_space_rule, _as_linear_attention(None, x, dt, b, c, rate))
    return out, states[-1].flatten(1, 2).mT.contiguous()


def _as_linear_attention(
    positions: Tensor | None, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, rate: Tensor
) -> list[Tensor]:
    step = dt.float()[..., None]
    return [c, b, x, _forgetting(positions, step * rate.float()[:, None]), step]


def _forgetting(positions: Tensor | None, g: Tensor) -> Tensor:
    return g if positions is None else g.masked_fill((positions == 0)[..., None, None], _FORGET)


def _normalised(heads: Tensor, length: float) -> Tensor:
    return heads * (torch.rsqrt(heads.float().square().sum(-1, keepdim=True) + 1e-6) * length)


def _operator(
    name: str,
    forward: Callable[[Sequence[Tensor]], list[Tensor]],
    backward: Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], list[Tensor]],
    empty_results: Callable[[Sequence[Tensor]], list[Tensor]],
) -> Any:
    """Makes a differentiable operator, which a compiled block calls without tracing it.

    `forward` returns the output, and then what `backward` needs beside the inputs. `backward` returns a gradient for
    each input of a floating-point type, and those come first.
    """
    define: Any = partial(torch.library.custom_op, mutates_args=())
    scan = define(f"primus::{name}", forward, schema="(Tensor[] inputs) -> Tensor[]")
    gradients = define(
        f"primus::{name}_backward", backward, schema="(Tensor grad_out, Tensor[] inputs, Tensor[] kept) -> Tensor[]"
    )

    def keep(ctx: Any, inputs: tuple[list[Tensor]], output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[0], *output[1:])
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.inputs = len(inputs[0])

    def differentiate(ctx: Any, grad_outputs: list[Tensor]) -> list[Tensor | None]:
        saved = list(ctx.saved_tensors)
        found = gradients(grad_outputs[0], saved[: ctx.inputs], saved[ctx.inputs :])
        return [*found, *[None] * (ctx.inputs - len(found))]

    scan.register_fake(empty_results)
    scan.register_autograd(differentiate, setup_context=keep)
    gradients.register_fake(
        lambda _, inputs, __: [each.new_empty(each.shape) for each in inputs if each.is_floating_point()]
    )
    return scan


def _plain(name: str, rule: chunked.Rule) -> Any:
    return _operator(name, partial(chunked.forward, rule), partial(chunked.backward, rule), chunked.empty_results)


_plain_delta_rule = _plain("delta_rule", chunked.delta_rule)
_plain_state_space = _plain("state_space_scan", chunked.state_space_rule)
_fla = _operator("fla_delta_rule", libraries.fla_forward, libraries.fla_backward, libraries.fla_results)
_mamba = _operator("mamba_scan", libraries.mamba_forward, libraries.mamba_backward, libraries.mamba_results)
