"""Says which ranks the tests fork, and which imports `fork_server.py` does for them beforehand.

Those imports take longer than most tests train. Training ranks on a CPU, exports and the ranks of `on_ranks` are
forked, whether a test's own process, another process or Slurm starts them. A rank starts as it does for a user in a
container, on a real GPU, with a PYTHONPATH that does not come from `python_path`, and in a test that uses
`fresh_ranks`.
"""

import dataclasses
import importlib
import json
import os
import re
from pathlib import Path

from primus.config import convert
from primus.plugins import backend_of
from primus.runs.folder import RunFolder
from tests.support.configs import resolved
from tests.support.softgpu import machine

_READ_ON_IMPORT = re.compile(
    r"(PYTHON|(PY)?TORCH|TRITON|SOFTGPU|HF_|TRANSFORMERS|DIFFUSERS|TOKENIZERS|NVTE_|OMP_|MKL_|THP_|MALLOC_|GLIBC_|LD_"
    r"|LC_|LANG|HOME$|\w+_VISIBLE_DEVICES)"
)
_READ_LATER = ("PYTHONPATH", "TORCHINDUCTOR_CACHE_DIR", "TORCH_GLOO_LAZY_INIT", "SOFTGPU_COUNTS_FILE")
_BACKENDS = {"torchtitan": "", "megatron": "backend=megatron", "transformers": "backend=transformers"}
_BACKENDS |= {"diffusion": "model=wan2.1_tiny"}
_ON_A_GPU = "-gpu"
"""Ends the name of a stage that is for the software GPU."""
_INDUCTOR = "Inductor" + _ON_A_GPU
_MODULES = {
    "torch": (
        *(f"primus.worker.{name}" for name in ("main", "loop", "world", "checkpoint.export")),
        *(f"primus.worker.startup.{name}" for name in ("kernel_cache", "torch_api")),
        "torch._dynamo",
        "primus.data.text.prepare",
        "primus.data.text.loader",
    ),
    # These libraries import most of their modules only when a model is first built.
    "transformers": ("transformers.models.auto.modeling_auto", "transformers.models.llama.modeling_llama"),
    "diffusion": ("primus.backends.diffusion.wan",),
    "Inductor": ("tests.support.softgpu.warm_compiler",),
}


def python_path(*folders):
    """Returns a PYTHONPATH of those folders with which a rank is still forked."""
    return os.pathsep.join(map(str, (*folders, Path(__file__).with_name("forking"))))


def server_variables(usual, of_rank):
    """Returns the tests' usual variables, with the rank's own values of those that libraries read as they load."""

    def is_read_on_import(name):
        return _READ_ON_IMPORT.match(name) and name not in _READ_LATER

    kept = {name: value for name, value in usual.items() if not is_read_on_import(name)}
    variables = kept | {name: value for name, value in of_rank.items() if is_read_on_import(name)}
    if machine.is_in_use(of_rank):
        return dataclasses.replace(machine.this_machine(of_rank), counts_file=None).environment(variables)
    return variables


def stages_of(job, variables):
    """Returns the stages of imports that a job needs, or None if it is to start afresh."""
    verb, folder, *_ = job
    if verb == "cases":
        return ["torch", *json.loads(Path(folder, "job.json").read_text())["preload"]]
    try:
        config = convert.resolved(RunFolder(Path(folder)).read_config())
        on_gpu = verb == "run" and not config.on_cpu
        if verb == "run" and (not config.needs_ranks or (on_gpu and not machine.is_in_use(variables))):
            return None
    except Exception:  # a test has spoilt the folder, or the run needs a plug-in that only it has
        return None
    backend = [config.backend.name + _ON_A_GPU * on_gpu] * (config.backend.name in _BACKENDS)
    compiler = [_INDUCTOR] * (on_gpu and config.train.compile)
    return ["torch", *backend, *compiler, *["peft"] * bool(config.lora.rank)]


def load(stage):
    """Imports one stage: a backend, which patches what it imports, a key of `_MODULES`, or a module."""
    if (backend := stage.removesuffix(_ON_A_GPU)) in _BACKENDS:
        hw = "hw=cpu" if backend == stage else f"hw={machine.this_machine().card_name} gpus_per_node=1"
        backend_of(config := resolved(f"{hw} {_BACKENDS[backend]}")).load(config)
    for name in _MODULES.get(backend, () if backend in _BACKENDS else (stage,)):
        importlib.import_module(name)


def run(job):
    if job[0] == "cases":
        importlib.import_module("tests.support.ranks").main(job[1])
    else:
        importlib.import_module("primus.worker.main").main(job)
