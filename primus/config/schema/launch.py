"""Where a run starts, where its records go, and the settings of the tasks that examine its machines."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from primus.config.schema.effects import FINDINGS, NOTHING, SPEED
from primus.config.schema.ranges import Count, Degree, Fraction, Natural, Size, Text


@dataclass(frozen=True)
class RunSettings:
    name: Annotated[Text | None, NOTHING] = None
    """The run's name in tables, Slurm and trackers. By default it is made of the model, the hardware and the
    precision."""
    dir: Annotated[Text | None, NOTHING] = None
    """The folder that holds the run's config, logs, metrics and checkpoints. By default it is a new one under
    `outputs/`."""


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
    """The sampler that picks a sweep's points one by one. Turn it on with `-m search=optuna`."""
    trials: Annotated[int, Field(strict=True, ge=1, le=1000), NOTHING] = 20
    """The number of runs that a search starts. A point that the planner refuses does not count."""
    metric: Annotated[SearchMetric, NOTHING] = "loss"
    """The figure that a search optimises. It minimises `loss`, `eval_loss` or `step_seconds`, and maximises `speed`,
    `mfu`, `tflops_per_device`, or a speed given by its name in `result.json`."""
    prune: Annotated[StrictBool, NOTHING] = True
    """Whether a trial is stopped early once it falls behind the median of the completed trials."""
    seed: Annotated[Natural, NOTHING] = 0
    """The random seed that decides which points a search draws."""


@dataclass(frozen=True)
class Wandb:
    mode: Annotated[Literal["disabled", "offline", "online"], NOTHING] = "disabled"
    """Whether the config and metrics are logged to Weights & Biases: `online` sends them, and `offline` only writes
    them to disk."""
    project: Annotated[Text, NOTHING] = "primus"
    """The W&B project, as `name` or `team/name`."""
    entity: Annotated[Text | None, NOTHING] = None
    """The W&B team or user that owns the project."""
    group: Annotated[Text | None, NOTHING] = None
    """The W&B group of the run. A name of more than 128 characters is shortened."""


@dataclass(frozen=True)
class LauncherSettings:
    name: Annotated[Text, NOTHING] = "local"
    wait: Annotated[StrictBool, NOTHING] = False
    """Whether the command follows a Slurm job to its end. If false, it returns once the job is submitted."""
    partition: Annotated[Text | None, NOTHING] = None
    """The Slurm partition to submit to."""
    account: Annotated[Text | None, NOTHING] = None
    """The Slurm account to charge."""
    qos: Annotated[Text | None, NOTHING] = None
    """The Slurm quality of service to ask for."""
    reservation: Annotated[Text | None, NOTHING] = None
    """The Slurm reservation to run in."""
    time: Annotated[Text | None, NOTHING] = None
    """The job's time limit, in any of Slurm's formats, such as `12:00:00`. By default it is the partition's."""
    mem: Annotated[Text | None, NOTHING] = None
    """The host memory to ask for on each node, such as `512G`. By default an exclusive job takes all of it."""
    cpus_per_task: Annotated[Degree | None, NOTHING] = None
    """The number of CPUs to ask for, for each rank."""
    constraint: Annotated[Text | None, NOTHING] = None
    """The Slurm features that the nodes must have."""
    nodelist: Annotated[Text | None, NOTHING] = None
    """The nodes to run on, such as `node[01-04]`."""
    exclude: Annotated[Text | None, NOTHING] = None
    """The nodes to keep the job off, such as `node[01-04]`."""
    setup: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """Shell lines that the batch script runs before the ranks start, such as `module load rocm`."""
    sbatch: Annotated[dict[str, str], NOTHING] = field(default_factory=dict)
    """Further options for sbatch, each given as `+launcher.sbatch.LONG-NAME=VALUE`. Give `true` for an option that
    takes no value."""
    srun: Annotated[dict[str, str], NOTHING] = field(default_factory=dict)
    """Further options for srun, each given as `+launcher.srun.LONG-NAME=VALUE`. Give `true` for an option that takes
    no value."""
    python: Annotated[Text | None, NOTHING] = None
    """The Python interpreter on the nodes. By default it is the one that submits the job."""
    signal_seconds: Annotated[int, Field(strict=True, ge=1, le=65535), NOTHING] = 300
    """How many seconds before the time limit the ranks are told to save and stop. At most half of the limit is used
    for this."""
    max_requeues: Annotated[Natural, NOTHING] = 10
    """The most times that a job is requeued after a time limit, a preemption or a dead node."""
    parallel: Annotated[Count, NOTHING] = 8
    """The most runs of a sweep's job array that run at once, or the most trials of a search that are queued at once."""
    use_allocation: Annotated[StrictBool, NOTHING] = True
    """Whether a command given inside a Slurm allocation runs on that allocation's nodes. If false, it submits a new
    job."""

    @property
    def setup_lines(self) -> tuple[str, ...]:
        return listed(self.setup)


