"""The entry point of a rank: `__main__.py run RUN_DIR`, with the rank's number in the environment."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The package that holds this file must be the one that runs, whichever `primus` is installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
    import primus

    del sys.path[0]
    import primus.worker.main

    primus.worker.main.main(sys.argv[1:])
