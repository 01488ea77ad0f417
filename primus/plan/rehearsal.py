"""Shrinks a resolved run until this machine's CPU can train it, keeping every kind of thing that it does."""

from typing import Any

from primus.callbacks import rehearsal_keys, unrehearsed
from primus.config.convert import from_flat, to_flat, updated
from primus.config.groups import Catalog
from primus.config.schema import Config, Request, RunConfig, RunSettings
from primus.config.schema.launch import Container, LauncherSettings
from primus.config.schema.machine import Kernels, Precision, Profile
from primus.config.schema.training import Branch
from primus.families import parameters
from primus.kernels.context_parallel import uses_ring
from primus.plan.derive import describe_layout
from primus.plugins import backend_of, family_of, source_of

STEPS, SAVE_AT = 4, 2


def miniature(config: RunConfig, given: frozenset[str]) -> tuple[Request, list[str]]:
    """Returns the request for the rehearsal, and notes on what it shrank and what it cannot try."""
    family = family_of(config)
    layout = family.small_layout(config.parallelism)
    full_size = backend_of(config).full_size_options
    left_out = [name for name in config.backend.overrides if name.startswith(full_size)]
    # Compiling for a CPU takes longer than all the rest and makes other kernels, so it has to be asked for.
    compiles = config.train.compile and "train.compile" in given
    changes: dict[str, Any] = {
        "nodes": 1,
        "gpus_per_node": layout.dp * layout.tp * layout.pp * layout.cp,
        "hw": from_flat(Catalog().compose({"hw": "cpu"})).hw,
        "launcher": LauncherSettings(),
        "run": RunSettings(name=f"{config.run.name.removesuffix('-rehearsal')}-rehearsal"),
        "container": Container(),
        "branch": Branch(),
        "kernels": Kernels(),
        "profile": Profile(),
        "parallelism": layout,
        "backend.overrides": {key: value for key, value in config.backend.overrides.items() if key not in left_out},
        "train.steps": STEPS,
        "train.epochs": None,
        "train.tokens": None,
        "checkpoint.keep_every": 0,
        "generate.max_tokens": min(config.generate.max_tokens, 8),
        "train.local_batch_size": 2 * layout.pp,
        "train.grad_accum": min(config.train.grad_accum, 2),
        "train.global_batch_size": None,
        "train.compile": compiles,
        "tune": False,
        "plan.untuned": {},
        "plan.auto_checkpoint": False,
        "train.lighter_layers": min(config.train.lighter_layers, 1),
        "optimizer.warmup_steps": min(config.optimizer.warmup_steps, 1),
        "eval.every": SAVE_AT if config.eval.every else 0,
        "eval.samples": min(config.eval.samples, 8),
        "generate.every": SAVE_AT if config.generate.every else 0,
        "checkpoint.every": SAVE_AT,
        "checkpoint.init_from": None,
        "checkpoint.init_step": None,
        **rehearsal_keys(config),
    }
    if config.precision.scaling and not backend_of(config).emulates_fp8:
        changes["precision"] = Precision("bf16", config.precision.dtype)
    changes |= family.miniature(config, layout)
    if source_of(config).packs or config.generates:  # conversations and prompts cannot be made shorter
        changes["train.seq_len"] = config.train.seq_len
    small = updated(from_flat(to_flat(config)), changes)
    return Request(small), [_shrunk(config, small), _untried(config, small, left_out)]


def _shrunk(full: RunConfig, small: Config) -> str:
    changes = {
        "parameters": [f"{parameters(each.model):,}" for each in (full, small)],
        "layout": [describe_layout(each.parallelism) for each in (full, small)],
        "local batch": [
            f"{each.train.local_batch_size} x {family_of(each).describe_sample(each)}" for each in (full, small)
        ],
        "steps": [f"{each.train.steps:,}" for each in (full, small)],
    }
    listed = "; ".join(f"{name} {before} -> {now}" for name, (before, now) in changes.items() if before != now)
    return f"This is a rehearsal on the CPU, and its figures say nothing of the real run's. Shrunk: {listed}."


def _untried(full: RunConfig, small: Config, left_out: list[str]) -> str:
    untried = {
        "memory and speed at full size (task=plan estimates them)": True,
        f"the kernels and the communication library of hw={full.hw.name}": not full.on_cpu,
        "torch.compile (train.compile=true tries it)": full.train.compile and not small.train.compile,
        f"precision={full.precision.name}": full.precision.scaling != small.precision.scaling,
        "ring attention, in place of which it has Ulysses": uses_ring(full),
        "the real VAE and text encoder": family_of(full).encoder_files(full),
        f"container={full.container.name}": full.container.name != "none",
        "the settings of kernels": full.kernels != small.kernels,
        "replicas beside the other degrees": full.parallelism.dp_replicate > 1 == small.parallelism.dp_replicate,
        "the network between nodes": full.nodes > 1,
        f"launcher={full.launcher.name}": not full.runs_here,
        f"loading {full.checkpoint.init_from}": full.checkpoint.init_from,
        f"run.dir={full.run.dir}, in place of which it has a new folder": full.run.dir,
        **dict.fromkeys(unrehearsed(full), True),
        **{f"backend.overrides.{name}": True for name in left_out},
    }
    return f"Not tried: {'; '.join(name for name, applies in untried.items() if applies)}."
