"""Backends. Each is a package of modules with fixed names, of which the first two are required.

- `description`: a `Description`, which imports no torch.
- `engine`: `build(config, device)` returns an `Engine`. If the model works on latents, `encode(config, device, share)`
  fills their cache.
- `patches`: loaded before the others, and its `apply(config)` called.
- `attention_shapes`: `attention_shapes(config, device)` counts the layers of each `AttentionShape`, where the keys of
  `model` do not state them all. The attention kernels are tried at each. It sends nothing to other ranks.
- `trial_blocks`: `fp8_layers(config, device)` and `compiled_blocks(config, device)` yield a `FastPath` for each shape,
  to be tried before `build`. Neither sends anything to other ranks.
- `export`: `to_hugging_face(config, weights)` renames a checkpoint's weights one at a time, if they do not have the
  names of `transformers`. Or else `export(config, weights, to, options)` fills the whole folder. A backend that
  reads a model's files by rules of its own also has `reading`, `as_published` and `changed`, as `transformers` does.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from primus.backends.costs import Collective, Tensors, Work
from primus.config.convert import spell
from primus.config.schema import Config, RunConfig
from primus.config.schema.training import Optimizer
from primus.data import Share
from primus.errors import Refusal, one_of
from primus.plugins import backend_package, family_of, source_of
from primus.weights import ExportDtype

if TYPE_CHECKING:
    import torch

    from primus.data.prompts import Answer


def describe_backend(config: Config) -> Description:
    return cast("Description", importlib.import_module(f"{backend_package(config.backend.name)}.description"))


def load_backend(config: RunConfig, part: str = "engine") -> Any:
    """That module, or None if the backend has none. It imports torch and the library, which takes seconds."""
    if not importlib.util.find_spec(f"{(package := backend_package(config.backend.name))}.{part}"):
        return None
    if part != "patches" and hasattr(patches := load_backend(config, "patches"), "apply"):
        patches.apply(config)
    return importlib.import_module(f"{package}.{part}")


def shares_step(config: Config) -> bool:
    """Whether its description sets `SHARES_STEP`: it trains with `TorchEngine`, and its blocks have every rung."""
    return getattr(describe_backend(config), "SHARES_STEP", False)


def unplanned_options(config: Config) -> list[str]:
    return [name for name in config.backend.overrides if name.startswith(describe_backend(config).UNPLANNED_OPTIONS)]


class Description(Protocol):
    """A backend's `description` module. It never imports torch, and tests keep it true.

    It may also set `BUILDS_OPTIMIZERS`, if its engine honours `optimizer.algorithm`, `.no_decay` and `.state_dtype`
    as `build_optimizers` does; and `REJECTS_STEPS`, if it honours `accepts`. Otherwise those keys are refused.
    """

    PACKAGES: tuple[str, ...]
    """The distributions whose versions a result records."""
    EMULATES_FP8: bool
    """Whether it can round to FP8 on a CPU. If not, a rehearsal leaves FP8 out."""
    CHOOSES_KERNELS: bool
    """Whether its layers compute with Primus's own kernels. Otherwise `check` honours or refuses `kernels.*`."""
    FULL_SIZE_OPTIONS: tuple[str, ...]
    """Beginnings of the native options that need a GPU or the real shape, which a rehearsal leaves out."""
    UNPLANNED_OPTIONS: tuple[str, ...]
    """Beginnings of those that change memory in ways that `tensors` does not follow."""

    def check(self, config: RunConfig) -> list[str]:
        """Refuses what the backend cannot run, and returns notes for the user."""

    def native_options(self, config: RunConfig) -> dict[str, Any]:
        """The run in the backend's own terms, by dotted name."""

    def batch_unit(self, config: Config) -> int:
        """The smallest local batch that the layout can run. Its multiples can run too."""

    def tensors(self, config: RunConfig) -> Tensors:
        """The memory model. Like the two below, it takes a resolved config that passes `check`."""

    def collectives(self, config: RunConfig) -> list[Collective]:
        """Those of one step, without the all-reduces of scalars."""

    def work(self, config: RunConfig) -> Work:
        """The arithmetic and the memory traffic of one step."""


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    grad_norm: float
    lr: float
    metrics: dict[str, float] = field(default_factory=dict)
    """The global means of the objective's other terms, and the load of any experts."""


@dataclass(frozen=True)
class ExportOptions:
    dtype: ExportDtype | None = "float32"
    """None is each tensor's type in the base, unless the run computed more exactly than that."""
    merge: bool = False
    """Whether a LoRA is added into the weights, which makes a whole model of it."""
    original_keys: bool = False
    """Whether weights take the names of the model's first release, in place of Hugging Face's."""
    keep_routing_bias: bool = False
    """Set by a conversion between backends, which needs every router's bias and none of the base's untrained parts."""


