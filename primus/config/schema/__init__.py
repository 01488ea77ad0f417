"""Every key of a run: its type, its range, its default and its meaning.

Every key has a default, so a `config.yaml` saved before the key existed still opens.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StrictBool

from primus.config.schema.data import Data
from primus.config.schema.effects import HELD, LABEL, LOSS, NOTHING, PLANNED, SAMPLES, WORK
from primus.config.schema.launch import Collectives, Container, LauncherSettings, Preflight, RunSettings, Search, Wandb
from primus.config.schema.machine import BackendSettings, Hardware, Kernels, Parallelism, Precision, Profile
from primus.config.schema.model import Model
from primus.config.schema.ranges import BelowOne, Count, Degree, Natural, Text
from primus.config.schema.training import (
    Branch,
    Checkpoint,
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
    """A run's settings, as composed or stored. A key that is None here may still be derived: see `RunConfig`."""

    task: Annotated[Text, LOSS] = "train"
    """What the command does: `train`, `eval`, `generate`, `plan`, `measure`, `preprocess`, `preflight`,
    `collectives`, or a plug-in's task."""
    nodes: Annotated[Degree, LOSS | WORK] = 1
    """The number of machines in the job."""
    gpus_per_node: Annotated[Annotated[int, Field(strict=True, ge=1, le=256)] | None, LOSS | WORK] = None
    """The number of ranks on each machine. By default there is one for every GPU, or one process on `hw=cpu`."""
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32), SAMPLES] = 0
    """The random seed, which decides the initial weights and the order of the data."""
    dry_run: Annotated[StrictBool, NOTHING] = False
    """Whether to only show the layout, the environment and the commands. A dry run writes and starts nothing."""
    rehearse: Annotated[StrictBool, LOSS] = False
    """Whether to run a miniature of the job on this machine's CPU instead, with a checkpoint saved and reloaded."""
    tune: Annotated[StrictBool | None, LABEL | HELD] = None
    """Whether Primus picks the local batch size, gradient accumulation, activation checkpointing and resharding for
    speed. The global batch size stays the same, and so does any of these that you set. By default a run that trains on
    GPUs is tuned. `tune=false` runs the recipe as it is written."""
    tensorboard: Annotated[StrictBool, NOTHING] = False
    """Whether the metrics are also written as TensorBoard events, under `tensorboard/` in the run's folder."""
    callbacks: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """The callbacks and trackers to run, by name, such as `callbacks=[a,b]`. Each takes its settings from
    `plugins.NAME.KEY`."""
    format: Annotated[Literal["text", "json"], NOTHING] = "text"
    """The form of the command's output. With `json`, stdout is one JSON document and everything else goes to stderr."""
    recipe: Annotated[Text | None, LABEL | PLANNED] = None
    """The recipe that applies to this backend, model, GPU and precision. Primus finds it, and `recipe=none`
    turns it off."""
    experiment: Annotated[Text | tuple[Text, ...] | None, LABEL] = None
    """The experiment file, or list of files, that `+experiment=NAME` applies."""
    objective: Annotated[Text | None, SAMPLES | WORK] = None
    """The loss that training minimises. By default it is `next_token` for a language model, `dpo` for
    `data=preference`, and `flow_matching` for a video model."""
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
    """The settings of plug-ins, each given as `plugins.NAME.KEY=VALUE`."""
    launcher: LauncherSettings = field(default_factory=LauncherSettings)
    container: Container = field(default_factory=Container)
    env: Annotated[dict[str, str], WORK] = field(default_factory=dict)
    """Environment variables for the ranks, each given as `+env.NAME=VALUE`. They beat the shell's variables, which
    beat those of `hw.env`."""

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
        """Returns whether the ranks start on this machine, so that its GPUs and folders can be checked beforehand."""
        return self.launcher.name == "local"

    @property
    def uses_this_python(self) -> bool:
        """Returns whether the ranks run in this Python environment, and so have the same packages."""
        return self.runs_here and self.container.name == "none"

    @property
    def starts_ranks(self) -> bool:
        """Returns whether the command starts the run as it is described, and does not merely show or rehearse it."""
        return task_of(self).starts and not (self.dry_run or self.rehearse)

    @property
    def searches(self) -> bool:
        """Returns whether the run is a trial of a search."""
        return self.search.name != "none"

    @property
    def folder(self) -> Path:
        """Returns `run.dir`, which every run has once its folder is claimed."""
        return Path(self.run.dir or ".")

    @property
    def needs_ranks(self) -> bool:
        return task_of(self).needs_ranks(self)

    @property
    def needs_encoders(self) -> bool:
        """Returns whether the VAE and text encoder of a model that works on latents have anything to encode."""
        return family_of(self).reads_latents and (self.data.kind != "mock" or self.generates)

    @property
    def generates(self) -> bool:
        return self.task == "generate" or self.generate.every > 0

    @property
    def isolates_documents(self) -> bool:
        """Returns whether batches come with positions, and attention must stay within each packed document."""
        if source_of(self).packs:
            return self.data.pack is not False and self.data.isolate_documents is not False
        return bool(self.data.isolate_documents)

    @property
    def has_frozen_weights(self) -> bool:
        """Returns whether a language model's base weights are never updated, and so are held in `precision.dtype`."""
        return bool(self.lora.rank) or task_of(self).only_infers

    @property
    def uses_yarn(self) -> bool:
        model, stated = self.model, self.model.mla.yarn
        wanted = self.train.seq_len > model.rope_original_len if stated is None else stated
        return wanted and model.has_latent_attention and model.rope_scaling != 1

    @property
    def unit(self) -> str:
        """Returns the unit that speed is counted in: `tokens` or `samples`."""
        return family_of(self).unit

    @property
    def units_per_step(self) -> int:
        return self.global_batch_size * (self.train.seq_len if self.unit == "tokens" else 1)

    def units_until(self, step: int) -> int:
        """Returns the tokens or samples trained on by that step. A branch's parent may have had another batch size."""
        return self.branch.trained + (step - self.branch.step) * self.units_per_step