@dataclass(frozen=True)
class Container:
    name: Annotated[Text, SPEED] = "none"
    image: Annotated[Text | None, SPEED] = None
    """The image that the ranks run in, or a `.sif` file for Apptainer. By default it is the image that `mad build`
    makes."""
    archive: Annotated[Text | None, NOTHING] = None
    """A file written by `docker save`, which a machine loads if it lacks the image."""
    mounts: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """Further paths to mount in the container, each as `PATH` or `PATH:INSIDE`, with `:ro` added for read-only."""
    pass_env: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """The names of further environment variables to pass from the shell into the container."""
    options: Annotated[Text | tuple[Text, ...], SPEED] = ()
    """Further options for the container engine's `run` or `exec`, one word each, such as `--cpuset-mems=0`."""
    build_options: Annotated[Text | tuple[Text, ...], NOTHING] = ()
    """Further options for the container engine's `build` when `mad` builds the image, one word each."""
    python: Annotated[Text, NOTHING] = "python3"
    """The Python interpreter inside the image."""


def listed(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """Returns the items of a key that takes either one text or a list of them."""
    return (value,) if isinstance(value, str) else value


@dataclass(frozen=True)
class Collectives:
    ops: Annotated[Text | tuple[Text, ...] | None, FINDINGS] = None
    """The operations that `task=collectives` times: any of `all_reduce`, `all_gather`, `reduce_scatter`,
    `all_to_all`, `broadcast` and `send_recv`, or `all`. By default it times those that the run would use, or all of
    them if `collectives.sizes` is given."""
    sizes: Annotated[Text | tuple[Text, ...] | None, FINDINGS] = None
    """The message sizes to time, in bytes of the whole buffer, as a range (`1K..1G`) or a list (`[64M,1G]`). By
    default they are the sizes that the run would use."""
    factor: Annotated[int, Field(strict=True, ge=2, le=1024), FINDINGS] = 2
    """The ratio of each size in a range to the size before it."""
    dtype: Annotated[Literal["float32", "bfloat16", "uint8"] | None, FINDINGS] = None
    """The data type of the messages when `collectives.sizes` is given. By default it is `precision.dtype`. Use
    `uint8` for FP8, which is sent as bytes."""
    iterations: Annotated[Size, FINDINGS] = 20
    """The number of timed calls of each collective."""
    warmup: Annotated[Size, FINDINGS] = 5
    """The number of untimed calls before the timed ones."""
    slow_share: Annotated[Fraction, FINDINGS] = 0.8
    """The fraction of `hw.busbw_reference` below which a collective is reported as slow."""
    tests_dir: Annotated[Text, NOTHING] = "build"
    """The folder with the programs of rccl-tests or nccl-tests, for the commands that a dry run prints."""


@dataclass(frozen=True)
class Preflight:
    slow_share: Annotated[Fraction, FINDINGS] = 0.8
    """The fraction of its peers' speed below which `task=preflight` warns that a device, node or link is slow."""
    fail_share: Annotated[Fraction, FINDINGS] = 0.5
    """The fraction of its peers' speed below which a device, node or link fails the check."""
    partners: Annotated[Size, FINDINGS] = 3
    """The number of other nodes that each node's network is timed against. Give `nodes` or more to time every pair."""
