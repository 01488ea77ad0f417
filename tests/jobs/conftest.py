from tests.runs.finished import exporting_here, finished_sweep, inputs, line, run, sweep  # noqa: F401
