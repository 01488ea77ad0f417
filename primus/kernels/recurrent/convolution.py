"""The short causal convolution of a recurrent layer, which has one filter for each channel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad

from primus.kernels.ulysses import ULYSSES


def convolve(conv: Any, x: Tensor, positions: Tensor | None) -> Tensor:
    """Applies a `Conv1d`'s weights to `[batch, tokens, channels]`. `positions` is for whole samples.

    Under context parallelism a rank needs only the few tokens before its own, so the ranks exchange no more.
    """
    weight, ulysses = conv.weight.squeeze(1), getattr(conv, ULYSSES, None)
    if ulysses is None or not (reach := weight.shape[1] - 1):
        return causal_convolution(x, weight, conv.bias, positions if ulysses is None else None)
    if positions is None:
        positions = torch.arange(x.shape[1] * ulysses.size, device=x.device)[None]
    tail = x[:, -reach:]
    before = ulysses.gather(tail).roll(-ulysses.rank * tail.shape[1], 1)[:, -reach:]  # the first rank's are masked
    return causal_convolution(x, weight, conv.bias, ulysses.split(positions), before)


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor | None, before: Tensor | None = None
) -> Tensor:
    """Convolves `[batch, tokens, channels]` with a `[channels, width]` weight. No token reads another document.

    `positions` has each token's place in its document, and is None if every sample is one document. `before` has the
    `width - 1` tokens that precede these, where a rank has only a part of each sample.
    """
    tokens, reach = x.shape[1], weight.shape[1] - 1
    if positions is None and before is None and not torch.compiler.is_compiling():
        return conv1d(x.mT, weight[:, None], bias, padding=reach, groups=len(weight))[..., :tokens].mT
    # Compiled, the loop is one kernel together with the activation that follows, and needs no transposed copy.
    padded = pad(x, (0, 0, reach, 0)) if before is None else torch.cat([before, x], 1)
    taps = weight.T.float().contiguous()
    out = x * taps[reach] if bias is None else torch.addcmul(bias.float(), x, taps[reach])
    for back in range(1, reach + 1):
        term = padded[:, reach - back : reach - back + tokens] * taps[reach - back]
        out = out + term if positions is None else torch.addcmul(out, term, (positions >= back)[..., None].float())
    return out.to(x.dtype)
