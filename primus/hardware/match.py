"""Matches a detected GPU to an option of the `hw` group."""

import dataclasses
import importlib.util
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from primus.config.convert import from_flat, updated
from primus.config.groups import Catalog, vendor_variables
from primus.config.schema import Config
from primus.config.schema.machine import Hardware
from primus.errors import Refusal, one_of
from primus.hardware.detect import Gpu, local_gpus, mask_conflict
from primus.plugins import task_of

_MEMORY_TOLERANCE = 0.05


def detect_option(catalog: Catalog) -> str:
    if conflict := mask_conflict():
        raise Refusal(conflict)
    gpus = local_gpus()
    return option_for(_strongest(gpus), catalog) if gpus else "cpu"


def option_for(gpu: Gpu, catalog: Catalog) -> str:
    """Returns the `hw` option that describes the GPU, or `generic`.

    Its size counts too, because gfx942 is both MI300X and MI325X, and a partition keeps its card's name.
    """
    # Composing takes a tenth of a second for each, so only the files that name this architecture.
    options = [name for name, file in catalog.options("hw").items() if gpu.arch.encode() in file.read_bytes()]
    known = [from_flat(catalog.compose({"hw": option})).hw for option in options]
    alike = [hw for hw in known if hw.arch == gpu.arch and _same_memory(hw, gpu) and _compute_fraction(hw, gpu) == 1]
    if _is_named(gpu):
        alike = [hw for hw in alike if is_product(hw, gpu)]
    return alike[0].name if len(alike) == 1 else "generic"


def could_be(hw: Hardware, gpu: Gpu) -> bool:
    if hw.vendor not in (None, gpu.vendor) or hw.arch not in (None, gpu.arch):
        return False
    if hw.product is not None and _is_named(gpu):
        return is_product(hw, gpu)
    # A partition has a whole fraction of its card's compute units. An MI308X has 80 to MI300X's 304.
    fewer, more = sorted((hw.compute_units or 1, gpu.compute_units or 1))
    return more % fewer == 0


