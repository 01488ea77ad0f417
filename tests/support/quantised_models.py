"""Quantises a tiny model's files by each format's definition, one block at a time, and writes its dequantised twin."""

import itertools
import json
import re
import shutil

import torch
from safetensors.torch import save_file

from tests.support.published_models import rewrite, tensors_in

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
"""The value of each FP4 code, from the OCP's specification of the MX formats."""
PROJECTIONS = r"\.\d+\..*(_proj\w*|\.w\d|\.fc\d)(\.weight)?$"


def blocks(weight, height, width):
    """Returns the shape of the grid of blocks, and each block's place in the grid and in the weight."""
    grid = -(-weight.shape[0] // height), -(-weight.shape[1] // width)
    places = itertools.product(*map(range, grid))
    return grid, [((i, j), (slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width))) for i, j in places]


def in_fp8(weight, height, width, *, powers_of_two=False):
    """Returns the FP8 values, their scales, and the weight that they stand for."""
    grid, places = blocks(weight, height, width)
    values, scales, twin = torch.empty_like(weight), torch.empty(grid), torch.empty_like(weight)
    for at, region in places:
        scale = weight[region].abs().max() / 448
        scales[at] = scale.log2().ceil().exp2() if powers_of_two else scale
        values[region] = (weight[region] / scales[at]).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        twin[region] = values[region] * scales[at]
    return values.to(torch.float8_e4m3fn), scales, twin


def in_fp4(weight, scales):
    """Returns the FP4 codes, two in a byte with the first in the low bits, and the weight that they stand for."""
    groups = weight.unflatten(-1, (scales.shape[-1], -1))
    codes = ((groups / scales[..., None])[..., None] - E2M1).abs().argmin(-1)
    twin, codes = (E2M1[codes] * scales[..., None]).flatten(-2), codes.flatten(-2)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), twin


def in_mxfp4(weight):
    exponents = weight.unflatten(-1, (-1, 32)).abs().amax(-1).log2().floor() - 2
    packed, twin = in_fp4(weight, exponents.exp2())
    return packed, (exponents + 127).to(torch.uint8), twin


