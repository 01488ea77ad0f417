"""Has the ranks download from the Hugging Face Hub whatever the launch could not put in their cache."""

import math
import os

from primus.config.schema import RunConfig
from primus.errors import Stopped
from primus.io.files import patiently
from primus.plugins import task_of
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.weights.downloads import needed_from_the_hub
from primus.worker.signals import Signals


def download_together(config: RunConfig, folder: RunFolder, rank: int) -> None:
    """Downloads the missing files. Every rank calls it.

    Of the ranks that share a cache, one downloads, and the others then find the files there.
    """
    needed = needed_from_the_hub(config)
    for files in needed:
        if rank == 0 and not files.cached():
            announce(folder, f"Downloading {files}, which the cache of rank 0's node lacks.")
        files.folder()
    if needed and task_of(config).processes(config)[0] > 1:
        _wait_for_every_node(config, folder, rank)


def _wait_for_every_node(config: RunConfig, folder: RunFolder, rank: int) -> None:
    """Waits until every node has the files.

    Otherwise a node that has them would start its watchdog, and take a node that is still downloading for hung.
    """
    place = folder.attempt_dir(os.environ["PRIMUS_ATTEMPT"]) / "downloads"
    (ready := place / "ready").mkdir(parents=True, exist_ok=True)
    (ready / str(rank)).touch()
    if rank == 0:
        ranks, outcome = math.prod(task_of(config).processes(config)), "whole"
        for _ in patiently(lambda: len(list(ready.iterdir())) == ranks):
            if Signals.received or folder.stop_file.exists():
                outcome = "stopped"
                break
        (place / outcome).touch()
    # Listing a folder, unlike asking for a file, is not answered from NFS's cache of absent names.
    for _ in patiently(lambda: len(list(place.iterdir())) > 1):
        continue
    if place / "stopped" in place.iterdir():
        raise Stopped("while a node was downloading from the Hugging Face Hub")
