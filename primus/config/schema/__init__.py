"""Every key of a run: its type, its range, its default and its meaning.

Every key has a default, so a `config.yaml` saved before the key existed still opens.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from primus.config.schema.effects import LABEL, LOSS, NOTHING, PLANNED, SAMPLES, WORK
from primus.config.schema.launch import Collectives, Container, LauncherSettings, Preflight, RunSettings, Search, Wandb
from primus.config.schema.machine import BackendSettings, Hardware, Kernels, Parallelism, Precision, Profile
from primus.config.schema.model import Model
from primus.config.schema.ranges import BelowOne, Count, Degree, Natural, Text
from primus.config.schema.training import (
    Branch,
    Checkpoint,
    Data,
    Dpo,
    Eval,
    Flow,
    Generate,
    Health,
    Lora,
    Optimizer,
    Planning,
    Train,
)
from primus.plugins import family_of, source_of, task_of


@dataclass(frozen=True)
class Config:
    """A run as it was composed or stored. A key that is None here may still be derived: see `RunConfig`."""

    task: Annotated[Text, LOSS] = "train"
    nodes: Annotated[Degree, LOSS | WORK] = 1
    """Machines in the job."""
    gpus_per_node: Annotated[Annotated[int, Field(strict=True, ge=1, le=256)] | None, LOSS | WORK] = None
    """Ranks per machine; by default every GPU, or one process on `hw=cpu`."""
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32), SAMPLES] = 0
    """Decides the initial weights and the order of the data."""
    dry_run: Annotated[StrictBool, NOTHING] = False
    """Shows the layout, the environment and the commands; writes and starts nothing."""
    rehearse: Annotated[StrictBool, LOSS] = False
    """Runs the command in miniature on this machine's CPU, with a save and a reload."""
    tune: Annotated[StrictBool, LABEL] = False
    """Has the planner pick the local batch, accumulation, activation checkpointing and resharding that it estimates
    fastest, at an unchanged global batch. Those that you give stay."""
    tensorboard: Annotated[StrictBool, NOTHING] = False
    """Writes the metrics as TensorBoard events too, in the run's `tensorboard/`."""
    callbacks: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """The callbacks and trackers to run, by name, such as `callbacks=[a,b]`. Each takes its settings from
    `plugins.NAME.KEY`."""
    format: Annotated[Literal["text", "json"], NOTHING] = "text"
    """With `json`, stdout is one JSON document and everything else goes to stderr."""
    recipe: Annotated[Text | None, LABEL | PLANNED] = None
    """The tuned recipe that was applied. `recipe=none` turns it off."""
    experiment: Annotated[Text | tuple[Text, ...] | None, LABEL] = None
    """The file, or files, of `+experiment=NAME`."""
    objective: Annotated[Text | None, SAMPLES | WORK] = None
    """What training minimises; by default `next_token`, `flow_matching` for video, or `dpo` for `data=preference`."""
    run: RunSettings = field(default_factory=RunSettings)
    model: Model = field(default_factory=Model)
    hw: Hardware = field(default_factory=Hardware)
    precision: Precision = field(default_factory=Precision)
    parallelism: Parallelism = field(default_factory=Parallelism)
    backend: BackendSettings = field(default_factory=BackendSettings)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    optimizer: Optimizer = field(default_factory=Optimizer)
    health: Health = field(default_factory=Health)
    flow: Flow = field(default_factory=Flow)
    lora: Lora = field(default_factory=Lora)
    dpo: Dpo = field(default_factory=Dpo)
    generate: Generate = field(default_factory=Generate)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    branch: Branch = field(default_factory=Branch)
    plan: Planning = field(default_factory=Planning)
    kernels: Kernels = field(default_factory=Kernels)
    profile: Profile = field(default_factory=Profile)
    collectives: Collectives = field(default_factory=Collectives)
    preflight: Preflight = field(default_factory=Preflight)
    search: Search = field(default_factory=Search)
    wandb: Wandb = field(default_factory=Wandb)
    plugins: Annotated[dict[str, Any], LOSS | WORK] = field(default_factory=dict)
    """The keys of other packages' plug-ins, as `plugins.NAME.KEY`."""
    launcher: LauncherSettings = field(default_factory=LauncherSettings)
    container: Container = field(default_factory=Container)
    env: Annotated[dict[str, str], WORK] = field(default_factory=dict)
    """Variables for the ranks. They beat the shell's, which beat the hardware's."""

    @property
    def world_size(self) -> int:
        return self.nodes * (self.gpus_per_node or 1)

    @property
    def global_batch_size(self) -> int:
        return self.train.local_batch_size * self.train.grad_accum * self.parallelism.dp

    @property
    def on_cpu(self) -> bool:
        return self.hw.device == "cpu"

    @property
    def runs_here(self) -> bool:
        """Whether the ranks start on this machine, so that its GPUs and folders can be checked beforehand."""
        return self.launcher.name == "local"

    @property
    def uses_this_python(self) -> bool:
        """Whether they also have its packages."""
        return self.runs_here and self.container.name == "none"

    @property
    def starts_ranks(self) -> bool:
        """Whether the command starts the run as it is described, and does not merely show or rehearse it."""
        return task_of(self).starts and not (self.dry_run or self.rehearse)

    @property
    def searches(self) -> bool:
        """Whether it is a trial of a search."""
        return self.search.name != "none"

    @property
    def folder(self) -> Path:
        """`run.dir`, which every run has once its folder is claimed."""
        return Path(self.run.dir or ".")

    @property
    def needs_ranks(self) -> bool:
        return task_of(self).needs_ranks(self)

    @property
    def needs_encoders(self) -> bool:
        """Whether a video model's VAE and text encoder have anything to do."""
        return family_of(self).reads_latents and (self.data.kind != "mock" or self.generates)

    @property
    def generates(self) -> bool:
        return self.task == "generate" or self.generate.every > 0

    @property
    def isolates_documents(self) -> bool:
        """Whether batches come with positions, and attention must keep to them."""
        if source_of(self).packs:
            return self.data.pack and self.data.isolate_documents is not False
        return bool(self.data.isolate_documents)

    @property
    def has_frozen_weights(self) -> bool:
        """Whether a language model's own weights are never stepped, and so are held in `precision.dtype`."""
        return bool(self.lora.rank) or task_of(self).only_infers

    @property
    def uses_yarn(self) -> bool:
        model, stated = self.model, self.model.mla.yarn
        wanted = self.train.seq_len > model.rope_original_len if stated is None else stated
        return wanted and model.has_latent_attention and model.rope_scaling != 1

    @property
    def unit(self) -> str:
        """What speed is counted in."""
        return family_of(self).unit

    @property
    def units_per_step(self) -> int:
        return self.global_batch_size * (self.train.seq_len if self.unit == "tokens" else 1)

    def units_until(self, step: int) -> int:
        """A branch's parent may have had another batch."""
        return self.branch.trained + (step - self.branch.step) * self.units_per_step


