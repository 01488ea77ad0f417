"""Lists the tensors of a quantised folder as those of its dequantised twin. It reads headers, and needs no torch.

Everything else in Primus works with that list, so only the reading of values has to know about quantisation.
"""

import hashlib
import math
import re
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from primus.errors import Refusal
from primus.io.files import read_json
from primus.weights.architectures import Settings, text_section
from primus.weights.quantisation import PLAIN_COPY, Quantisation, Scheme, quantisation_of
from primus.weights.shards import Stored, stored_tensors

OF_PARTS = "quantised:"
"""The prefix of a checksum that is of a quantised tensor's stored parts, and not of its dequantised values."""
Packing = Literal["none", "fp4", "int32", "transposed fp4"]
_SCALES = ("_scale_inv", "_scale", "_scales")
_SCALES_OF_A_LAYER = (".scale", ".qscale_weight")
_OF_ACTIVATIONS = re.compile(
    r"(?P<layer>.*)[._]((in|out)put_(scale|zero_point|global_scale|scale_ub)|activation_scale|qscale_act)"
)
_OF_THE_CACHE = re.compile(r"\.(q|k|v|kv|prob_output)_(scale|zero_point)$")
_ORPHAN = re.compile(r"(weight_scale|_scale_inv|_proj_scales?|\.qscale_weight)$")


class Quantised(NamedTuple):
    """A weight that is stored in parts. Its last two axes are a matrix, and any axis before them counts experts."""

    dtype: str
    """The type that an export gives the weight, as safetensors names it."""
    shape: list[int]
    parts: dict[str, str]
    """The stored names of its `values` and `scales`, and of any `zero_points`, `global_scale`, `groups` and `shape`."""
    stored: tuple[Any, ...]
    """The header of each part."""
    packing: Packing
    bits: int
    block: tuple[int, int]
    """The rows and the columns that share a scale. The last block of either axis may be smaller."""

    def sha256(self) -> str:
        return OF_PARTS + hashlib.sha256("".join(each.sha256() for each in self.stored).encode()).hexdigest()


def plain_tensors(folder: Path, source: str | None = None) -> dict[str, Stored | Quantised]:
    """Returns each tensor that a `transformers` folder has once it is dequantised, by its name."""
    return dequantised(source or str(folder), read_json(folder / "config.json") or {}, stored_tensors(folder))


