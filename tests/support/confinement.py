"""Imported as the stand-in image's Python starts: what was not mounted cannot be opened, listed or created.

It sees what Python opens, and not what a compiled library opens by itself.
"""

import errno
import json
import os
import sys

_MOUNTED = json.loads(os.environ.get("MOUNTED", "{}"))
_IMAGE = (*json.loads(open(f"{sys.prefix}/folders.json").read()), "/usr/", "/proc/", "/sys/", "/dev/", "/etc/")  # noqa: SIM115, PTH123
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _check(path, *, writes=False, only_looks=False):
    if isinstance(path, int | None):
        return
    path = os.path.abspath(os.fsdecode(path))  # noqa: PTH100 (pathlib is too slow to import here)
    if f"{path}/".startswith(_IMAGE):
        return
    for each in {path, os.path.realpath(path)}:
        around = [mount for mount in _MOUNTED if f"{each}/".startswith(f"{mount}/")]
        if not around and not (only_looks and any(mount.startswith(each.rstrip("/") + "/") for mount in _MOUNTED)):
            raise FileNotFoundError(errno.ENOENT, "not mounted", each)
        if writes and around and not _MOUNTED[max(around, key=len)]:
            raise OSError(errno.EROFS, "mounted read-only", each)


def _audit(event, arguments):
    if event == "open":
        _check(arguments[0], writes=bool(arguments[2] & _WRITES))
    elif event in ("os.listdir", "os.scandir"):
        _check(arguments[0], only_looks=True)
    elif event == "os.mkdir":
        _check(arguments[0], writes=True, only_looks=True)


sys.addaudithook(_audit)
