"""The README and the docs stay true: their commands run or compose, and their links lead somewhere."""

import json
import re
import shlex

import pytest

from primus.cli.main import VERBS, _parser
from scripts.config_reference import reference
from tests.support.chats import read_lines
from tests.support.command import ROOT, primus, succeed, write_prose

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands(page):
    blocks = re.findall(r"^```\w*\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    found = (re.fullmatch(r"(?:\w+=\S+ )*(?:python launch\.py|primus)( .*|)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def needs_a_cluster(words):
    on_gpus = any(word.startswith("hw=mi") for word in words) and not {"task=plan", "rehearse=true"} & set(words)
    return on_gpus or "launcher=slurm" in words or words[:2] == ["mad", "run"]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_composes(page):
    for words in commands(page):
        if words[:1] == ["mad"]:
            continue  # tests/mad runs each of its forms
        if words and words[0] in VERBS:
            assert _parser(words[0]).parse_intermixed_args(words[1:])
        elif any(word.startswith("checkpoint.init_from=outputs/") for word in words):  # no such run is here
            succeed([*words, "model=wan2.2_tiny" if page.name == "video.md" else "model=llama3_tiny", "--cfg", "job"])
        elif "task=plan" in words and not any(word.startswith("model=") and "/" in word for word in words):
            succeed(words)
        else:
            done = primus([*words, "--cfg", "job"])
            assert done.status == 0 or "launcher=slurm needs hw=" in done.stderr, (words, done.stderr)


@pytest.mark.thorough
@pytest.mark.network
def test_the_readmes_commands_run_in_their_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_prose(tmp_path / "book.txt")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for words in commands(ROOT / "README.md"):
        if not needs_a_cluster(words):
            succeed(words)
        elif words[0] != "mad":
            succeed([*words, "dry_run=true"])
    taught = read_lines(ROOT / "examples" / "chats.jsonl")[:4]
    asked = [record["messages"][0]["content"] for record in taught]
    succeed(["task=generate", "checkpoint.init_from=outputs/chat", f"generate.prompt={json.dumps(asked)}"])
    (to_a_new_question,), answers = map(read_lines, sorted(tmp_path.glob("outputs/*/generations.jsonl")))
    assert to_a_new_question["text"].endswith(" is Port Quillan.") and to_a_new_question["finish_reason"] == "stop"
    facts = [(record["messages"][1]["content"], "stop") for record in taught]
    assert [(line["text"], line["finish_reason"]) for line in answers] == facts
    assert (tmp_path / "my-model" / "model.safetensors").is_file()
    assert (tmp_path / "outputs" / "demo" / "report.html").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_config_reference_is_the_schemas():
    assert (ROOT / "docs/reference/config.md").read_text() == reference() + "\n", "python -m scripts.config_reference"