def in_words(integers, bits):
    """Packs each row's signed integers into 32-bit words."""
    words = []
    for row in integers.int().tolist():
        number = sum(value + 2 ** (bits - 1) << bits * at for at, value in enumerate(row))
        words.append(number.to_bytes(4 * -(-len(row) * bits // 32), "little"))
    return torch.frombuffer(bytearray(b"".join(words)), dtype=torch.int32).view(len(integers), -1).clone()


def in_integers(weight, bits, groups, *, symmetric=True):
    """Returns the integers, scales and zero points for the columns' groups, and the weight that they stand for."""
    top, count = 2 ** (bits - 1), int(groups.max()) + 1
    scales, zero_points = torch.empty(len(weight), count), torch.zeros(len(weight), count)
    values, twin = torch.empty_like(weight), torch.empty_like(weight)
    for group in range(count):
        own = weight[:, groups == group]
        low, high = own.amin(1).clamp(max=0), own.amax(1).clamp(min=0)
        scale = own.abs().amax(1) / (top - 0.5) if symmetric else (high - low) / (2 * top - 1)
        zero = torch.zeros(len(weight)) if symmetric else (-top - low / scale).round()
        values[:, groups == group] = rounded = (own / scale[:, None] + zero[:, None]).round().clamp(-top, top - 1)
        twin[:, groups == group] = (rounded - zero[:, None]) * scale[:, None]
        scales[:, group], zero_points[:, group] = scale, zero
    return values.to(torch.int8), scales, zero_points.to(torch.int8), twin


# Each format takes a weight, and returns its stored parts by the endings of their names, and the twin's weight.


def block_fp8(weight):
    if weight.ndim == 3:
        parts, twins = zip(*map(block_fp8, weight), strict=True)
        return {name: torch.stack([each[name] for each in parts]) for name in parts[0]}, torch.stack(twins)
    values, scales, twin = in_fp8(weight, 24, 40)
    return {"": values, "_scale_inv": scales}, twin


def ue8m0(weight):
    values, scales, twin = in_fp8(weight, 24, 40, powers_of_two=True)
    return {"": values, ".scale": scales.to(torch.float8_e8m0fnu)}, twin


def mxfp8(weight):
    values, scales, twin = in_fp8(weight, 1, 32, powers_of_two=True)
    return {"": values, "_scale_inv": (scales.log2() + 127).to(torch.uint8)}, twin


def tensor_fp8(weight):
    values, scales, twin = in_fp8(weight, *weight.shape)
    return {"": values, "_scale_inv": scales[0, 0], ".activation_scale": torch.tensor(0.5)}, twin


def row_fp8(weight):
    values, scales, twin = in_fp8(weight, 1, weight.shape[1])
    return {"": values, "_scale": scales}, twin


def fp4_experts(weight):
    packed, scales, twin = in_mxfp4(weight)
    return {"": packed.view(torch.int8), ".scale": scales.view(torch.float8_e8m0fnu)}, twin


def mxfp4(weight):
    packed, scales, twin = in_mxfp4(weight.mT)
    return {"_blocks": packed.unflatten(-1, (-1, 16)), "_scales": scales}, twin.mT


def packed_mxfp4(weight):
    packed, scales, twin = in_mxfp4(weight)
    return {"_packed": packed, "_scale": scales}, twin


def nvfp4(weight):
    overall = 448 * 6 / weight.abs().max()
    scales = (weight.unflatten(-1, (-1, 16)).abs().amax(-1) / 6 * overall).to(torch.float8_e4m3fn)
    packed, twin = in_fp4(weight, scales.float() / overall)
    parts = {"_packed": packed, "_scale": scales, "_global_scale": overall[None], ".input_global_scale": torch.ones(1)}
    return parts, twin


def int8(weight):
    values, scales, zero_points, twin = in_integers(weight, 8, torch.zeros(weight.shape[1]), symmetric=False)
    return {"": values, "_scale": scales, "_zero_point": zero_points, ".input_scale": torch.ones(1)}, twin


def int4(weight):
    values, scales, _, twin = in_integers(weight, 4, torch.arange(weight.shape[1]) // 32)
    return {"_packed": in_words(values, 4), "_scale": scales, "_shape": torch.tensor(weight.shape)}, twin


def ordered_int4(weight):
    groups = torch.arange(weight.shape[1]).roll(5) // 16
    values, scales, zero_points, twin = in_integers(weight, 4, groups, symmetric=False)
    parts = {"_packed": in_words(values, 4), "_scale": scales, "_shape": torch.tensor(weight.shape)}
    return parts | {"_zero_point": in_words(zero_points.T, 4).T, "_g_idx": groups.int()}, twin


def compressed(form, kind, bits, strategy, **weights):
    weights |= {"type": kind, "num_bits": bits, "strategy": strategy}
    groups = {"group_0": {"targets": ["Linear"], "weights": {"symmetric": True} | weights}}
    stated = {"quant_method": "compressed-tensors", "format": form, "config_groups": groups, "ignore": ["lm_head"]}
    return stated | {"quantization_status": "compressed"}


_BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 40]}
"""Blocks that divide few of the tiny models' sizes, so that most weights end in partial ones."""
FORMATS = {
    "block_fp8": (block_fp8, _BLOCKS),
    "ue8m0": (ue8m0, _BLOCKS | {"scale_fmt": "ue8m0"}),
    "fp4_experts": (fp4_experts, _BLOCKS | {"expert_dtype": "fp4"}),
    "mxfp8": (mxfp8, {"quant_method": "mxfp8"}),
    "tensor_fp8": (tensor_fp8, {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}),
    "fbgemm_fp8": (row_fp8, {"quant_method": "fbgemm_fp8"}),
    "mxfp4": (mxfp4, {"quant_method": "mxfp4"}),
    "row_fp8": (row_fp8, compressed("float-quantized", "float", 8, "channel")),
    "int8": (int8, compressed("int-quantized", "int", 8, "channel", symmetric=False)),
    "int4": (int4, compressed("pack-quantized", "int", 4, "group", group_size=32)),
    "ordered_int4": (ordered_int4, compressed("pack-quantized", "int", 4, "group", group_size=16, symmetric=False)),
    "nvfp4": (nvfp4, compressed("nvfp4-pack-quantized", "float", 4, "tensor_group", group_size=16)),
    "packed_mxfp4": (packed_mxfp4, compressed("mxfp4-pack-quantized", "float", 4, "group", group_size=32)),
}
"""Each format's function, and its `quantization_config`."""


def write_quantised(twin, to, form, pattern=PROJECTIONS):
    """Writes a copy of `twin` in which the matching weights are quantised, and rounds `twin`'s own in the same way.

    The scales are in another shard than their weights.
    """
    quantise, stated = FORMATS[form]
    plain, shards = tensors_in(twin), ({}, {})
    for name, weight in plain.items():
        if not (re.search(pattern, name) and weight.ndim > 1 and not name.endswith("bias")):
            shards[0][name] = weight
            continue
        parts, plain[name] = quantise(weight.float())
        for number, (ending, part) in enumerate(parts.items()):
            stem = name.removesuffix(".weight") if ending.startswith(".") else name
            shards[number > 0][stem + ending] = part.contiguous()
    rewrite(twin, lambda _: {name: each.contiguous() for name, each in plain.items()})
    shutil.copytree(twin, to, ignore=shutil.ignore_patterns("*.safetensors"))
    files = [f"model-{number:05}-of-00002.safetensors" for number in (1, 2)]
    for file, tensors in zip(files, shards, strict=True):
        save_file(tensors, to / file, {"format": "pt"})
    index = {name: file for file, tensors in zip(files, shards, strict=True) for name in tensors}
    (to / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    settings = json.loads((to / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(settings | {"quantization_config": stated}))
    return to
