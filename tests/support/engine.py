"""Stands in for `docker`, `podman` or `apptainer`: `engine.py STATE_FOLDER ENGINE ARGUMENT...`.

Every flag must be in the real client's own `--help`. The inner command runs on the host, with only the variables
that it was given, and `confinement.py` hides from it every path that was not mounted. As with a daemon, a container
outlives its client.
"""

import contextlib
import csv
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

STATE, ENGINE = Path(sys.argv[1]), sys.argv[2]


def fail(message, status=125):
    print(f"{ENGINE}: {message}", file=sys.stderr)
    sys.exit(status)


def real_flags(verb):
    """Returns the real client's flags, and whether each takes a value.

    It caches the help, which podman prints slowly.
    """
    kept = STATE.parent / f"help-{ENGINE}-{'-'.join(verb)}"
    if not kept.exists():
        client = json.loads((STATE / "clients.json").read_text())[ENGINE]
        text = subprocess.run([client, *verb, "--help"], capture_output=True, text=True, check=True).stdout
        (draft := kept.with_suffix(f".{os.getpid()}")).write_text(text)
        draft.replace(kept)
    found = re.findall(r"^ {2}(?:-\w,| {3}) (--[\w-]+)( \S)?", kept.read_text(), re.MULTILINE)
    return {flag: bool(value) for flag, value in found}


def parse(verb, words):
    known, flags = real_flags(verb), {}
    while words and words[0].startswith("-"):
        flag, has_value, value = words.pop(0).partition("=")
        if flag not in known:
            fail(f"unknown flag: {flag}")
        flags.setdefault(flag, []).append(words.pop(0) if known[flag] and not has_value else value)
    return flags, words


def image_file(name):
    """Returns the file that stands for an image. Each node of the test cluster has images of its own."""
    (folder := STATE / "images" / os.environ.get("SLURMD_NODENAME", "here")).mkdir(parents=True, exist_ok=True)
    return folder / hashlib.sha256(name.encode()).hexdigest()


def mounts_of(flags):
    mounts = {}
    for option in flags.get("--mount", []):
        fields = dict(field.partition("=")[::2] for field in next(csv.reader([option])))
        if fields["type"] != "bind" or fields.keys() - {"type", "source", "destination", "readonly"}:
            fail(f"invalid mount: {option}")
        if not Path(fields["source"]).exists():
            fail(f"bind source path does not exist: {fields['source']}")
        if fields["destination"] in mounts:
            fail(f"duplicate mount point: {fields['destination']}")
        mounts[fields["destination"]] = "readonly" not in fields
    return mounts


def contain(command, variables, flags, cwd, name=None):
    image = STATE.parent / "image"
    with tempfile.TemporaryDirectory(prefix="contained") as scratch:
        mounts = json.dumps(mounts_of(flags) | {scratch: True})
        environment = {"PATH": f"{image}/bin:/usr/bin:/bin", "TMPDIR": scratch, "MOUNTED": mounts} | variables
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)
        stdin = None if ENGINE == "apptainer" or "--interactive" in flags else subprocess.DEVNULL
        try:
            inner = subprocess.Popen(command, env=environment, cwd=cwd, stdin=stdin, start_new_session=True, umask=0o22)
        except FileNotFoundError:
            fail(f'exec: "{command[0]}": executable file not found in $PATH', 255 if ENGINE == "apptainer" else 127)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):
            signal.signal(number, lambda received, _: inner.send_signal(received))
        record = STATE / "containers" / (name or str(inner.pid))
        record.write_text(str(inner.pid))
        status = inner.wait()
    if "--rm" in flags or ENGINE == "apptainer":
        record.unlink(missing_ok=True)
    sys.exit(status if status >= 0 else 128 - status)


def run(flags, words):
    image, *command = words
    if not image_file(image).exists() and not (STATE / "pushed" / image_file(image).name).exists():
        fail(f"pull access denied for {image}")
    if flags.get("--network") != ["host"]:
        fail("the ranks could not reach each other")
    variables = {}
    for name, has_value, value in (each.partition("=") for each in flags.get("--env", [])):
        if has_value or name in os.environ:
            variables[name] = value if has_value else os.environ[name]
    contain([*flags["--entrypoint"], *command], variables, flags, flags["--workdir"][0], flags["--name"][0])


def apptainer_exec(flags, words):
    image, *command = words
    if not Path(image).exists():
        fail(f"could not open image {image}", 255)
    given = {name[13:]: value for name, value in os.environ.items() if name.startswith("APPTAINERENV_")}
    variables = ({} if "--cleanenv" in flags else dict(os.environ)) | given | {"HOME": flags["--home"][0]}
    contain(command, variables, flags, flags["--cwd"][0])


def main(words):
    with (STATE / "calls.jsonl").open("a") as calls:
        calls.write(json.dumps([ENGINE, *words]) + "\n")
    verb = words[:2] if words[0] == "image" else words[:1]
    flags, rest = parse(verb, words[len(verb) :])
    if (broken := STATE / f"broken-{verb[0]}").exists():
        fail(broken.read_text(), 1)
    match ENGINE == "apptainer", verb[-1]:
        case True, "exec":
            apptainer_exec(flags, rest)
        case True, "build":
            Path(rest[0]).write_text(Path(rest[1].removeprefix("docker-archive:")).read_text())
        case False, "run":
            run(flags, rest)
        case False, "info":
            print(json.dumps({"SecurityOptions": ["name=rootless"] * (STATE / "rootless").exists()}))
        case False, "inspect":
            print(f"sha256:{image_file(rest[0]).name}") if image_file(rest[0]).exists() else fail("No such image", 1)
        case False, "build":
            print(f"STEP 1: {Path(flags['--file'][0]).read_text().splitlines()[0]}")
            for tag in flags["--tag"]:
                image_file(tag).touch()
        case False, "push":
            (STATE / "pushed" / image_file(rest[0]).name).write_bytes(image_file(rest[0]).read_bytes())
        case False, "save":
            Path(flags["--output"][0]).write_text(rest[0]) if image_file(rest[0]).exists() else fail("No such image", 1)
        case False, "load":
            image_file(Path(flags["--input"][0]).read_text()).touch()
        case False, "rm":
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                pid = int((record := STATE / "containers" / rest[0]).read_text())
                record.unlink()
                os.kill(pid, signal.SIGKILL)
        case _:
            fail(f"the stand-in has no {verb}")


main(sys.argv[3:])
