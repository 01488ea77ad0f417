"""Where a run starts, where its records go, and the settings of the tasks that examine its machines."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from primus.config.schema.ranges import Count, Degree, Fraction, Natural, Size, Text


@dataclass(frozen=True)
class Run:
    name: Text | None = None
    """A label; by default the model, hardware and precision."""
    dir: Text | None = None
    """The run's folder; by default a new one under `outputs/`."""


SearchMetric = Literal[
    "loss",
    "final_loss",
    "eval_loss",
    "speed",
    "tokens_per_second_per_device",
    "trained_tokens_per_second_per_device",
    "samples_per_second_per_device",
    "tflops_per_device",
    "mfu",
    "step_seconds",
]


@dataclass(frozen=True)
class Search:
    name: Literal["none", "optuna"] = "none"
    """What picks a sweep's points, one by one. Type it as `search=optuna`."""
    trials: Annotated[int, Field(strict=True, ge=1, le=1000)] = 20
    """How many runs a search starts. A point that the planner refuses is not one."""
    metric: SearchMetric = "loss"
    """What is judged: `loss`, `eval_loss` or `step_seconds`, of which less is better; or `speed`, `mfu`,
    `tflops_per_device` or a speed by its name in `result.json`, of which more is."""
    prune: StrictBool = True
    """Whether a trial is stopped once it is behind the median of those that completed."""
    seed: Natural = 0
    """Decides the points that are drawn."""


@dataclass(frozen=True)
class Wandb:
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Whether config and metrics go to Weights & Biases."""
    project: Text = "primus"
    """The W&B project, as `name` or `team/name`."""
    entity: Text | None = None
    """The W&B team or user."""
    group: Text | None = None
    """The W&B group. One of more than 128 characters is shortened."""


@dataclass(frozen=True)
class LauncherSettings:
    name: Text = "local"
    wait: StrictBool = False
    """Whether the command follows a Slurm job to its end, or returns once it is submitted."""
    partition: Text | None = None
    """sbatch's `--partition`."""
    account: Text | None = None
    """sbatch's `--account`."""
    qos: Text | None = None
    """sbatch's `--qos`."""
    reservation: Text | None = None
    """sbatch's `--reservation`."""
    time: Text | None = None
    """The time limit, in any of Slurm's spellings; by default the partition's."""
    mem: Text | None = None
    """Memory per node, such as `512G`; by default all of it for an exclusive job."""
    cpus_per_task: Degree | None = None
    """CPUs for each rank."""
    constraint: Text | None = None
    """Features that the nodes must have."""
    nodelist: Text | None = None
    """Nodes to use."""
    exclude: Text | None = None
    """Nodes to avoid."""
    setup: Text | tuple[Text, ...] = ()
    """Shell lines that run before the ranks start, such as `module load rocm`."""
    sbatch: dict[str, str] = field(default_factory=dict)
    """Any other sbatch option, by its long name; `true` for one that takes no value."""
    srun: dict[str, str] = field(default_factory=dict)
    """Any other srun option, likewise."""
    python: Text | None = None
    """The interpreter on the nodes; by default the one that submits."""
    signal_seconds: Annotated[int, Field(strict=True, ge=1, le=65535)] = 300
    """How long before the time limit the ranks save; at most half of the limit is used."""
    max_requeues: Natural = 10
    """How often a job is requeued after a time limit, preemption or a dead node."""
    parallel: Count = 8
    """How many runs of one of a sweep's job arrays may run at once, or how many trials of a search are queued."""
    use_allocation: StrictBool = True
    """Whether a command given inside a Slurm allocation runs there, in place of submitting."""

    @property
    def setup_lines(self) -> tuple[str, ...]:
        return listed(self.setup)


@dataclass(frozen=True)
class Container:
    name: Text = "none"
    image: Text | None = None
    """The image that the ranks run in; by default the one that `mad build` makes. For Apptainer, a `.sif` file."""
    archive: Text | None = None
    """A file from `docker save`, which a machine loads if it lacks the image."""
    mounts: Text | tuple[Text, ...] = ()
    """More to mount, each as `PATH`, `PATH:INSIDE`, or either with `:ro`."""
    pass_env: Text | tuple[Text, ...] = ()
    """More of the shell's variables to pass in, by name."""
    options: Text | tuple[Text, ...] = ()
    """More options for the engine's `run` or `exec`, one word each, such as `--cpuset-mems=0`."""
    build_options: Text | tuple[Text, ...] = ()
    """More options for the engine's `build` under `mad`, likewise."""
    python: Text = "python3"
    """The interpreter in the image."""


def listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """The items of a key that takes one text or several."""
    return (value,) if isinstance(value, str) else value


@dataclass(frozen=True)
class Collectives:
    ops: Text | tuple[Text, ...] | None = None
    """Any of `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` and `send_recv`, or `all`;
    by default those that the run would use, or all of them with `sizes`."""
    sizes: Text | tuple[Text, ...] | None = None
    """Bytes of the whole buffer, such as `1K..1G` or `[64M,1G]`; by default those that the run would use."""
    factor: Annotated[int, Field(strict=True, ge=2, le=1024)] = 2
    """Each size of a range is this many times the one before."""
    dtype: Literal["float32", "bfloat16", "uint8"] | None = None
    """The type that goes with `sizes`; by default `precision.dtype`. FP8 travels as `uint8`."""
    iterations: Size = 20
    """Timed calls of each collective."""
    warmup: Size = 5
    """Calls before those, which are not timed."""
    slow_share: Fraction = 0.8
    """A collective below this share of `hw.busbw_reference` is called slow."""
    tests_dir: Text = "build"
    """Where a dry run's commands find the programs of rccl-tests or nccl-tests."""


@dataclass(frozen=True)
class Preflight:
    slow_share: Fraction = 0.8
    """A device, node or link below this share of its peers' speed is called slow, with a warning."""
    fail_share: Fraction = 0.5
    """Below this share, the check fails."""
    partners: Size = 3
    """How many other nodes each node is timed with. `nodes` or more times every pair."""
