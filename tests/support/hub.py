"""A stand-in for the Hugging Face Hub on loopback, which serves folders and notes every request."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from primus.io.hub import refresh

COMMIT = "c" * 40
_API = re.compile(
    r"/api/(?:models|datasets)/(?P<name>[^/]+/[^/]+)(?:/(?P<verb>[^/]+)/(?P<at>[^/]+)(?:/(?P<path>.+))?)?"
)
_FILE = re.compile(r"(?:/datasets)?/(?P<name>[^/]+/[^/]+)/resolve/(?P<at>[^/]+)/(?P<path>.+)")


class Hub(ThreadingHTTPServer):
    """`root/OWNER/NAME` is a repository. `fault(request)` may return a status and headers to answer with instead."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.requests, self.fault = Path(root), [], lambda request: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.head, self.earlier = COMMIT, {}

    def move_on(self, commit):
        """What is written from now on is that commit's, and the present files stay under the present one."""
        self.earlier[self.head] = shutil.copytree(self.root, self.root.with_name(self.head))
        self.head = commit

    def take_requests(self, monkeypatch, home):
        """Of this process and those that it starts, with an empty cache in that folder."""
        from huggingface_hub import constants

        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": self.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_CACHE": str(home / "hub")}).items():
            monkeypatch.setattr(constants, name, value)
        for name in [name for name in os.environ if name.startswith("HF_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", self.url)
        monkeypatch.setenv("HF_HOME", str(home))
        refresh.cache_clear()

    def count(self, text):
        return sum(text in request for request in self.requests)

    def fail(self, text, status, headers, times=1):
        """Gives that answer to the next so many requests that have the text."""
        left = [(status, headers)] * times
        self.fault = lambda request: left.pop() if left and text in request else None

    def close(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving(root):
    with contextlib.closing(Hub(root)) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append(request := f"{self.command} {(path := unquote(url.path))}")
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        self.commit = found["at"] if found and found["at"] in self.server.earlier else self.server.head
        root = self.server.earlier.get(self.commit, self.server.root)
        if fault := self.server.fault(request):
            self.answer(fault[0], headers=fault[1])
        elif not found or not (repository := root / found["name"]).is_dir():
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif not (place := repository / (found["path"] or "")).exists():
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        elif found.re is _FILE:
            self.send_file(place.read_bytes())
        else:
            self.answer(200, json.dumps(_describe(found, repository, url.query, sent, self.commit)).encode())

    do_HEAD = do_POST = do_GET

    def send_file(self, content):
        headers = {"ETag": hashlib.sha1(content).hexdigest()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            self.answer(206, content[int(wanted[1]) : int(wanted[2] or len(content)) + 1], headers)
        else:
            self.answer(200, content, headers)

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"X-Repo-Commit": self.commit, "Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def _describe(found, repository, query, sent, commit):
    def entry(path):
        kind, name = "file" if path.is_file() else "directory", str(path.relative_to(repository))
        return {"type": kind, "path": name, "size": path.stat().st_size, "oid": hashlib.sha1(name.encode()).hexdigest()}

    if found["verb"] == "tree":
        pattern = "**/*" if "recursive=true" in query.lower() else "*"
        return [entry(path) for path in sorted((repository / (found["path"] or "")).glob(pattern))]
    if found["verb"] == "paths-info":
        return [entry(repository / name) for name in parse_qs(sent)["paths"] if (repository / name).exists()]
    files = [{"rfilename": entry(path)["path"]} for path in sorted(repository.rglob("*")) if path.is_file()]
    return {"id": found["name"], "sha": commit, "siblings": files}