def gpus_for(hw: Hardware, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs that a run on `hw` would use, which are all of one kind."""
    if not (possible := [gpu for gpu in gpus if could_be(hw, gpu)]):
        return []
    best = _strongest(possible)
    return [gpu for gpu in possible if (gpu.arch, gpu.integrated) == (best.arch, best.integrated)]


def as_found(hw: Hardware, gpu: Gpu) -> Hardware:
    """Returns `hw` with its open fields taken from the GPU, and with a partition's memory and peak speed."""
    if hw.arch is None:
        return dataclasses.replace(
            hw,
            vendor=gpu.vendor,
            arch=gpu.arch,
            memory_gib=hw.memory_gib or gpu.memory_gib,
            precisions=tuple(name for name in hw.precisions if name in precisions_of(gpu)),
            env=vendor_variables(gpu.vendor) | hw.env,
        )
    share, memory_gib = _compute_fraction(hw, gpu), hw.memory_gib or gpu.memory_gib
    if share == 1 and gpu.memory_gib > (1 - _MEMORY_TOLERANCE) * memory_gib:
        return hw
    return dataclasses.replace(
        hw,
        memory_gib=gpu.memory_gib if share > 1 else min(memory_gib, gpu.memory_gib),
        compute_units=gpu.compute_units or hw.compute_units,
        bf16_tflops=hw.bf16_tflops and hw.bf16_tflops * share,
        fp8_tflops=hw.fp8_tflops and hw.fp8_tflops * share,
        memory_tb_s=hw.memory_tb_s and hw.memory_tb_s * share,
        busbw_reference=(),
    )


def is_product(hw: Hardware, gpu: Gpu) -> bool:
    try:
        return hw.product is not None and re.search(hw.product, gpu.product) is not None
    except re.error as error:
        raise Refusal(f"hw.product={hw.product} is not a regular expression: {error}.") from None


def precisions_of(gpu: Gpu) -> tuple[str, ...]:
    """Returns the precisions that the GPU's architecture can run, for a GPU that has no `hw` option."""
    if gpu.vendor == "nvidia":
        capability = int(gpu.arch.removeprefix("sm"))
        bf16, fp8, mx = capability >= 80, capability >= 89, capability >= 100
    else:
        bf16, fp8, mx = True, gpu.arch.startswith(("gfx942", "gfx95", "gfx12")), gpu.arch.startswith("gfx95")
    able = {"fp32": True, "bf16": bf16, "fp8": fp8, "fp8_delayed": fp8, "fp8_rowwise": fp8, "mxfp8": mx}
    able["mxfp4"] = mx and gpu.vendor == "amd"
    return tuple(name for name in able if able[name])


def describe(gpus: Sequence[Gpu]) -> str:
    kinds = Counter(f"{gpu.product or 'GPU'} ({gpu.arch}, {gpu.memory_gib:.0f} GiB)" for gpu in gpus)
    return " and ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"


def _is_named(gpu: Gpu) -> bool:
    """Returns whether the GPU has a model name. Without its table of names, ROCm calls any "AMD Radeon Graphics"."""
    return any(character.isdigit() for character in gpu.product)


def _same_memory(hw: Hardware, gpu: Gpu) -> bool:
    return hw.memory_gib is not None and abs(gpu.memory_gib / hw.memory_gib - 1) < _MEMORY_TOLERANCE


def _compute_fraction(hw: Hardware, gpu: Gpu) -> float:
    """Returns the fraction of the card's compute units that the GPU has, which is below 1 for a partition."""
    return gpu.compute_units / hw.compute_units if gpu.compute_units and hw.compute_units else 1


def _strongest(gpus: Sequence[Gpu]) -> Gpu:
    """Returns the most powerful GPU. Memory counts last, since an integrated GPU reports a part of the host's."""
    return max(gpus, key=lambda gpu: (not gpu.integrated, gpu.compute_units or 0, gpu.memory_gib))


AMD_DRIVER = Path("/dev/kfd")


def resolve_hardware(config: Config) -> Config:
    """Fills in the number of GPUs, and what `hw` leaves open or overstates, from the GPUs that are here."""
    hw, gpus = config.hw, matching_gpus(config)
    if gpus and (hw.arch is None or not task_of(config).examines_gpus):  # that reports a partition as a fault
        hw = as_found(hw, min(gpus, key=lambda gpu: gpu.memory_gib))
    if config.precision.name not in hw.precisions:
        raise Refusal(
            f"hw={hw.name}{f' ({hw.arch})' if hw.arch else ''} cannot run precision={config.precision.name}. "
            f"Use {one_of(hw.precisions)}."
        )
    if config.precision.bits == 4 and (config.precision.scaling != "mx" or config.precision.name != "mxfp4"):
        raise Refusal("precision.bits=4 is MXFP4, with its own scaling. Use precision=mxfp4, and leave that key out.")
    # A job on several nodes, or a mirrored one, is not sized by the cards that happen to be here.
    here = 0 if config.nodes > 1 or task_of(config).mirrors else len(gpus)
    return updated(config, {"hw": hw, "gpus_per_node": config.gpus_per_node or here or hw.gpus})


def hardware_notes(asked: Hardware, config: Config) -> list[str]:
    """Returns a note if this machine's GPUs differ from `asked`, which is `hw` before it was resolved."""
    if asked.arch is None or asked == config.hw:
        return []
    return [
        f"hw={asked.name} has {asked.memory_gib or 0:.0f} GiB for each GPU, and this machine has "
        f"{describe(matching_gpus(config))}. The plan and MFU are for what it has."
    ]


def lacks_its_gpu(config: Config) -> bool:
    """Returns whether the run would start on this machine, and is for a GPU that is not here."""
    if config.on_cpu or not config.runs_here or matching_gpus(config):
        return False
    # A host with AMD's driver and no ROCm cannot say what it has. The image can, and its ranks check.
    in_image = config.container.name != "none" and config.hw.vendor == "amd"
    return not (in_image and not local_gpus() and AMD_DRIVER.exists())


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def matching_gpus(config: Config) -> list[Gpu]:
    if config.on_cpu or not config.runs_here:
        return []
    return gpus_for(config.hw, local_gpus())
