"""Where a run starts, where its records go, and the settings of the tasks that examine its machines."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from primus.config.schema.effects import FINDINGS, NOTHING, SPEED
from primus.config.schema.ranges import Count, Degree, Fraction, Natural, Size, Text


@dataclass(frozen=True)
class RunSettings:
    name: Annotated[Text | None, NOTHING] = None
    """A label; by default the model, hardware and precision."""
    dir: Annotated[Text | None, NOTHING] = None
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
    name: Annotated[Literal["none", "optuna"], NOTHING] = "none"
    """What picks a sweep's points, one by one. Type it as `search=optuna`."""
    trials: Annotated[int, Field(strict=True, ge=1, le=1000), NOTHING] = 20
    """How many runs a search starts. A point that the planner refuses is not one."""
    metric: Annotated[SearchMetric, NOTHING] = "loss"
    """What is judged: `loss`, `eval_loss` or `step_seconds`, of which less is better; or `speed`, `mfu`,
    `tflops_per_device` or a speed by its name in `result.json`, of which more is."""
    prune: Annotated[StrictBool, NOTHING] = True
    """Whether a trial is stopped once it is behind the median of those that completed."""
    seed: Annotated[Natural, NOTHING] = 0
    """Decides the points that are drawn."""


@dataclass(frozen=True)
class Wandb:
    mode: Annotated[Literal["disabled", "offline", "online"], NOTHING] = "disabled"
    """Whether config and metrics go to Weights & Biases."""
    project: Annotated[Text, NOTHING] = "primus"
    """The W&B project, as `name` or `team/name`."""
    entity: Annotated[Text | None, NOTHING] = None
    """The W&B team or user."""
    group: Annotated[Text | None, NOTHING] = None
    """The W&B group. One of more than 128 characters is shortened."""


@dataclass(frozen=True)
class LauncherSettings:
    name: Annotated[Text, NOTHING] = "local"
    wait: Annotated[StrictBool, NOTHING] = False
    """Whether the command follows a Slurm job to its end, or returns once it is submitted."""
    partition: Annotated[Text | None, NOTHING] = None
    """sbatch's `--partition`."""
    account: Annotated[Text | None, NOTHING] = None
    """sbatch's `--account`."""
    qos: Annotated[Text | None, NOTHING] = None
    """sbatch's `--qos`."""
    reservation: Annotated[Text | None, NOTHING] = None
    """sbatch's `--reservation`."""
    time: Annotated[Text | None, NOTHING] = None
    """The time limit, in any of Slurm's spellings; by default the partition's."""
    mem: Annotated[Text | None, NOTHING] = None
    """Memory per node, such as `512G`; by default all of it for an exclusive job."""
    cpus_per_task: Annotated[Degree | None, NOTHING] = None
    """CPUs for each rank."""
    constraint: Annotated[Text | None, NOTHING] = None
    """Features that the nodes must have."""
    nodelist: Annotated[Text | None, NOTHING] = None
    """Nodes to use."""
    exclude: Annotated[Text | None, NOTHING] = None
    """Nodes to avoid."""
    setup: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """Shell lines that run before the ranks start, such as `module load rocm`."""
    sbatch: Annotated[dict[str, str], NOTHING] = field(default_factory=dict)
    """Any other sbatch option, by its long name; `true` for one that takes no value."""
    srun: Annotated[dict[str, str], NOTHING] = field(default_factory=dict)
    """Any other srun option, likewise."""
    python: Annotated[Text | None, NOTHING] = None
    """The interpreter on the nodes; by default the one that submits."""
    signal_seconds: Annotated[int, Field(strict=True, ge=1, le=65535), NOTHING] = 300
    """How long before the time limit the ranks save; at most half of the limit is used."""
    max_requeues: Annotated[Natural, NOTHING] = 10
    """How often a job is requeued after a time limit, preemption or a dead node."""
    parallel: Annotated[Count, NOTHING] = 8
    """How many runs of one of a sweep's job arrays may run at once, or how many trials of a search are queued."""
    use_allocation: Annotated[StrictBool, NOTHING] = True
    """Whether a command given inside a Slurm allocation runs there, in place of submitting."""

    @property
    def setup_lines(self) -> tuple[str, ...]:
        return listed(self.setup)


@dataclass(frozen=True)
class Container:
    name: Annotated[Text, SPEED] = "none"
    image: Annotated[Text | None, SPEED] = None
    """The image that the ranks run in; by default the one that `mad build` makes. For Apptainer, a `.sif` file."""
    archive: Annotated[Text | None, NOTHING] = None
    """A file from `docker save`, which a machine loads if it lacks the image."""
    mounts: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """More to mount, each as `PATH`, `PATH:INSIDE`, or either with `:ro`."""
    pass_env: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """More of the shell's variables to pass in, by name."""
    options: Annotated[Text | tuple[Text, ...], SPEED] = ()
    """More options for the engine's `run` or `exec`, one word each, such as `--cpuset-mems=0`."""
    build_options: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """More options for the engine's `build` under `mad`, likewise."""
    python: Annotated[Text, NOTHING] = "python3"
    """The interpreter in the image."""


def listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """The items of a key that takes one text or several."""
    return (value,) if isinstance(value, str) else value


@dataclass(frozen=True)
class Collectives:
    ops: Annotated[Text | tuple[Text, ...] | None, FINDINGS] = None
    """Any of `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` and `send_recv`, or `all`;
    by default those that the run would use, or all of them with `sizes`."""
    sizes: Annotated[Text | tuple[Text, ...] | None, FINDINGS] = None
    """Bytes of the whole buffer, such as `1K..1G` or `[64M,1G]`; by default those that the run would use."""
    factor: Annotated[int, Field(strict=True, ge=2, le=1024), FINDINGS] = 2
    """Each size of a range is this many times the one before."""
    dtype: Annotated[Literal["float32", "bfloat16", "uint8"] | None, FINDINGS] = None
    """The type that goes with `sizes`; by default `precision.dtype`. FP8 travels as `uint8`."""
    iterations: Annotated[Size, FINDINGS] = 20
    """Timed calls of each collective."""
    warmup: Annotated[Size, FINDINGS] = 5
    """Calls before those, which are not timed."""
    slow_share: Annotated[Fraction, FINDINGS] = 0.8
    """A collective below this share of `hw.busbw_reference` is called slow."""
    tests_dir: Annotated[Text, NOTHING] = "build"
    """Where a dry run's commands find the programs of rccl-tests or nccl-tests."""


@dataclass(frozen=True)
class Preflight:
    slow_share: Annotated[Fraction, FINDINGS] = 0.8
    """A device, node or link below this share of its peers' speed is called slow, with a warning."""
    fail_share: Annotated[Fraction, FINDINGS] = 0.5
    """Below this share, the check fails."""
    partners: Annotated[Size, FINDINGS] = 3
    """How many other nodes each node is timed with. `nodes` or more times every pair."""