@dataclass(frozen=True)
class Request:
    """What the user asked for, before anything is derived."""

    config: Config
    given: frozenset[str] = frozenset()
    """The keys that the user set. Primus derives or tunes only the other keys."""
    overrides: tuple[str, ...] = ()
    """The command line's overrides, which tell a sweep's points apart."""
    choices: dict[str, str] = field(default_factory=dict, compare=False)
    """The option of each group that was chosen, and not left to `conf/config.yaml`."""
    origins: dict[str, str] = field(default_factory=dict, compare=False)
    """The file that set each overridden key, or an empty string if the command line did."""
    notes: tuple[str, ...] = field(default=(), compare=False)
    """Warnings from composing the config, which the plan passes on."""
    lease: Any = field(default=None, repr=False, compare=False)
    """The lease that keeps a branch's starting checkpoint from being pruned while the request is checked."""


@dataclass(frozen=True)
class ResolvedRunSettings(RunSettings):
    name: Text = "run"


@dataclass(frozen=True)
class ResolvedPrecision(Precision):
    dtype: Literal["float32", "bfloat16"] = "float32"


@dataclass(frozen=True)
class ResolvedData(Data):
    holdout: BelowOne = 0.0
    pack: StrictBool = True
    group_by_length: StrictBool = False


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
    """A resolved run's settings, which are all that backends, launchers and ranks see.

    No derived key is None, and no degree of parallelism is -1.
    """

    gpus_per_node: Degree = 1
    tune: StrictBool = False
    run: ResolvedRunSettings = field(default_factory=ResolvedRunSettings)
    precision: ResolvedPrecision = field(default_factory=ResolvedPrecision)
    data: ResolvedData = field(default_factory=ResolvedData)
    train: ResolvedTrain = field(default_factory=ResolvedTrain)
    optimizer: ResolvedOptimizer = field(default_factory=ResolvedOptimizer)
    checkpoint: ResolvedCheckpoint = field(default_factory=ResolvedCheckpoint)