@dataclass(frozen=True)
class Request:
    """What the user asked for, before anything is derived."""

    config: Config
    given: frozenset[str] = frozenset()
    """The keys that the user set. What is derived gives way to these, and not to the others."""
    overrides: tuple[str, ...] = ()
    """Those of the command line, which tell a sweep's points apart."""
    choices: dict[str, str] = field(default_factory=dict, compare=False)
    """The options that were chosen, and not left to `conf/config.yaml`."""
    origins: dict[str, str] = field(default_factory=dict, compare=False)
    """For each key that was set over those, the file that did it, or nothing for the command line."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """Warnings from composing the config, which the plan passes on."""
    lease: Any = field(default=None, repr=False, compare=False)
    """Keeps the checkpoint that a branch starts from in place while the request is checked."""


@dataclass(frozen=True)
class ResolvedRunSettings(RunSettings):
    name: Text = "run"


@dataclass(frozen=True)
class ResolvedPrecision(Precision):
    dtype: Literal["float32", "bfloat16"] = "float32"


@dataclass(frozen=True)
class ResolvedData(Data):
    holdout: BelowOne = 0.0


@dataclass(frozen=True)
class ResolvedTrain(Train):
    global_batch_size: Count = 1
    compile: StrictBool = False
    fuse_projections: StrictBool = False
    keep_gathered: StrictBool = False
    defer_reduction: Literal["none", "replicas", "all"] = "none"


@dataclass(frozen=True)
class ResolvedOptimizer(Optimizer):
    warmup_steps: Natural = 0


@dataclass(frozen=True)
class ResolvedCheckpoint(Checkpoint):
    every: Natural = 0
    on_stop: StrictBool = False


@dataclass(frozen=True)
class RunConfig(Config):
    """A resolved run, which is all that backends, launchers and ranks see. No derived key is None, nor a degree -1."""

    gpus_per_node: Degree = 1
    run: ResolvedRunSettings = field(default_factory=ResolvedRunSettings)
    precision: ResolvedPrecision = field(default_factory=ResolvedPrecision)
    data: ResolvedData = field(default_factory=ResolvedData)
    train: ResolvedTrain = field(default_factory=ResolvedTrain)
    optimizer: ResolvedOptimizer = field(default_factory=ResolvedOptimizer)
    checkpoint: ResolvedCheckpoint = field(default_factory=ResolvedCheckpoint)


Run = RunSettings
