"""Compose a run and start it: `python launch.py --help`."""

# Hydra's shell completion asks only a script that mentions @hydra.main.
from primus.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
