"""The program that a Slurm job runs: `slurm-task SUBMISSION` for each rank, then `slurm-finish SUBMISSION STATUS`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # The package that holds this file must be the one that runs, whichever `primus` is installed.
    sys.path.insert(0, str(Path(__file__).resolve().parents[3]))
    import primus

    del sys.path[0]
    import primus.launchers.slurm.batch_job

    sys.exit(primus.launchers.slurm.batch_job.main(*sys.argv[1:]))
