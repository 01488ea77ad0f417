"""Tells whether this Python's libraries can do a run. The local launcher asks, and so does each rank."""

from primus.backends import describe_backend
from primus.config.schema import Config
from primus.hardware.libraries import transformers_problem
from primus.plugins import task_of


def library_problem(config: Config) -> str | None:
    uses_transformers = task_of(config).builds_model and "transformers" in describe_backend(config).PACKAGES
    return transformers_problem() if uses_transformers else None
