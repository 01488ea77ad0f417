"""Gated, missing and unreachable names are explained, against a small Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

SECRET = "hf_notARealToken"
# In a process of its own, since huggingface_hub reads its variables once, when it is imported.
CHECK = """
import json, sys
from primus.config.schema import Data, RunConfig
from primus.data.settings import check_data
from primus.errors import Refusal
for data in json.loads(sys.argv[1]):
    try:
        check_data(RunConfig(data=Data(**data)), offline=sys.argv[2] == "True")
        print("accepted")
    except Refusal as refusal:
        print(refusal)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        file = self.server.tokenizer / self.path.rpartition("/")[2]
        if self.path.startswith("/api/datasets/acme/gated?"):
            self.answer(200, body=b'{"id": "acme/gated", "gated": "manual"}')
        elif "/acme/gated/" in self.path:
            self.answer(403 if self.headers["Authorization"] else 401, error="GatedRepo")
        elif not self.path.startswith("/acme/open/"):
            self.answer(401, error="RepoNotFound")
        elif file.exists():
            self.answer(200, body=file.read_bytes())
        else:  # The Hub says why; a mirror does not.
            self.answer(404, error="EntryNotFound" if file.suffix == ".json" else "")

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(word_tokenizer):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.tokenizer = [], Path(word_tokenizer(600))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def check(hub, write, tmp_path):
    text = {"kind": "text", "path": str(write("a.txt", "w1 w2"))}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf")}

    def check(*cases, offline=False, **variables):
        command = [sys.executable, "-c", CHECK, json.dumps([text | case for case in cases]), str(offline)]
        done = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0 and SECRET not in done.stdout + done.stderr, done.stderr
        return done.stdout.splitlines()

    return check


def tokenizer_and_dataset(name):
    return {"tokenizer": name}, {"kind": "hub", "path": name}


@pytest.mark.parametrize(("token", "advice"), [("", "HF_TOKEN is not set"), (SECRET, "HF_TOKEN is valid")])
def test_a_gated_or_missing_name_is_explained_without_showing_the_token(token, advice, check):
    answers = check(*tokenizer_and_dataset("acme/gated"), *tokenizer_and_dataset("acme/typo"), HF_TOKEN=token)
    causes = ["tokenizer=acme/gated is gated", "path=acme/gated is gated", "no such name", "no such name"]
    for answer, cause in zip(answers, causes, strict=True):
        assert cause in answer and advice in answer


def test_an_offline_check_asks_the_hub_nothing(check, hub):
    assert check(*tokenizer_and_dataset("acme/gated"), offline=True) == ["accepted"] * 2
    assert hub.requests == []


def test_with_no_network_a_cached_tokenizer_loads_and_anything_else_is_explained(check, hub):
    too_large = "has 602 tokens, more than llama3_tiny's vocabulary of 512"
    assert too_large in check({"tokenizer": "acme/open"})[0]
    hub.shutdown()
    hub.server_close()
    cached, tokenizer, dataset = check({"tokenizer": "acme/open"}, *tokenizer_and_dataset("acme/other"))
    assert too_large in cached
    assert "cannot be reached" in tokenizer and "cannot be reached" in dataset