def dequantised(source: str, settings: Settings, headers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the headers with each quantised weight in place of its parts, and refuses parts that do not add up.

    A header needs only a `dtype` and a `shape`. The scales of activations and of the key-value cache are left out.
    """
    if not (quantisation := quantisation_of(source, settings)):
        if name := next((name for name in headers if _plain_name(name, headers[name])), None):
            raise Refusal(
                f"{source} holds {name} in {headers[name].dtype}, and its config.json has no quantization_config "
                f"to say how to dequantise it. {PLAIN_COPY}"
            )
        return dict(headers)
    weights = {
        plain: _weight(source, quantisation, plain, name, headers)
        for name in headers
        if (plain := _plain_name(name, headers[name]))
    }
    used = {name for each in weights.values() for name in each.parts.values()}
    others = {name: headers[name] for name in headers if name not in used and not _scales_activations(name, weights)}
    _check_the_rest(source, quantisation, weights, others)
    if "llama4" in str(text_section(settings).get("model_type")) and any(".experts.0." in name for name in weights):
        raise Refusal(f"{source} has a layer for each expert, which Llama 4's class has no place for. {PLAIN_COPY}")
    return dict(sorted((others | weights).items()))


def _plain_name(name: str, header: Any) -> str | None:
    """Returns the name of the weight whose quantised values a tensor holds, or None if it holds none."""
    if name.endswith(".weight_packed") or (name.endswith("_blocks") and header.dtype == "U8"):
        return name.rpartition("_")[0]
    is_narrow = header.dtype.startswith(("F8_E4", "F8_E5", "F6", "F4")) or header.dtype == "I8"
    is_integer = header.dtype in ("U8", "I32") and name.endswith(".weight")
    is_part = name.endswith((*_SCALES, *_SCALES_OF_A_LAYER, "_zero_point"))
    return name if (is_narrow or is_integer) and len(header.shape) > 1 and not is_part else None


def _scales_activations(name: str, weights: Collection[str]) -> bool:
    """Returns whether a tensor is a scale of the key-value cache, or of a quantised layer's inputs or outputs."""
    if found := _OF_ACTIVATIONS.fullmatch(name):
        return found["layer"] in weights or f"{found['layer']}.weight" in weights
    return bool(_OF_THE_CACHE.search(name))


def _weight(source: str, quantisation: Quantisation, plain: str, name: str, headers: Mapping[str, Any]) -> Quantised:
    """Returns the weight whose values are in the tensor `name`, under the one scheme of the config that fits it."""
    scales = [*(plain + each for each in _SCALES), *(plain.removesuffix(".weight") + e for e in _SCALES_OF_A_LAYER)]
    if not (scale := next((each for each in scales if each in headers), None)):
        raise Refusal(
            f"{source} has no scale for {name}, which is quantised ({headers[name].dtype}). Download the model again."
        )
    optional = {"zero_points": "zero_point", "global_scale": "global_scale", "groups": "g_idx", "shape": "shape"}
    parts = {"values": name, "scales": scale}
    parts |= {role: f"{plain}_{ending}" for role, ending in optional.items() if f"{plain}_{ending}" in headers}
    held = {role: headers[each] for role, each in parts.items()}
    packing = _packing(name, held["values"].dtype, quantisation.method)
    fitting = {
        (tuple(fit[0]), fit[1]): scheme
        for scheme in quantisation.schemes
        if (fit := _fit(scheme, packing, held, quantisation))
    }
    if len(fitting) != 1:
        has = f"{held['values'].dtype} {list(held['values'].shape)} with scales of {list(held['scales'].shape)}"
        says = " or ".join(map(str, fitting.values() or quantisation.schemes)) or "no weight is quantised"
        raise Refusal(
            f"{source} holds {name} as {has}, and its quantization_config says {says}"
            f"{', which fit alike' if fitting else ''}. Restore the config.json that came with these files."
        )
    (((shape, block), scheme),) = fitting.items()
    for role, is_needed in (("zero_points", scheme.has_zero_point), ("global_scale", scheme.has_global_scale)):
        if is_needed and role not in parts:
            raise Refusal(
                f"{source} has no {plain}_{optional[role]}, which its quantization_config calls for. "
                "Download the model again."
            )
    _check_sizes(source, parts, held, shape[-1], scheme.bits)
    return Quantised(quantisation.dtype, list(shape), parts, tuple(held.values()), packing, scheme.bits, block)


def _check_sizes(source: str, parts: Mapping[str, str], held: Mapping[str, Any], columns: int, bits: int) -> None:
    """Refuses zero points that do not match the scales, plain or packed, or groups that do not match the columns."""
    grid: list[int] = [1, 1, *held["scales"].shape]
    packed = math.prod(grid[:-2]) * math.ceil(grid[-2] * bits / 32) * grid[-1]
    sizes = {"zero_points": (math.prod(grid), packed), "groups": (columns,)}
    if role := next((each for each in sizes if each in held and math.prod(held[each].shape) not in sizes[each]), None):
        raise Refusal(
            f"{source} holds {parts[role]} as {list(held[role].shape)}, which does not fit its weight. "
            "Download the model again."
        )


def _packing(name: str, dtype: str, method: str) -> Packing:
    if name.endswith("_blocks"):
        return "transposed fp4"
    if name.endswith("_packed"):
        return "int32" if dtype == "I32" else "fp4"
    return "fp4" if dtype == "I8" and method != "compressed-tensors" else "none"


def _fit(
    scheme: Scheme, packing: Packing, held: Mapping[str, Any], quantisation: Quantisation
) -> tuple[list[int], tuple[int, int]] | None:
    """Returns the weight's shape and its block's under a scheme, or None if its parts cannot be of that scheme."""
    dtype, stored, scales = held["values"].dtype, list(held["values"].shape), list(held["scales"].shape)
    is_fp4 = (scheme.is_float, scheme.bits) == (True, 4) and dtype in ("U8", "I8")
    if packing == "transposed fp4":  # [experts, outputs, blocks, bytes], of a weight that is [experts, inputs, outputs]
        fits = is_fp4 and len(stored) == 4 and stored == [*scales, 16] and held["scales"].dtype == "U8"
        return ([stored[0], stored[2] * 32, stored[1]], (32, 1)) if fits else None
    is_plain = scheme.bits == 8 and dtype.startswith("F8") if scheme.is_float else dtype == "I8"
    if len(stored) not in (2, 3) or not {"fp4": is_fp4, "int32": not scheme.is_float, "none": is_plain}[packing]:
        return None
    *experts, rows, columns = stored
    if packing == "fp4":
        columns *= 2
    elif packing == "int32":
        # The last word may be padded. Reading every weight's shape takes long, so it is read only if it may matter.
        words, is_certain = columns, len(quantisation.schemes) == 1 and scheme.block[1] % 16 == 0 < scheme.block[1]
        columns = (not is_certain and _stated_columns(held.get("shape"))) or words * 32 // scheme.bits
        if math.ceil(columns * scheme.bits / 32) != words:
            return None
    block = min(scheme.block[0] or rows, rows), min(scheme.block[1] or columns, columns)
    grid = [*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])]
    if experts and quantisation.method == "fbgemm_fp8":  # its joined experts are [experts, inputs, outputs]
        block, grid = (rows, 1), [*experts, 1, columns]
    is_shared = math.prod(scales) == 1 and grid[-2:] == [1, 1]  # all experts may have the same scale
    if not (is_shared or _without_ones(scales) == _without_ones(grid)) or (packing == "fp4" and columns % block[1]):
        return None
    return [*experts, rows, columns], block


def _stated_columns(shape: Any) -> int | None:
    """Returns the last size in a `weight_shape`, or None if its values are not on this machine."""
    if not isinstance(shape, Stored) or shape.dtype not in ("I32", "I64"):
        return None
    sizes = struct.iter_unpack("<i" if shape.dtype == "I32" else "<q", b"".join(shape.chunks()))
    return [None, *(size for (size,) in sizes)][-1]


def _without_ones(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _check_the_rest(
    source: str, quantisation: Quantisation, weights: Mapping[str, Quantised], others: Mapping[str, Any]
) -> None:
    """Refuses the signs that some weights are not in the form that the config describes."""
    if orphan := next((name for name in others if _ORPHAN.search(name) or name in weights), None):
        raise Refusal(
            f"{source} holds {orphan}, which belongs to no quantised weight. If the weights are dequantised already, "
            "remove their scales and the config's quantization_config from a copy."
        )
    if quantisation.schemes and not weights:
        raise Refusal(
            f"{source}'s config.json says that it is quantised by {quantisation.method}, and none of its tensors is. "
            "If they are dequantised already, remove quantization_config from a copy of that config."
        )
