"""`python -m primus`."""

from primus.cli.main import main

raise SystemExit(main())
