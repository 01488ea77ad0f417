"""The scans in plain PyTorch. They run on a CPU, and are the reference and the fallback for a GPU's kernels.

Each head has a state `S`, a matrix of `[key size, value size]`. At each token it decays, `S = exp(g) S`, is written
to, and is read, `out = q S`. Mamba 2 writes `S += beta k v`, and the delta rule `S += beta k (v - k S)`.

The tokens of a chunk are computed together, by matrix products (Dao and Gu, "Transformers are SSMs", 2024; Yang et
al., "Gated Delta Networks", 2025). A segment is a few chunks. Only the state at the start of each segment is kept, and
the backward pass computes one segment again at a time.

The inputs are `q` and `k` as `[batch, tokens, groups, key size]`, `v` as `[batch, tokens, heads, value size]`, `g` as
`[batch, tokens, heads, 1 or key size]` and `beta` as `[batch, tokens, heads, 1]`. A group serves a run of heads.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK, _CHUNK_WITH_DECAY_BY_CHANNEL, _CHUNKS_IN_A_SEGMENT = 64, 16, 8
NEGLIGIBLE = -30.0
"""The logarithm of a decay below which it counts as zero. Denormal numbers would slow a CPU's matrix products."""

Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes a state and a segment's inputs, as `_in_chunks` lays them out. It returns the output and the last state."""


def state_space_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Computes a segment of Mamba 2's scan."""
    between, since_start = _decays(g)
    written, states = v * beta, []
    updates = torch.einsum("nbgtk,nbghtv->nbghkv", k.squeeze(3), written * between[..., -1, :, :])
    for update, decay in zip(updates, since_start[..., -1:, :], strict=True):
        states.append(state)
        state = torch.addcmul(update, state, decay)
    earlier = torch.einsum("nbgtk,nbghkv->nbghtv", q.squeeze(3), torch.stack(states))
    return torch.addcmul(_scores(q, k, between) @ written, earlier, since_start), state


def delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Computes a segment of the gated delta rule."""
    between, since_start = _decays(g)
    # What a token writes depends on what the chunk's earlier tokens wrote, which is a triangular system of equations.
    system, scaled = _scores(k, k, between) * beta, torch.diag_embed(beta[..., 0])
    solution = torch.linalg.solve_triangular(system, scaled, upper=False, unitriangular=True)
    reading = q * since_start, k * since_start, _scores(q, k, between)
    writing = v, solution, (k * between[..., -1, :, :]).mT, since_start[..., -1, :, None]
    outputs = []
    for query, key, scores, value, solved, key_at_end, decay in zip(*reading, *writing, strict=True):
        written = solved @ (value - key @ state)
        outputs.append(query @ state + scores @ written)
        state = torch.addcmul(key_at_end @ written, state, decay)
    return torch.stack(outputs), state


def _decays(g: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the decay between a chunk's tokens, as `[..., later, earlier, channels]`, and that since its start.

    Each span is summed by itself. A difference of two running sums would round a short span by a long one's size.
    """
    places = torch.arange(g.shape[-2], device=g.device)
    distances = (places[:, None] - places)[..., None]
    spans = (g[..., None, :] * (distances > 0).float()).cumsum(-3)
    return _exp(spans) * (distances >= 0).float(), _exp(g.cumsum(-2))


def _exp(logarithm: Tensor) -> Tensor:
    return logarithm.clamp(min=NEGLIGIBLE).exp() * (logarithm > NEGLIGIBLE).float()


def _scores(later: Tensor, earlier: Tensor, between: Tensor) -> Tensor:
    if between.shape[-1] == 1:
        return (later @ earlier.mT) * between.squeeze(-1)
    return (later[..., :, None, :] * earlier[..., None, :, :] * between).sum(-1)


def forward(rule: Rule, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns the output, and the states before each segment and after the last."""
    out, states = empty_results(inputs)
    states[0] = 0
    for number, segment in enumerate(_segments(inputs)):
        out[:, segment], states[number + 1] = _run(rule, states[number], *(each[:, segment] for each in inputs))
    return [out, states]


def backward(rule: Rule, grad_out: Tensor, inputs: Sequence[Tensor], kept: Sequence[Tensor]) -> list[Tensor]:
    """Returns the inputs' gradients. `kept` has the states that the forward pass returned."""
    (states,), gradients = kept, [each.new_empty(each.shape) for each in inputs]
    grad_state = torch.zeros_like(states[0])
    for number, segment in reversed(list(enumerate(_segments(inputs)))):
        # Autograd is off within an operator, and only the transforms of `torch.func` turn it on again.
        pull_back = torch.func.vjp(partial(_run, rule), states[number], *(each[:, segment] for each in inputs))[1]
        grad_state, *parts = pull_back((grad_out[:, segment].float(), grad_state), retain_graph=False)
        for gradient, part in zip(gradients, parts, strict=True):
            gradient[:, segment] = part
    return gradients


def empty_results(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Allocates what the forward pass returns."""
    _, k, v, g, _ = inputs
    (batch, tokens, groups, key_size), (heads, value_size) = k.shape, v.shape[2:]
    segments = -(-tokens // (_chunk_size(g) * _CHUNKS_IN_A_SEGMENT))
    states = v.new_empty(segments + 1, batch, groups, heads // groups, key_size, value_size, dtype=torch.float32)
    return [v.new_empty(v.shape), states]


def _chunk_size(g: Tensor) -> int:
    return _CHUNK if g.shape[-1] == 1 else _CHUNK_WITH_DECAY_BY_CHANNEL


def _segments(inputs: Sequence[Tensor]) -> list[slice]:
    g = inputs[3]
    size = _chunk_size(g) * _CHUNKS_IN_A_SEGMENT
    return [slice(start, start + size) for start in range(0, g.shape[1], size)]


def _run(rule: Rule, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    tokens, groups = inputs[0].shape[1:3]
    out, state = rule(state, *(_in_chunks(each, min(tokens, _chunk_size(inputs[3])), groups) for each in inputs))
    return out.permute(1, 0, 4, 2, 3, 5).flatten(3, 4).flatten(1, 2)[:, :tokens], state


def _in_chunks(tensor: Tensor, size: int, groups: int) -> Tensor:
    """Lays an input out as `[chunks, batch, groups, heads of a group, tokens, channels]`, in float32.

    The zeros that fill the last chunk leave the state as it is.
    """
    if missing := -tensor.shape[1] % size:
        tensor = pad(tensor, (0, 0, 0, 0, 0, missing))
    return tensor.unflatten(2, (groups, -1)).unflatten(1, (-1, size)).permute(1, 0, 3, 4, 2, 5).contiguous().float()
