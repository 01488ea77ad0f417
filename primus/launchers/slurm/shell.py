"""Decides which of the shell's `SBATCH_*` variables reach a job.

sbatch lets them beat the lines of the script. Here they give way to Primus's keys, and to the shape that was planned.
"""

import os
import re
from collections.abc import Collection, Mapping

MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}
TIME = "SBATCH_TIMELIMIT"
_WRITTEN = {
    "SBATCH_ACCOUNT": "account",
    "SBATCH_PARTITION": "partition",
    "SBATCH_QOS": "qos",
    "SBATCH_RESERVATION": "reservation",
    "SBATCH_CONSTRAINT": "constraint",
    "SBATCH_CLUSTERS": "clusters",
    TIME: "time",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_MEM_PER_CPU": "mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "mem-per-gpu",
    "SBATCH_CPUS_PER_GPU": "cpus-per-gpu",
    "SBATCH_EXCLUSIVE": "exclusive",
    "SBATCH_GRES": "gres",
}
"""The variables that become lines of the script, where a dry run shows them, with their options."""
_IGNORED = re.compile(
    r"SBATCH_("
    r"ARRAY_INX|JOBID|NODES|NTASKS\w*|GPUS\w*|TRES_PER_TASK|(GPU|TRES)_BIND|DISTRIBUTION|OVERCOMMIT"  # the shape
    r"|JOB_NAME|OUTPUT|ERROR|OPEN_MODE|WAIT|SIGNAL|(NO_)?REQUEUE|NO_KILL"  # how it is followed and requeued
    r"|EXPORT|GET_USER_ENV"  # the ranks need the shell's variables
    r")"
)
_OTHER_NAMES = {
    "SBATCH_BURST_BUFFER": "bb",
    "SBATCH_CPU_FREQ_REQ": "cpu-freq",
    "SBATCH_REQ_SWITCH": "switches",
    "SBATCH_WAIT4SWITCH": "switches",
    "SLURM_CLUSTERS": "clusters",
    "SLURM_HINT": "hint",
}
"""The sbatch option of each variable whose name is not simply `SBATCH_` and the option's."""
_ALSO_READ = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_HINT")


def written_variables() -> dict[str, str]:
    """Returns the shell's variables that become lines of the script. Only `SBATCH_EXCLUSIVE` counts when empty."""
    found = {name: os.environ[name] for name in _WRITTEN if name in os.environ}
    return {name: value for name, value in found.items() if value or name == "SBATCH_EXCLUSIVE"}


def shell_options(given: Collection[str], *, with_gpus: bool) -> dict[str, str | bool]:
    """Returns the options that the shell adds to those that are `given` by Primus's keys."""
    taken = set(given) | (MEMORY_OPTIONS if MEMORY_OPTIONS & set(given) else set())
    taken |= {"cpus-per-gpu"} if "cpus-per-task" in given else set()
    taken |= {"exclusive"} if "oversubscribe" in given else set()
    taken |= set() if with_gpus else {"cpus-per-gpu", "mem-per-gpu"}
    found = {_WRITTEN[name]: value for name, value in written_variables().items() if _WRITTEN[name] not in taken}
    # The plan decides the GPUs. Another resource, such as a local disk, is the shell's to ask for.
    others = [each for each in found.pop("gres", "").split(",") if each and not re.match(r"(gres[:/])?gpu\b", each)]
    options: dict[str, str | bool] = {**found, **({"gres": ",".join(others)} if others else {})}
    if found.get("exclusive") in ("", "exclusive"):
        options["exclusive"] = True
    return options


def passed_variables(given: Collection[str]) -> dict[str, str]:
    """Returns the variables that sbatch may read for itself, beside a script that has the `given` options."""

    def is_passed(name: str) -> bool:
        option = _OTHER_NAMES.get(name) or name.removeprefix("SBATCH_").lower().replace("_", "-")
        is_read = name.startswith("SBATCH_") or name in _ALSO_READ
        return is_read and name not in _WRITTEN and not _IGNORED.fullmatch(name) and option not in given

    return {name: value for name, value in os.environ.items() if is_passed(name)}


def same_cluster(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variable that sends squeue and scancel to the cluster that `SBATCH_CLUSTERS` sends jobs to."""
    return {"SLURM_CLUSTERS": environment["SBATCH_CLUSTERS"]} if environment.get("SBATCH_CLUSTERS") else {}
