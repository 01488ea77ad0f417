"""Launchers: where a run's ranks start. One either starts them itself, or hands them to a scheduler's queue."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Protocol

from primus.config.places import CODE_ROOT
from primus.config.schema import Config, RunConfig
from primus.io.files import read_json, write_json
from primus.launchers.containers import resolve_container
from primus.runs.folder import RunFolder
from primus.runs.result import Result


class Job(Protocol):
    folder: RunFolder
    outlives_launcher: bool
    """If so, a signal to the launcher ends the following and not the run."""

    def poll(self) -> Result | None:
        """The final result, once nothing of the run is left running."""


class SchedulerError(Exception):
    """A command of the scheduler failed, and this is what it said."""


@dataclass(frozen=True)
class Ticket:
    """A run's place in a queue."""

    job_id: str
    submission: str = ""
    """Its folder, which tells this job from another cluster's with the same id."""
    launcher: str = "slurm"
    """Filled in once it is submitted."""


@dataclass(frozen=True)
class JobState:
    state: str
    """In the scheduler's own word. `RUNNING` and `CANCELLED` are understood."""
    reason: str = ""
    script: str = ""
    """The path of what it runs, which lies in its ticket's `submission`."""
    is_waiting: bool = False
    has_ended: bool = False


class Launcher:
    name: str
    title = "The scheduler"

    def check(self, config: Config) -> None:
        """Refuses its own settings, if they are wrong."""

    def obstacle(self, config: RunConfig) -> str | None:
        """What keeps it from starting the run from this machine. A dry run notes it, and any other is refused."""
        return None

    def resolve_container(self, config: RunConfig) -> tuple[RunConfig, list[str]]:
        return resolve_container(config)

    def queues(self, config: RunConfig) -> bool:
        """Whether the run goes through `submit`, and outlives the command, or else through `start`."""
        return False

    def command(self, config: RunConfig, root: Path, runs: int = 1, earlier: int = 0) -> tuple[str, str]:
        """For a dry run: a heading, and what would start so many runs after so many earlier submissions."""
        raise NotImplementedError(f"launcher={self.name} needs a method named command.")

    def code_root(self, root: Path) -> Path:
        """Where the ranks would find Primus."""
        return CODE_ROOT

    def mpi_command(self, config: RunConfig, ranks: int, exported: list[str]) -> list[str]:
        """What starts an MPI program on the job's devices, with those variables."""
        words = ["mpirun", "-np", str(ranks), "--bind-to", "numa"]
        if config.nodes > 1:
            words += ["--hostfile", "hostfile", "--map-by", f"ppr:{config.gpus_per_node}:node"]
            words += [word for name in exported for word in ("-x", name)]
        return words

    def prepare(self, config: RunConfig) -> None:
        """Whatever may still refuse a `start`, before the run's folder is claimed."""

    def start(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> Job:
        """The job closes the folder's lock when it ends."""
        raise NotImplementedError(f"launcher={self.name} needs a method named start.")

    def resources(self, config: RunConfig) -> object:
        """What the run asks of the scheduler, as JSON. A sweep submits together the runs that ask for the same."""
        return asdict(config.launcher)

    def submit(self, config: RunConfig, root: Path, folders: Sequence[RunFolder]) -> list[Ticket]:
        """Queues runs whose folders are ready, and which all need what `config` needs."""
        raise NotImplementedError(f"launcher={self.name} needs a method named submit.")

    def observe(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        """In one query. A job that the scheduler has forgotten is left out."""
        raise NotImplementedError(f"launcher={self.name} needs a method named observe.")

    def lost_ticket(self, folder: RunFolder) -> Ticket | None:
        """Of a job that is in the queue, though the command that submitted it was killed before it could say so."""
        return None

    def cancel(self, job_ids: Sequence[str]) -> None:
        raise NotImplementedError(f"launcher={self.name} needs a method named cancel.")


def read_ticket(folder: RunFolder) -> Ticket | None:
    """A copy of a run has none: the job is the original's."""
    ticket = read_json(folder.ticket_file)
    return Ticket(**ticket) if ticket and not folder.copied_from() else None


def write_ticket(folder: RunFolder, ticket: Ticket) -> None:
    fields = asdict(ticket).items()
    write_json(folder.ticket_file, {name: value for name, value in fields if (name, value) != ("launcher", "slurm")})
