"""`unprivileged.py FOLDER... -- COMMAND`, under `unshare --mount`: runs as nobody, with the folders read-only.

A folder may lie below one that only root can enter. In this namespace alone, that one is swapped for an empty one.
"""

import os
import subprocess
import sys
from pathlib import Path

NOBODY = 65534

if __name__ == "__main__":
    split = sys.argv.index("--")
    opened = {Path(name).resolve(): os.open(name, os.O_RDONLY) for name in sorted(sys.argv[1:split])}
    os.umask(0o022)
    for folder, descriptor in opened.items():
        for parent in reversed(folder.parents):
            if parent.exists() and not parent.stat().st_mode & 0o001:
                subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", parent], check=True)
        folder.mkdir(parents=True, exist_ok=True)
        source = f"/proc/{os.getpid()}/fd/{descriptor}"
        subprocess.run(["mount", "--no-canonicalize", "--bind", "-o", "ro", source, folder], check=True)
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.execv(sys.argv[split + 1], sys.argv[split + 1 :])