class Engine(Protocol):
    """One rank's part of the model and its optimizer. All ranks make each call together.

    A batch is a `Batch` for a language model and a `VideoBatch` for a video model.

    Two attributes are optional for a plug-in, and `TorchEngine` has both.

    - `accepts: Callable[[float, float], bool] | None` is set by the loop, if the description sets `REJECTS_STEPS`.
      `step` then calls it with the loss and the gradient norm, which are the same on all ranks and may not be finite,
      before it updates anything. If it returns False, `step` returns its result and leaves no other trace.
    - `arrived_at: float` is `time.perf_counter()` just before the last step's first collective. It shows a slow rank.
    """

    data_rank: int
    """Which share of the global batch this rank works on."""
    facts: dict[str, Any]
    """What was really built, for `result.json`."""
    notes: list[str]
    """What the user should know about it."""

    def step(self, batches: Sequence[Any]) -> StepResult:
        """One optimizer step."""

    def evaluate(self, batches: Sequence[Any]) -> float:
        """The mean loss over all ranks' batches. It changes nothing."""

    def weights(self) -> dict[str, torch.Tensor]:
        """The live tensors, to save or to load into, under names that do not depend on the layout.

        Each is whole, a DTensor, or another tensor that PyTorch's distributed checkpoints can save and load.
        """

    def optimizer_state(self) -> dict[str, torch.Tensor]:
        """Likewise for the optimizer."""

    def load_pretrained(self, folder: Path) -> None:
        """Takes the weights of a Hugging Face model folder."""

    def resume_at(self, steps_done: int) -> None:
        """Brings the schedule, and whatever follows from the weights, in line with what was loaded.

        A rollback loads and calls it between two steps.
        """


class VideoEngine(Engine, Protocol):
    def generate(self, folder: Path, share: Share) -> dict[Path, str]:
        """Writes a video for each of the config's prompts. Returns every rank's files, with their prompts."""


class LanguageEngine(Engine, Protocol):
    """That of a backend whose description sets `FINE_TUNES`. It also takes `Batch.positions`, and has LoRA."""

    def answer(self, share: Share) -> list[Answer]:
        """To each of the config's prompts."""

    def infer(self, compute: Callable[[Any, Any], torch.Tensor], batch: Any) -> torch.Tensor:
        """`compute(model, batch)` without gradients, with the model as an objective sees it."""


def check_fine_tuning(config: RunConfig) -> None:
    """Packed conversations, LoRA and answering, for a language model."""
    if family_of(config).modality != "language":
        return
    packed, unpacked = "documents", "leave out data.isolate_documents"
    if source_of(config).packs:
        packed, unpacked = "packed conversations", "data.pack=false, which gives each conversation a sample of its own"
    uses = {
        f"keep {packed} apart": (config.isolates_documents, ("cp",), unpacked),
        "train a LoRA": (config.lora.rank, ("tp", "pp", "cp", "ep"), "leave out lora.rank"),
        "generate text": (config.generates, ("tp", "pp", "cp"), "generate from a checkpoint with task=generate"),
    }
    for what, (is_used, degrees, instead) in uses.items():
        other = "" if config.task == "generate" or source_of(config).objective else f", or {instead}"
        if is_used and not getattr(describe_backend(config), "FINE_TUNES", False):
            raise Refusal(f"backend={config.backend.name} cannot {what}. Use backend=torchtitan{other}.")
        for name in (name for name in degrees if is_used and getattr(config.parallelism, name) > 1):
            raise Refusal(f"Primus cannot {what} under parallelism.{name}. Use parallelism=fsdp{other}.")
    if config.lora.rank and config.precision.scaling:
        raise Refusal(f"A language model's LoRA has no precision={config.precision.name}. Use precision=bf16.")


def optimizer_choices(config: Config) -> dict[str, str]:
    """The keys that ask for more than plain AdamW, with their values as they are typed."""
    own, plain = config.optimizer, Optimizer()
    names = (name for name in ("algorithm", "no_decay", "state_dtype") if getattr(own, name) != getattr(plain, name))
    return {f"optimizer.{name}": spell(getattr(own, name)) for name in names}


def check_update(config: RunConfig) -> None:
    """Refuses the keys about a step's update that the backend would ignore."""
    backend, name = describe_backend(config), config.backend.name
    for key, value in () if getattr(backend, "BUILDS_OPTIMIZERS", False) else optimizer_choices(config).items():
        raise Refusal(f"backend={name} builds its own optimizer, and would ignore {key}={value}. Leave it out.")
    if config.health.on_spike != "warn" and not getattr(backend, "REJECTS_STEPS", False):
        raise Refusal(
            f"backend={name} cannot reject a step, as health.on_spike={config.health.on_spike} needs. Use warn."
        )


def check_architecture(config: RunConfig, built: Sequence[str]) -> None:
    if (model := config.model).architecture not in built:
        lacks = f"backend={config.backend.name} has no {model.family} models, which {model.name} is"
        raise Refusal(f"{lacks}. It has {one_of(built)}.")


def check_kind(key: str, value: Any, kinds: Sequence[str]) -> None:
    """A kind is a Python type's name, or `=word` for that word alone."""
    own = {f"={value}", type(value).__name__.removesuffix("Type"), *(["float"] if type(value) is int else [])}
    if own.isdisjoint(kinds):
        quote = f" For text, quote it: \"'{value}'\"." if "str" in kinds else ""
        wanted = one_of(kind.lstrip("=") for kind in kinds)
        raise Refusal(f"{key}={spell(value)} is not valid: it must be {wanted}.{quote}")


def check_words(key: str, value: Any, words: Sequence[str], *, any_case: bool = False) -> None:
    """Of an option that is typed as any text, or a list of any, and of which the backend knows only some."""
    for each in value if isinstance(value, list | tuple) else [] if value is None else [value]:
        if each not in words and not (any_case and str(each).lower() in map(str.lower, words)):
            raise Refusal(f"{key}={spell(value)} is not valid: it takes {one_of(words)}.")
