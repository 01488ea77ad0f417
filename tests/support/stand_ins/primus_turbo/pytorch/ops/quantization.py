"""The cast to MXFP4, after csrc/kernels/quantization/quantization_mxfp4.cu and its checks in quantization.cpp."""

import torch
from stand_in_launch import launch
from torch.nn.functional import pad

from ..core.low_precision import ScalingGranularity, ScalingRecipe

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
recipes = []


def quantize_fp4(x, out_dtype, granularity, *, block_size=None, axis=None, scaling_recipe=None):
    assert axis == 1
    return _quantize(x, out_dtype, granularity, block_size, [scaling_recipe or ScalingRecipe()])


def quantize_fp4_with_trans(
    x, out_dtype, granularity, *, block_size=None, axis=None, scaling_recipe=None, scaling_recipe_for_trans=None
):
    assert axis is None
    both = [each or ScalingRecipe() for each in (scaling_recipe, scaling_recipe_for_trans)]
    return _quantize(x, out_dtype, granularity, block_size, both)


def _quantize(x, out_dtype, granularity, block_size, directions):
    assert not x.is_cuda or torch.cuda.get_device_capability() >= (9, 5), "gfx950 or higher required for FP4"
    assert (x.dtype, x.ndim, x.is_contiguous(), x.shape[1] % 32) == (torch.bfloat16, 2, True, 0)
    assert (out_dtype, granularity, block_size) == (torch.float4_e2m1fn_x2, ScalingGranularity.MX_BLOCKWISE, 32)
    recipes.append(directions)
    shapes = []
    for (rows, columns), recipe in zip((x.shape, x.shape[::-1]), directions, strict=False):
        assert not (recipe.shuffle_out and rows % 16)
        blocks = -(-columns // 128) * 4
        in_tiles = -(-rows // 256) * 256, -(-blocks // 8) * 8
        shapes += [(rows, blocks * 16), in_tiles if recipe.shuffle_scale else (rows, blocks)]

    def compute(x):
        return [part for each, recipe in zip((x, x.T), directions, strict=False) for part in _packed(each, recipe)]

    parts = launch("turbo cast", compute, [x], [x.new_empty(shape, dtype=torch.uint8) for shape in shapes])
    return [part.view(torch.float8_e8m0fnu if place % 2 else out_dtype) for place, part in enumerate(parts)]


def _packed(x, recipe):
    """Returns two codes in each byte, and the scales' exponents. A flip stands for AITER's order of tiles."""
    values = pad(x.float(), (0, -x.shape[1] % 128)).contiguous()
    if recipe.use_rht:
        values = values.view(len(x), -1, 2, 2, 2, 2)
        for axis in (5, 4, 3, 2):
            low, high = values.unbind(axis)
            values = torch.stack([low + high, low - high], axis)
        values = values / 4
    values = values.reshape(len(x), -1, 32)
    largest = values.abs().amax(2)
    if recipe.use_2d_block:
        largest = largest.unflatten(0, (-1, 32)).amax(1).repeat_interleave(32, 0)
    mantissas, exponents = torch.frexp(largest)
    exponents = torch.where(largest > 0, exponents - 3 + (mantissas >= 7 / 8).int(), -127).clamp(min=-127)
    sizes = values.abs().double() / exponents.double().exp2()[..., None]
    midpoints = torch.tensor(E2M1).double().unfold(0, 2, 1).mean(1)
    down, up = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    codes = (torch.where(down % 2 == 0, down, up) + 8 * (values < 0)).flatten(1)
    packed, scales = codes[:, ::2] + 16 * codes[:, 1::2], exponents + 127
    if recipe.shuffle_scale:
        scales = pad(scales, (0, -scales.shape[1] % 8, 0, -len(scales) % 256)).flip(0)
    return packed.flip(0) if recipe.shuffle_out else packed, scales


def unpacked(packed, scales):
    codes = torch.stack([packed % 16, packed // 16], 2).flatten(1).long()
    values = torch.tensor([*E2M1, *(-each for each in E2M1)])[codes]
    return values * (scales[: len(codes), : codes.shape[1] // 32].float() - 127).exp2().repeat_interleave(32, 1)
