"""Relates a detected GPU to the options of `hw`."""

import re
from collections import Counter
from collections.abc import Sequence

from primus.config.convert import from_flat
from primus.config.groups import Catalog
from primus.config.schema import Hardware
from primus.errors import Refusal
from primus.hardware.detect import Gpu, local_gpus


def detect_option(catalog: Catalog) -> str:
    gpus = local_gpus()
    return option_for(max(gpus, key=lambda gpu: gpu.memory_gib), catalog) if gpus else "cpu"


def option_for(gpu: Gpu, catalog: Catalog) -> str:
    """gfx942 is both MI300X and MI325X, and a partition keeps the card's name: so name and memory count."""
    # Composing takes a tenth of a second for each, so only the files that name this architecture.
    options = [name for name, file in catalog.options("hw").items() if gpu.arch.encode() in file.read_bytes()]
    known = [from_flat(catalog.compose({"hw": option})).hw for option in options]
    alike = [hw for hw in known if hw.arch == gpu.arch and _same_memory(hw, gpu)]
    if _is_named(gpu):
        alike = [hw for hw in alike if is_product(hw, gpu)]
    return alike[0].name if len(alike) == 1 else "generic"


def could_be(hw: Hardware, gpu: Gpu) -> bool:
    if hw.vendor not in (None, gpu.vendor) or hw.arch not in (None, gpu.arch):
        return False
    return hw.product is None or not _is_named(gpu) or is_product(hw, gpu)


def is_product(hw: Hardware, gpu: Gpu) -> bool:
    try:
        return hw.product is not None and re.search(hw.product, gpu.product) is not None
    except re.error as error:
        raise Refusal(f"hw.product={hw.product} is not a regular expression: {error}.") from None


def precisions_of(gpu: Gpu) -> tuple[str, ...]:
    """What an architecture can run, for a GPU that has no file of its own."""
    if gpu.vendor == "nvidia":
        capability = int(gpu.arch.removeprefix("sm"))
        bf16, fp8, mx = capability >= 80, capability >= 89, capability >= 100
    else:
        bf16, fp8, mx = True, gpu.arch.startswith(("gfx942", "gfx95", "gfx12")), gpu.arch.startswith("gfx95")
    able = {"fp32": True, "bf16": bf16, "fp8": fp8, "fp8_rowwise": fp8, "mxfp8": mx}
    return tuple(name for name in able if able[name])


def describe(gpus: Sequence[Gpu]) -> str:
    kinds = Counter(f"{gpu.product or 'GPU'} ({gpu.arch}, {gpu.memory_gib:.0f} GiB)" for gpu in gpus)
    return " and ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"


def _is_named(gpu: Gpu) -> bool:
    """Without its table of device names, ROCm calls every card "AMD Radeon Graphics", or nothing."""
    return any(character.isdigit() for character in gpu.product)


def _same_memory(hw: Hardware, gpu: Gpu) -> bool:
    return hw.memory_gib is not None and abs(gpu.memory_gib / hw.memory_gib - 1) < 0.05
