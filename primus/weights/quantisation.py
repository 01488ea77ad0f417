"""Reads how a `config.json` says that its weights are quantised, and refuses the methods that Primus cannot undo."""

from typing import Any, NamedTuple

from primus.errors import Refusal
from primus.weights.architectures import Settings, text_section

WHOLE = 0
"""The size of a block that spans a whole axis."""
PLAIN_COPY = "Give the model's BF16 release, or a copy that its quantiser has dequantised."
_FIELDS = ("quantization_config", "compression_config")
_STORED_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_FORMATS = (
    *("dense", "naive-quantized", "float-quantized", "int-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)


class Scheme(NamedTuple):
    """One way to quantise a matrix. A weight is its value, less any zero point, times its block's scale."""

    is_float: bool
    bits: int
    block: tuple[int, int]
    """The rows and the columns that share a scale."""
    has_zero_point: bool = False
    has_global_scale: bool = False
    """Whether every scale is to be divided by one further number, as in NVFP4."""

    def __str__(self) -> str:
        rows, columns = self.block
        named = {(WHOLE, WHOLE): "for each tensor", (1, WHOLE): "for each row"}
        scales = named.get(self.block, f"for each {rows} x {columns} block")
        return f"{'FP' if self.is_float else 'INT'}{self.bits} with a scale {scales}"


_BY_TENSOR, _BY_ROW, _MXFP4 = Scheme(True, 8, (WHOLE, WHOLE)), Scheme(True, 8, (1, WHOLE)), Scheme(True, 4, (1, 32))


class Quantisation(NamedTuple):
    method: str
    schemes: tuple[Scheme, ...]
    """The schemes that its tensors may have. Each tensor's own types and shapes tell which."""
    dtype: str
    """The type of the model before it was quantised, as safetensors names it."""


def quantisation_of(source: str, settings: Settings) -> Quantisation | None:
    """Returns how a model is quantised, or None if it is not. `source` names the model in a refusal."""
    sections = (settings, text_section(settings))
    if not (stated := next(filter(None, (each.get(name) for each in sections for name in _FIELDS)), None)):
        return None
    dtype = next(filter(None, (each.get(name) for each in sections for name in ("dtype", "torch_dtype"))), None)
    try:
        method = str(stated.get("quant_method", "a method that it does not name")).lower()
        schemes = _schemes(source, method, stated, has_fp4=any(each.get("expert_dtype") == "fp4" for each in sections))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise Refusal(
            f"{source} has a quantization_config that cannot be read ({type(error).__name__}: {error}). {PLAIN_COPY}"
        ) from None
    return Quantisation(method, tuple(dict.fromkeys(schemes)), _STORED_TYPES.get(str(dtype), "BF16"))


def without_quantisation(settings: Settings) -> Settings:
    """Returns the config that the model has once it is dequantised."""
    kept = {name: value for name, value in settings.items() if not (name in _FIELDS and value)}
    return {name: without_quantisation(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _schemes(source: str, method: str, stated: dict[str, Any], *, has_fp4: bool) -> list[Scheme]:
    match method:
        case "fp8" | "mxfp8":
            return _fp8(stated, method) + [_MXFP4] * (has_fp4 or stated.get("expert_dtype") == "fp4")
        case "fbgemm_fp8":
            return [_BY_ROW]
        case "mxfp4":
            return [_MXFP4]
        case "compressed-tensors":
            return _compressed_tensors(source, stated)
    raise Refusal(
        f"{source} is quantised by {method}, and Primus dequantises only fp8, mxfp8, fbgemm_fp8, mxfp4 and "
        f"compressed-tensors. {PLAIN_COPY}"
    )


def _fp8(stated: dict[str, Any], method: str) -> list[Scheme]:
    if size := stated.get("weight_block_size") or ((1, 32) if method == "mxfp8" else None):
        embeddings = [_BY_TENSOR] if stated.get("modules_to_convert") else []
        return [Scheme(True, 8, _block(*size)), *embeddings]
    # Where the field is absent, transformers takes it for 128 x 128 and vLLM for no blocks.
    return [_BY_TENSOR, _BY_ROW] + ([] if "weight_block_size" in stated else [Scheme(True, 8, (128, 128))])


def _compressed_tensors(source: str, stated: dict[str, Any]) -> list[Scheme]:
    def refuse(feature: str) -> Refusal:
        return Refusal(f"{source} is compressed-tensors with {feature}, which Primus cannot undo. {PLAIN_COPY}")

    groups = list((stated.get("config_groups") or {}).values())
    if (sparsity := (stated.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refuse(f"the sparse format {sparsity}")
    if stated.get("transform_config"):
        raise refuse("rotated weights (transform_config)")
    if unknown := [each["format"] for each in (stated, *groups) if each.get("format") not in (None, *_FORMATS)]:
        raise refuse(f"the format {unknown[0]}")
    schemes = []
    for weights in filter(None, (group.get("weights") for group in groups)):
        kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
        if bits not in {"float": (4, 8), "int": (2, 4, 8)}.get(kind, ()):
            raise refuse(f"{bits}-bit {kind} weights")
        match strategy := weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group"):
            case "tensor" | "channel":
                block = (_BY_TENSOR if strategy == "tensor" else _BY_ROW).block
            case "group" | "tensor_group":
                block = _block(1, size)
            case "block":
                block = _block(*weights["block_structure"])
            case _:
                raise refuse(f"scales by {strategy}")
        is_symmetric = weights.get("symmetric", True)
        if (kind, bits) == ("float", 4) and not is_symmetric:
            raise refuse("zero points for FP4")
        schemes.append(Scheme(kind == "float", bits, block, not is_symmetric, strategy == "tensor_group"))
    return schemes


def _block(rows: Any, columns: Any) -> tuple[int, int]:
    if not all(isinstance(size, int) and size > 0 for size in (rows, columns)):
        raise ValueError(f"no block is {rows} x {columns}")
    return rows, columns
