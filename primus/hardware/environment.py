"""Decides the environment variables that a run's ranks get."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from primus.config.schema import RunConfig
from primus.config.secrets import is_secret
from primus.hardware.detect import MASKS, TORCH_MASKS, local_gpus
from primus.hardware.match import gpus_for
from primus.plugins import backend_of, task_of


@dataclass(frozen=True)
class Required:
    """A variable without which a run computes wrongly, or not at all."""

    name: str
    value: str
    otherwise: str


# From AMD-AGI/Primus: tools/installation/README.md, and pull requests 1178 and 962.
_OF_ARCH = {
    "gfx942": tuple(
        Required(name, "1", "attention's backward pass can give infinite gradients on gfx942")
        for name in ("NVTE_CK_IS_V3_ATOMIC_FP32", "PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32")
    ),
    "gfx950": (Required("RCCL_WARP_SPEED_AUTO", "0", "RCCL can give NaNs on gfx950"),),
}
NO_BUFFER_OPS = Required("AMDGCN_USE_BUFFER_OPS", "0", "AMD's Triton can miscompile stores in backward kernels")
KEEP_CASTS = Required(
    "TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "1", "Inductor drops BF16 casts, which changes gradients"
)
SYMMETRIC_MEMORY = Required("NCCL_CUMEM_ENABLE", "1", "RCCL gathers on the compute units, and not on the copy engines")
_MXFP8 = Required("NVTE_ROCM_ENABLE_MXFP8", "1", "Transformer Engine refuses MXFP8 on ROCm")
_WIDEST_PIPELINED_NORM = 4096
"""Inductor's kernel for a norm's backward pass loads three rows ahead. Wider rows than these spill its registers."""
_OF_A_LIBRARY = re.compile(
    r"(AITER|AMD|AMDGCN|CK|CUBLAS|CUDA|CUDNN|FI|GLOO|GPU|HIP|HIPBLASLT|HSA|MIOPEN|MKL|MSCCL|MSCCLPP|NCCL|NVTE|OMP"
    r"|PRIMUS_TURBO|PYTORCH|RCCL|ROCBLAS|ROCR|TE|TENSILE|TORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON|UCX)_"
)
_OF_ONE_RUN = re.compile(r"(CACHE|JIT|DUMP)_DIR$|_(TEMP|DEBUG|DUMP|LOG)_FILE$|FILENAME$|_VISIBLE_DEVICES$")


def _compiles_for_amd(config: RunConfig) -> bool:
    return not config.on_cpu and config.hw.vendor == "amd" and config.train.compile and task_of(config).builds_model


def required_variables(config: RunConfig) -> list[Required]:
    if config.on_cpu or config.hw.vendor != "amd":
        return []
    required = list(_OF_ARCH.get(config.hw.arch or "", ()))
    if config.kernels.all_gather == "copy_engines":
        required.append(SYMMETRIC_MEMORY)
    if _compiles_for_amd(config):
        required += [NO_BUFFER_OPS, KEEP_CASTS]
    elif config.kernels.fused == "triton" or config.precision.delayed:  # Triton's kernels may run in eager blocks too
        required.append(NO_BUFFER_OPS)
    if config.precision.scaling == "mx" and backend_of(config).uses_transformer_engine:
        required.append(_MXFP8)
    return required


def rank_variables(config: RunConfig, shell: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that Primus sets for the ranks.

    Later sources override earlier ones: `hw.env`, the shell, the required variables, and the `env` keys.
    """
    defaults = dict(config.hw.env)
    if config.nodes == 1:
        # Gloo would use whatever the host's name resolves to, which need not be reachable.
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if _compiles_for_amd(config) and config.model.dim > _WIDEST_PIPELINED_NORM:
        defaults["TORCHINDUCTOR_MIX_ORDER_REDUCTION_ALLOW_MULTI_STAGES"] = "0"
    variables = {name: shell.get(name, value) for name, value in defaults.items()}
    required = {each.name: each.value for each in required_variables(config)}
    return variables | _hiding_other_gpus(config) | required | config.env


def library_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that can affect a rank's speed, which a result records for comparisons."""
    found = {name: value for name, value in variables.items() if _OF_A_LIBRARY.match(name)}
    return {
        name: found[name] for name in sorted(found) if not (_OF_ONE_RUN.search(name) or is_secret(name, found[name]))
    }


def required_notes(config: RunConfig, shell: Mapping[str, str]) -> list[str]:
    """Returns a note for each required variable that the user, the shell or an image may have set otherwise."""
    notes, over_the_image = [], []
    for each in required_variables(config):
        name, value = each.name, each.value
        asked = shell.get(name, config.hw.env.get(name, value))
        if config.env.get(name, value) != value:
            notes.append(f"env.{name}={config.env[name]} is a risk: without {value}, {each.otherwise}.")
        elif name not in config.env and asked != value:
            notes.append(
                f"The ranks get {name}={value} in place of {asked}: otherwise {each.otherwise}. "
                f"Only +env.{name}={asked} overrides that."
            )
        elif config.container.name != "none":
            over_the_image.append(f"{name}={value}")
    if over_the_image:
        notes.append(f"For correct results the ranks get {', '.join(over_the_image)}, whatever the image sets.")
    return notes


def _hiding_other_gpus(config: RunConfig) -> dict[str, str]:
    """Returns a mask that hides GPUs of another kind, such as an integrated one, because rank N takes GPU N."""
    if config.on_cpu or not config.runs_here or config.env.keys() & set(MASKS):
        return {}
    own = gpus_for(config.hw, local_gpus())
    if len(own) in (0, len(local_gpus())):
        return {}
    mask = {TORCH_MASKS[own[0].vendor][0]: ",".join(str(gpu.index) for gpu in own)}
    return mask if own[0].vendor == "amd" else mask | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # nvidia-smi's order
