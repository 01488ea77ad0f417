"""The fractions of a GPU's peaks that a run reaches, by its vendor, its GPU and its attention kernel."""

import functools
import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from primus.config.limits import FAST_YAML
from primus.config.schema import RunConfig
from primus.hardware.detect import local_gpus
from primus.kernels.catalog import LIBRARIES, candidates
from primus.plugins import backend_of

FITTED_FILE = Path(__file__).with_name("fitted.yaml")
AITER_GAIN = 3.05
"""The speed of AITER's attention over PyTorch's.

In AMD's profile of Llama 70B, PyTorch's forward and backward kernels take 7.48% and 19.47% of a step, and AITER's take
47% and 75% less (ROCm/rocm-blogs@d7e207d blogs/software-tools-optimization/primus-deep-dive).
"""
_ON_AITER = ("aiter", "turbo")
_WIDEST_AITER_HEAD = 256

Attention = Literal["aiter", "pytorch", "other"]


class Efficiency(NamedTuple):
    """The fractions of the peaks that one vendor's GPUs reach."""

    matmul: float
    """The fraction that a dense GEMM in BF16 reaches."""
    narrowing: float
    """A factor on `matmul` for FP8, and again for FP4: halving the width doubles the peak, but not the speed."""
    experts: float
    """The fraction of the BF16 peak that the routed experts' GEMMs reach, in any precision."""
    te_experts: float
    """The same for Transformer Engine's experts."""
    attention: float
    """The fraction that PyTorch's attention reaches."""
    streaming: float
    overlap: float
    """The fraction of an overlapped collective's time that computation really hides."""


class Fit(NamedTuple):
    """What `benchmarks/planner.py` fits to the runs on one vendor's GPUs."""

    shares: Efficiency
    setups: dict[str, float]
    """A factor on the speed of the matrix units, for each GPU and attention kernel that has published runs.

    GPUs differ in the clock that they can sustain, and the runs without AITER also had an older ROCm.
    """

    def of(self, gpu: str, attention: Attention) -> Efficiency:
        """Returns the efficiencies of one GPU and attention kernel.

        A pair with no published run gets the factor of that GPU in AMD's image, or else none.
        """
        shares = self.shares
        factor = self.setups.get(setup_name(gpu, attention)) or self.setups.get(setup_name(gpu, "aiter"), 1.0)
        return shares._replace(
            matmul=shares.matmul * factor,
            experts=shares.experts * factor,
            te_experts=shares.te_experts * factor,
            attention=shares.attention * factor * (AITER_GAIN if attention == "aiter" else 1),
        )


def setup_name(gpu: str, attention: Attention) -> str:
    return f"{gpu}+{attention}"


@functools.cache
def fitted() -> dict[str, Any]:
    """Returns what `python -m benchmarks.planner --write` stored: each vendor's fit, and each published run's error."""
    return yaml.load(FITTED_FILE.read_bytes(), FAST_YAML)


@functools.cache
def fit_of(vendor: str | None) -> Fit:
    """Returns a vendor's fit. A GPU of no known vendor gets NVIDIA's, which rests on more runs."""
    stored = fitted()[vendor or "nvidia"]
    return Fit(Efficiency(**stored["shares"]), stored["setups"])


def efficiency_of(config: RunConfig) -> Efficiency:
    return fit_of(config.hw.vendor).of(config.hw.name, expected_attention(config))


def expected_attention(config: RunConfig) -> Attention:
    """Returns whose attention kernel the run is expected to use, before kernel selection has timed any.

    On AMD's GPUs, Primus-Turbo and Transformer Engine both run AITER's kernels.
    """
    backend, named = backend_of(config), config.kernels.attention
    if config.hw.vendor != "amd":
        is_usual = named in ("auto", "sdpa", "sdpa_flash", "varlen") and not backend.uses_transformer_engine
        return "pytorch" if is_usual else "other"
    if named != "auto":
        return "aiter" if named in _ON_AITER else "pytorch" if named in ("sdpa", "sdpa_flash", "varlen") else "other"
    if backend.uses_transformer_engine:
        is_wanted = config.backend.overrides.get("transformer_impl") != "local"
        return "aiter" if is_wanted and _will_find(config, "transformer_engine") else "pytorch"
    usable = set(candidates(config, "attention")) if max(config.model.head_sizes) <= _WIDEST_AITER_HEAD else set()
    return "aiter" if any(name in usable and _will_find(config, LIBRARIES[name]) for name in _ON_AITER) else "pytorch"


def _will_find(config: RunConfig, package: str) -> bool:
    """Returns whether the ranks will have one of AMD's packages.

    A job in a container, or one that is planned on a machine which cannot run it, is taken to run in AMD's image.
    """
    if config.container.name != "none":
        return True
    runs_in_this_python = _has_rocm_torch() or (config.runs_here and any(gpu.vendor == "amd" for gpu in local_gpus()))
    return not runs_in_this_python or _is_installed(package)


@functools.cache
def _has_rocm_torch() -> bool:
    try:
        return "rocm" in importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return False


@functools.cache
def _is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None
