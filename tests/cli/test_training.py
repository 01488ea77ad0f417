"""Whole runs, from the command line."""

import math
import os
import pty
import re
import socket
import subprocess
import sys

import pytest
import yaml

from tests.support.command import ROOT, losses, metrics, primus, result, start, succeed, write_prose
from tests.support.configs import SMALL

pytestmark = pytest.mark.slow


def test_with_no_arguments_it_trains_and_leaves_a_whole_folder(fresh_ranks, tmp_path):
    process = start("", cwd=tmp_path)
    log, _ = process.communicate()
    assert process.returncode == 0, log
    (folder,) = (tmp_path / "outputs").iterdir()
    lines, final = metrics(folder), result(folder)

    assert [line["step"] for line in lines] == list(range(1, 51))
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    assert (final["format_version"], final["status"], final["steps_done"]) == (3, "completed", 50)
    assert final["final_loss"] == lines[-1]["loss"]
    assert final["versions"]["torchtitan"] == "0.2.2"
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"]["name"] == "llama3_tiny"
    assert "step=50" in (folder / "logs" / "rank0.log").read_text()
    assert "step 50/50" in log
    assert not re.search(r"[\x1b\r]", log)


@pytest.mark.thorough
def test_on_real_text_the_loss_falls_and_a_terminal_shows_a_bar(tmp_path):
    book, folder = write_prose(tmp_path / "a book.txt"), tmp_path / "run é"
    terminal, its_other_end = pty.openpty()
    overrides = ["data=text", f"data.path={book}", f"run.dir={folder}", "train.steps=80", "eval.every=40", "hw=cpu"]
    process = subprocess.Popen(
        [sys.executable, ROOT / "launch.py", *overrides],
        stdout=its_other_end,
        stderr=its_other_end,
        env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
    )
    os.close(its_other_end)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):
        while True:
            shown += os.read(terminal, 1 << 16)
    assert process.wait() == 0, shown.decode()

    assert re.search(r"/80.*━.*loss \d\.\d+ +[\d,]+ tokens/s +0:00:\d\d left", shown.decode())
    assert losses(folder)[0] > 5.5
    assert losses(folder)[-1] < 2.8
    evaluations = [line for line in metrics(folder) if "eval_loss" in line]
    assert [line["step"] for line in evaluations] == [40, 80]
    assert evaluations[1]["eval_loss"] < evaluations[0]["eval_loss"]
    assert evaluations[1]["eval_perplexity"] == pytest.approx(math.exp(evaluations[1]["eval_loss"]))
    assert (folder / "checkpoints" / "step-80").is_dir()


def logged_to_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, pending, records = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):  # LevelDB's log format: 32 KiB blocks of checksum, length, kind, payload
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    (run,) = [record.run for record in records if record.HasField("run")]
    history = [record.history.item for record in records if record.HasField("history")]
    values = [float(item.value_json) for row in history for item in row if "loss" in (item.key, *item.nested_key)]
    return {item.key: item.value_json for item in run.config.update}, values


def test_wandb_offline_gets_the_config_and_every_loss_and_stdout_is_one_json_document(tmp_path):
    done = succeed(f"{SMALL} hw=cpu gpus_per_node=2 wandb.mode=offline format=json run.dir={tmp_path}")
    config, logged = logged_to_wandb(tmp_path)
    assert "llama3_tiny" in config["model"]
    assert logged == losses(tmp_path)
    assert done.json == result(tmp_path)
    assert done.json["mfu"] is None
    assert done.json["hardware"]["devices"] == 2


@pytest.mark.thorough
def test_a_wandb_outage_does_not_stop_training(tmp_path, monkeypatch):
    key = "0123456789abcdef" * 2 + "01234567"
    with socket.socket() as nobody_listens:
        nobody_listens.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{nobody_listens.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", key)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        done = primus(f"{SMALL} hw=cpu wandb.mode=online run.dir={tmp_path}")
    assert done.status == 0, done.text
    assert "W&B" in done.stderr
    assert len(losses(tmp_path)) == 5
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and key.encode() in file.read_bytes()]
