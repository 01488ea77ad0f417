"""Tasks: what a run is for. The base class is a task that builds a model.

Both the launching side and the ranks load a task, so torch is imported only inside the methods that a rank calls.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from primus.config.convert import format_value
from primus.config.groups import Catalog
from primus.config.schema import Config, RunConfig
from primus.io.files import write_atomically
from primus.plan.estimate import Plan
from primus.plan.inputs import dry_run_notes, resolve_weights_and_data
from primus.plugins import backend_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks.summary import header_rows, show_summary
from primus.terminal import Output
from primus.worker.rank import Rank
from primus.worker.startup.downloads import download_together
from primus.worker.startup.shared_data import prepare_together


class Task:
    """The base class of tasks. The simplest has a `name` and `run`."""

    name: str
    starts = True
    """Whether the task starts processes. If not, the command only prints the task's `answer`."""
    builds_model = True
    reads_data = True
    trains = False
    """Whether it takes steps, so that it is held to the memory plan, and can be rehearsed and resumed."""
    only_infers = False
    """Whether it runs the model's forward pass alone."""
    only_prepares = False
    """Whether another task may take its folder over."""
    examines_gpus = False
    """Whether it reports a GPU that is missing or partitioned, in place of being refused or fitted to it."""
    mirrors = False
    """Whether only rank 0 is started, and its collectives are local copies."""

    # Before the start

    def implied(self, typed: Mapping[str, Any], catalog: Catalog) -> dict[str, Any]:
        """Returns the overrides that follow from what the user typed. What was typed beats them."""
        return {}

    def needs_ranks(self, config: Config) -> bool:
        """Returns whether the task uses the job's devices. If not, its processes only run `prepare`."""
        return self.starts

    def processes(self, config: RunConfig) -> tuple[int, int]:
        """Returns how many nodes a launcher takes, and how many processes it starts on each."""
        return (config.nodes, config.gpus_per_node) if self.needs_ranks(config) and not self.mirrors else (1, 1)

    def takes_all_cores(self, config: Config) -> bool:
        """Returns whether the task asks a scheduler for whole nodes, though it needs no device."""
        return False

    def label(self, config: Config) -> list[str]:
        """Returns the words of the default `run.name`."""
        return [self.name, config.model.name, config.hw.name, config.precision.name]

    def check(self, config: Config) -> None:
        """Refuses a request that cannot work, before anything is derived."""

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        """Checks the weights and data that the task reads. Returns the config with what they decide, and notes."""
        config = resolve_weights_and_data(config, given)
        return config, dry_run_notes(config) if config.dry_run else []

    # On a rank

    def prepare(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        """Tokenises the data and downloads the weights.

        It runs before torch is imported and the watchdog starts, since a large corpus or model has no time limit.
        """
        prepare_data_on_rank(config, folder, rank)
        download_together(config, folder, rank)

    def mirror_other_ranks(self, config: RunConfig, timeout: timedelta) -> None:
        """Starts the process group of a task that `mirrors`, in which this process stands for every rank."""
        raise NotImplementedError(f"task={self.name} needs a method named mirror_other_ranks.")

    def run(self, rank: Rank) -> None:
        """Does one rank's work. The run is completed when this returns, unless the task has recorded another end."""
        raise NotImplementedError(f"task={self.name} needs a method named run.")

    # In the terminal

    def answers_here(self, config: Config) -> bool:
        """Returns whether `answer` does all the work, in the launching process and without a run's folder."""
        return not self.starts

    def answer(self, plan: Plan, output: Output) -> Any:
        """Prints the answer of a task that starts nothing, and returns the document for `format=json`."""
        raise NotImplementedError(f"task={self.name} needs a method named answer.")

    def rows(self, plan: Plan) -> dict[str, str]:
        """Returns the task's rows of the header, by their labels."""
        return {"data": " ".join([plan.config.data.name, format_value(plan.config.data.path or "")]).strip()}

    def header(self, plan: Plan, output: Output) -> None:
        output.say(plan.config.run.name, "bold")
        output.rows(header_rows(plan, self.rows(plan)) if self.builds_model else self.rows(plan).items())
        for note in plan.notes:
            output.warn(note)

    def dry_run_details(self, config: RunConfig) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns the task's sections of a dry run by heading, and its keys of the dry run's JSON document."""
        options = backend_of(config).native_options(config)
        listed = "\n".join(f"  {name}={format_value(value)}" for name, value in options.items())
        return {f"{config.backend.name} options": listed}, {"backend_options": options}

    def summary(self, config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
        show_summary(config, folder, result, output)


def prepare_data_on_rank(config: RunConfig, folder: RunFolder, rank: int) -> int | None:
    """Fills the data's cache together with the other ranks, and returns its tokens, or None if it has no cache."""
    summary = prepare_together(config, folder, rank)
    if summary and rank == 0:
        if summary.left_out:
            write_atomically(folder.logs / "left-out.txt", "".join(f"{file}\n" for file in summary.left_out))
        for note in () if config.uses_this_python else summary.notes:  # the launcher has shown its own
            announce(folder, note)
    return summary.tokens if summary else None
