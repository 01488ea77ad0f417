"""Puts the stand-in engines on the PATH, and tells what they were asked."""

import hashlib
import json
import os
import shlex
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from primus.launchers.containers.engines import DEFAULT_IMAGE, ENGINES

HERE = Path(__file__).resolve().parent
REAL_CLIENTS = {engine: shutil.which(engine) for engine in ENGINES}


def require(what, reason):
    """Skips on a machine that lacks something, except in CI."""
    if not what:
        (pytest.fail if os.environ.get("PRIMUS_REQUIRE_CONTAINERS") else pytest.skip)(reason)


def require_clients(*engines):
    for engine in engines:
        require(REAL_CLIENTS[engine], f"no {engine} client to check the flags against (.ci/run installs one)")


class StandIn:
    def __init__(self, tmp_path_factory, monkeypatch):
        shared = tmp_path_factory.getbasetemp() / "engines"
        if not shared.exists():
            _make_image(shared / "image")
        self.state = shared / tmp_path_factory.mktemp("engine").name
        for folder in ("bin", "containers", "pushed", "images/here"):
            (self.state / folder).mkdir(parents=True)
        (self.state / "calls.jsonl").touch()
        (self.state / "clients.json").write_text(json.dumps(REAL_CLIENTS))
        for engine in ENGINES:
            command = shlex.join([sys.executable, "-IS", str(HERE / "engine.py"), str(self.state), engine])
            (self.state / "bin" / engine).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.state / "bin" / engine).chmod(0o755)
        monkeypatch.setenv("PATH", f"{self.state / 'bin'}:{os.environ['PATH']}")
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setenv("HF_HOME", str(self.state / "huggingface"))
        for name in ("HF_TOKEN", "MAD_SECRET_HFTOKEN", "MAD_SECRETS_HFTOKEN"):
            monkeypatch.delenv(name, raising=False)

    def add_image(self, name=DEFAULT_IMAGE):
        (self.state / "images" / "here" / hashlib.sha256(name.encode()).hexdigest()).touch()

    def break_verb(self, verb, message):
        (self.state / f"broken-{verb}").write_text(message)

    def calls(self, verb=None):
        calls = map(json.loads, (self.state / "calls.jsonl").read_text().splitlines())
        return [call for call in calls if verb in (None, call[1])]

    @property
    def containers(self):
        return sorted(path.name for path in (self.state / "containers").iterdir())


def values(command, flag):
    return [command[at + 1] for at, word in enumerate(command) if word == flag]


def files_holding(text, *folders):
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    return [path for path in files if text.encode() in path.read_bytes()]


def _make_image(folder):
    """Makes a stand-in image with this Python's packages and, as in AMD's image, somebody else's `primus`."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    ours = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    folders = [folder, sys.base_prefix, sysconfig.get_path("stdlib"), *ours]
    spellings = {f"{spelling}/" for each in folders for spelling in (each, os.path.realpath(each))}
    (folder / "folders.json").write_text(json.dumps(sorted(spellings)))
    shutil.copy(HERE / "confinement.py", packages)
    (packages / "image.pth").write_text("\n".join([*ours, "import confinement\n"]))
    (packages / "primus.py").write_text("raise SystemExit('this is AMD\\'s primus')\n")
