"""Tells whether this Python's libraries can do a run. The local launcher asks, and so does each rank."""

from primus.config.schema import Config
from primus.hardware.libraries import transformers_problem
from primus.plugins import backend_of, task_of


def library_problem(config: Config) -> str | None:
    """Returns what is wrong with the installed libraries that the run needs, or None."""
    uses_transformers = task_of(config).builds_model and "transformers" in backend_of(config).packages
    return transformers_problem() if uses_transformers else None
