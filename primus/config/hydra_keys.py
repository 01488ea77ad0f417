"""Translates Hydra's `hydra.*` keys, and those of its submitit and Optuna plug-ins, into Primus's keys."""

from collections.abc import Mapping, Sequence
from typing import Any

from primus.errors import Refusal, did_you_mean

LAUNCHER = "hydra/launcher"
LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local"}
PARAMS = "hydra.sweeper.params."
_RUN_DIR, _SWEEP_DIR = "hydra.run.dir", "hydra.sweep.dir"
_DEFAULT_DIRS = ("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}")
_SAME_NAME = (
    "partition",
    "account",
    "qos",
    "constraint",
    "exclude",
    "nodelist",
    "reservation",
    "cpus_per_task",
    "setup",
)
_SBATCH_OPTIONS = ("comment", "gres", "cpus_per_gpu", "gpus_per_task", "mem_per_gpu", "mem_per_cpu")
_SUBMITIT = {
    **{name: f"launcher.{name}" for name in _SAME_NAME},
    **{name: f"launcher.sbatch.{name}" for name in _SBATCH_OPTIONS},
    "timeout_min": "launcher.time",
    "mem_gb": "launcher.mem",
    "nodes": "nodes",
    "gpus_per_node": "gpus_per_node",
    "tasks_per_node": "gpus_per_node",
    "name": "run.name",
    "signal_delay_s": "launcher.signal_seconds",
    "max_num_timeout": "launcher.max_requeues",
    "array_parallelism": "launcher.parallel",
    "additional_parameters": "launcher.sbatch",
}
KEYS = {
    **{f"hydra.launcher.{name}": ours for name, ours in _SUBMITIT.items()},
    _RUN_DIR: "run.dir",
    _SWEEP_DIR: "run.dir",
    "hydra.job.name": "run.name",
    "hydra.job.env_set": "env",
    "hydra/sweeper": "search.name",
    "hydra.sweeper.n_trials": "search.trials",
    "hydra.sweeper.n_jobs": "launcher.parallel",
    "hydra.sweeper.sampler.seed": "search.seed",
    "search": "search.name",
}
_ALREADY_SO = {
    "hydra.job.chdir": "false",
    "hydra.output_subdir": "null",
    "hydra.sweep.subdir": "${hydra.job.num}",
    "hydra/sweeper": "basic",
    "hydra/sweeper/sampler": "tpe",
    "hydra.sweeper.sampler._target_": "optuna.samplers.tpesampler",
    "hydra.sweeper.direction": "minimize",
    "hydra.launcher.tasks_per_node": "1",  # one task that starts the ranks itself
    "hydra.launcher.name": "${hydra.job.name}",
    "hydra.launcher.stderr_to_stdout": "true",
    "hydra.launcher.submitit_folder": "${hydra.sweep.dir}/.submitit/%j",
}
"""Values that ask for what Primus does anyway."""
_IGNORED = (
    *("hydra/job_logging", "hydra/hydra_logging", "hydra.verbose"),
    *("hydra.launcher._target_", "hydra.sweeper._target_", "hydra.sweeper.study_name"),
)
_INSTEAD = {
    "hydra.job.chdir": "The ranks keep your working folder",
    "hydra.sweep.subdir": "A sweep's runs are numbered",
    "hydra.launcher.submitit_folder": "Slurm's files go in the run's folder",
    "hydra.launcher.srun_args": "Give each as +launcher.srun.NAME=VALUE",
    "hydra.sweeper.direction": "It follows from search.metric",
    "hydra.sweeper.params": "On the command line, give KEY=VALUES itself",
    "hydra.sweeper.storage": "A search is kept in its folder",
    "hydra.searchpath": "Use --config-dir",
    "hydra.mode": "Add -m for a sweep",
}


def our_key(key: str, text: str | None) -> str | None:
    """Returns Primus's key for a typed key, or None if the override asks for nothing that Primus needs to do."""
    if key == LAUNCHER or not (key.startswith(("hydra.", "hydra/")) or key in KEYS):
        return key
    if key in _IGNORED or (text is not None and _ALREADY_SO.get(key) == text.lower()):
        return None
    for theirs, ours in KEYS.items():
        if key == theirs or (key.startswith(f"{theirs}.") and ours in ("env", "launcher.sbatch")):
            return ours + key.removeprefix(theirs)
    instead = next((f" {words}." for name, words in _INSTEAD.items() if key.startswith(name)), None)
    alike = did_you_mean(key, [name for name in KEYS if name.rpartition(".")[0] == key.rpartition(".")[0]])
    raise Refusal(f"{key} has no meaning in Primus.{instead or alike or ' Leave it out.'}")


def our_value(typed_key: str, key: str, value: Any) -> tuple[str, Any]:
    """Returns the key and value in Primus's form: `hydra/launcher=submitit_slurm` becomes `launcher=slurm`."""
    if key == LAUNCHER and value in LAUNCHERS:
        return "launcher", LAUNCHERS[value]
    return key, f"{value}G" if typed_key == "hydra.launcher.mem_gb" and value is not None else value


def not_in_force(*, multirun: bool) -> tuple[str, ...]:
    """Returns the keys to ignore in a file, which may give both a run's folder and a sweep's."""
    return (_RUN_DIR, "hydra.mode") if multirun else (_SWEEP_DIR,)


def in_force(typed: Sequence[str], *, multirun: bool) -> set[str]:
    """Returns the command line's keys that apply. Under `-m`, `hydra.run.dir` alone gives the sweep's folder."""
    if _RUN_DIR in typed and _SWEEP_DIR in typed:
        return set(typed) - set(not_in_force(multirun=multirun))
    if _SWEEP_DIR in typed and not multirun:
        raise Refusal(f"{_SWEEP_DIR} is a sweep's folder. Add -m, or use {_RUN_DIR}.")
    return set(typed)


def folder_in(composed: Mapping[str, Any], *, multirun: bool) -> dict[str, str]:
    """Returns `run.dir`, if a group's file or the primary config has replaced Hydra's default folder."""
    folder = composed.get(_SWEEP_DIR if multirun else _RUN_DIR)
    return {"run.dir": folder} if folder and folder not in _DEFAULT_DIRS and not composed.get("run.dir") else {}
