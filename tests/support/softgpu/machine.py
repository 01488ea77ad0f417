"""Describes a machine of software GPUs, and the variables that give it to a process. Imports no torch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILT = ROOT / ".softgpu"
STAND_INS = ROOT / "tests/support/stand_ins"
_STARTUP = Path(__file__).resolve().parent / "startup"


@dataclass(frozen=True)
class Card:
    product: str
    arch: str
    capability: tuple[int, int]
    memory_gib: int
    compute_units: int
    shared_memory_kib: int

    @property
    def has_fnuz(self) -> bool:
        """Says whether its FP8 types are the FNUZ ones, and not OCP's."""
        return self.arch == "gfx942"


CARDS = {
    "mi300x": Card("AMD Instinct MI300X", "gfx942", (9, 4), 192, 304, 64),
    "mi325x": Card("AMD Instinct MI325X", "gfx942", (9, 4), 256, 304, 64),
    "mi355x": Card("AMD Instinct MI355X", "gfx950", (9, 5), 288, 256, 160),
}


@dataclass(frozen=True)
class Machine:
    card_name: str = "mi300x"
    gpus: int = 1
    hollow: bool = False
    """A hollow device does no arithmetic on large tensors and never touches their memory, so any model fits."""
    libraries: bool = False
    """Whether the stand-ins for Primus-Turbo, AITER and FlashAttention can be imported."""
    counts_file: str | None = None
    """Where rank 0 appends what each training step did, as a line of JSON."""
    free_mib: int | None = None
    """The memory that a rank can really allocate, if that is less than the card says it has."""

    @property
    def card(self) -> Card:
        return CARDS[self.card_name]

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        """Returns `base` with this machine in place of any other that it describes."""
        if not (BUILT / ".installed").exists():
            raise SystemExit("The software GPU is not built. Run `make softgpu`.")
        own = [str(each) for each in (_STARTUP, ROOT, BUILT / "site", STAND_INS)]
        others = [each for each in base.get("PYTHONPATH", "").split(os.pathsep) if each and each not in own]
        caches = {f"{name.upper()}_CACHE_DIR": str(BUILT / "cache" / name) for name in ("torchinductor", "triton")}
        return {
            **caches,
            **base,
            "SOFTGPU": self.card_name,
            "SOFTGPU_COUNT": str(self.gpus),
            "SOFTGPU_HOLLOW": "1" if self.hollow else "",
            "SOFTGPU_COUNTS_FILE": self.counts_file or "",
            "SOFTGPU_FREE_MIB": str(self.free_mib or ""),
            "PYTHONPATH": os.pathsep.join([*(own if self.libraries else own[:-1]), *others]),
            "PATH": os.pathsep.join(dict.fromkeys([str(BUILT / "bin"), *base["PATH"].split(os.pathsep)])),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def rocminfo(self) -> str:
        """Returns the lines of `rocminfo` that say which GPUs there are."""
        card = self.card
        return "".join(
            f"*******\nAgent {number}\n*******\n  Name: {card.arch}\n  Marketing Name: {card.product}\n"
            f"  Device Type: GPU\n  Compute Unit: {card.compute_units}\n"
            f"  Pool Info:\n    Pool 1\n      Size: {card.memory_gib << 20}({card.memory_gib << 20:#x}) KB\n"
            for number in range(1, self.gpus + 1)
        )


def is_in_use(variables: Mapping[str, str] = os.environ) -> bool:
    """Says whether a process with these variables has a software GPU."""
    return "SOFTGPU" in variables


def this_machine(variables: Mapping[str, str] = os.environ) -> Machine:
    return Machine(
        card_name=variables["SOFTGPU"],
        gpus=int(variables["SOFTGPU_COUNT"]),
        hollow=bool(variables["SOFTGPU_HOLLOW"]),
        libraries=str(STAND_INS) in variables.get("PYTHONPATH", "").split(os.pathsep),
        counts_file=variables["SOFTGPU_COUNTS_FILE"] or None,
        free_mib=int(variables["SOFTGPU_FREE_MIB"] or 0) or None,
    )
