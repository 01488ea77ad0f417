"""Every key of a run: its type, its range, its default and its meaning.

Every key has a default, so a `config.yaml` saved before the key existed still opens.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from primus.config.schema.diagnostics import Collectives, Preflight
from primus.config.schema.launch import Container, LauncherSettings, Run, Wandb
from primus.config.schema.machine import BackendSettings, Hardware, Kernels, Parallelism, Precision, Profile
from primus.config.schema.model import Model
from primus.config.schema.ranges import Degree, Text
from primus.config.schema.training import Checkpoint, Data, Eval, Flow, Generate, Lora, Optimizer, Planning, Train


@dataclass(frozen=True)
class RunConfig:
    """A whole run. `primus.plan.settle` fills in whatever is derived."""

    task: Literal["train", "plan", "preprocess", "generate", "collectives", "preflight"] = "train"
    nodes: Degree = 1
    """Machines in the job."""
    gpus_per_node: Annotated[int, Field(strict=True, ge=1, le=256)] | None = None
    """Ranks per machine; by default every GPU, or one process on `hw=cpu`."""
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)] = 0
    """Decides the initial weights and the order of the data."""
    dry_run: StrictBool = False
    """Shows the layout, the environment and the commands; writes and starts nothing."""
    rehearse: StrictBool = False
    """Runs the command in miniature on this machine's CPU, with a save and a reload."""
    format: Literal["text", "json"] = "text"
    """With `json`, stdout is one JSON document and everything else goes to stderr."""
    recipe: Text | None = None
    """The tuned recipe that was applied. `recipe=none` turns it off."""
    objective: Text | None = None
    """What training minimises; by default the model family's: `next_token` or `flow_matching`."""
    run: Run = field(default_factory=Run)
    model: Model = field(default_factory=Model)
    hw: Hardware = field(default_factory=Hardware)
    precision: Precision = field(default_factory=Precision)
    parallelism: Parallelism = field(default_factory=Parallelism)
    backend: BackendSettings = field(default_factory=BackendSettings)
    data: Data = field(default_factory=Data)
    train: Train = field(default_factory=Train)
    optimizer: Optimizer = field(default_factory=Optimizer)
    flow: Flow = field(default_factory=Flow)
    lora: Lora = field(default_factory=Lora)
    generate: Generate = field(default_factory=Generate)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    plan: Planning = field(default_factory=Planning)
    kernels: Kernels = field(default_factory=Kernels)
    profile: Profile = field(default_factory=Profile)
    collectives: Collectives = field(default_factory=Collectives)
    preflight: Preflight = field(default_factory=Preflight)
    wandb: Wandb = field(default_factory=Wandb)
    launcher: LauncherSettings = field(default_factory=LauncherSettings)
    container: Container = field(default_factory=Container)
    env: dict[str, str] = field(default_factory=dict)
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
    def uses_this_python(self) -> bool:
        """Whether the ranks have this machine's packages and files, so that those can be checked beforehand."""
        return self.launcher.name == "local" and self.container.name == "none"

    @property
    def is_diagnostic(self) -> bool:
        """Whether the task examines the machines, and builds no model."""
        return self.task in ("collectives", "preflight")

    @property
    def needs_ranks(self) -> bool:
        """Whether the task takes the job's devices. A plan and tokenising text take none."""
        return self.task != "plan" and (self.task != "preprocess" or self.model.is_video)

    @property
    def needs_encoders(self) -> bool:
        """Whether a video model's VAE and text encoder have anything to do."""
        return self.data.kind == "video" or self.task == "generate" or self.generate.every > 0

    @property
    def uses_yarn(self) -> bool:
        model, stated = self.model, self.model.mla.yarn
        wanted = self.train.seq_len > model.rope_original_len if stated is None else stated
        return wanted and model.has_latent_attention and model.rope_scaling != 1

    @property
    def unit(self) -> str:
        """What speed is counted in."""
        return "samples" if self.model.is_video else "tokens"

    @property
    def units_per_step(self) -> int:
        return self.global_batch_size * (1 if self.model.is_video else self.train.seq_len)


Config = RunConfig
