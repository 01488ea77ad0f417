"""Compose a run and start it: `python launch.py --help`."""

from primus.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
