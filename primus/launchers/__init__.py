"""Launchers decide where a run's ranks start: each starts them itself, or hands them to a scheduler's queue."""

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
    """A run that has been started, as the command that follows it sees it."""

    folder: RunFolder
    outlives_launcher: bool
    """If true, a signal to the launching command stops only the following, and the run goes on."""

    def poll(self) -> Result | None:
        """Returns the final result once no process of the run is left, and None until then."""


class SchedulerError(Exception):
    """A command of the scheduler failed. The message is what it printed."""


@dataclass(frozen=True)
class Ticket:
    """A run's place in a queue."""

    job_id: str
    submission: str = ""
    """The submission's folder, which tells this job from another cluster's job with the same id."""
    launcher: str = "slurm"
    """The launcher's name, which Primus fills in once the job is submitted."""


@dataclass(frozen=True)
class JobState:
    """What the scheduler says about a job."""

    state: str
    """The state in the scheduler's own word. Primus understands `RUNNING` and `CANCELLED`."""
    reason: str = ""
    script: str = ""
    """The path of the job's script, which lies in its ticket's `submission` folder."""
    is_waiting: bool = False
    has_ended: bool = False


class Launcher:
    """The base class of launchers. A subclass has either `start`, or `submit`, `observe` and `cancel`."""

    name: str
    title = "The scheduler"

    def check(self, config: Config) -> None:
        """Refuses the `launcher.*` keys if they are wrong."""

    def obstacle(self, config: RunConfig) -> str | None:
        """Returns the reason that the run cannot start from this machine, or None.

        A dry run shows the reason as a note, and any other run is refused with it.
        """
        return None

    def resolve_container(self, config: RunConfig) -> tuple[RunConfig, list[str]]:
        """Returns the config with its container checked and its paths absolute, and notes for the user."""
        return resolve_container(config)

    def queues(self, config: RunConfig) -> bool:
        """Returns true if the run goes through `submit` and outlives the command, false if it uses `start`."""
        return False

    def command(self, config: RunConfig, root: Path, runs: int = 1, earlier: int = 0) -> tuple[str, str]:
        """Returns a heading and the command or script that a dry run shows.

        `runs` is the number of runs submitted together, and `earlier` the number of submissions that precede this one.
        """
        raise NotImplementedError(f"launcher={self.name} needs a method named command.")

    def code_root(self, root: Path) -> Path:
        """Returns the folder from which the ranks would import Primus."""
        return CODE_ROOT

    def mpi_command(self, config: RunConfig, ranks: int, exported: list[str]) -> list[str]:
        """Returns the command that starts an MPI program on the job's devices, with the `exported` variables."""
        words = ["mpirun", "-np", str(ranks), "--bind-to", "numa"]
        if config.nodes > 1:
            words += ["--hostfile", "hostfile", "--map-by", f"ppr:{config.gpus_per_node}:node"]
            words += [word for name in exported for word in ("-x", name)]
        return words

    def prepare(self, config: RunConfig) -> None:
        """Does any work that may still refuse a `start`. It is called before the run's folder is claimed."""

    def start(self, config: RunConfig, folder: RunFolder, lock: IO[bytes]) -> Job:
        """Starts the ranks. The job that it returns closes `lock`, the folder's lock, when it ends."""
        raise NotImplementedError(f"launcher={self.name} needs a method named start.")

    def resources(self, config: RunConfig) -> object:
        """Returns what the run asks of the scheduler, as JSON. A sweep submits runs with equal requests together."""
        return asdict(config.launcher)

    def submit(self, config: RunConfig, root: Path, folders: Sequence[RunFolder]) -> list[Ticket]:
        """Queues the runs in `folders`, which are ready to start and all need the resources that `config` needs."""
        raise NotImplementedError(f"launcher={self.name} needs a method named submit.")

    def observe(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        """Returns the jobs' states from one query. A job that the scheduler has forgotten is left out."""
        raise NotImplementedError(f"launcher={self.name} needs a method named observe.")

    def lost_ticket(self, folder: RunFolder) -> Ticket | None:
        """Finds the run's job in the queue, if the command that submitted it was killed before it wrote the ticket."""
        return None

    def cancel(self, job_ids: Sequence[str]) -> None:
        raise NotImplementedError(f"launcher={self.name} needs a method named cancel.")


def read_ticket(folder: RunFolder) -> Ticket | None:
    """Returns the run's ticket, or None. A copied folder has none, because the job belongs to the original."""
    ticket = read_json(folder.ticket_file)
    return Ticket(**ticket) if ticket and not folder.copied_from() else None


def write_ticket(folder: RunFolder, ticket: Ticket) -> None:
    write_json(folder.ticket_file, asdict(ticket))
