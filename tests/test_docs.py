"""The README and the manual stay true: their commands pass the planner, and their keys, code and links exist."""

import inspect
import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest
import zstandard

from examples.moving_squares import write_clips
from primus import api
from primus.backends.diffusion.wan.tiny import save_encoders, small_vae
from primus.cli.verbs import VERBS, verb_parser
from primus.config import keys
from primus.config.convert import updated
from primus.runs.folder import RunFolder
from scripts.config_reference import reference
from tests.support.chats import read_lines, write_chat_model, write_chats
from tests.support.command import ROOT, metrics, primus, start, succeed, wait_until, with_plug_in, write_prose
from tests.support.families import write_family
from tests.support.indexed import write_indexed
from tests.support.tokenizers import write_tokenizer

DOCS = ROOT / "docs"
README, FIRST_RUN, PLUG_INS = ROOT / "README.md", DOCS / "first-run.md", DOCS / "guides/plugins.md"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]
TEACH_COMMANDS = [README, FIRST_RUN, DOCS / "troubleshooting.md", *(each for each in GUIDES if each.stem != "python")]

FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(
    r"\s*(?:\$ )?(?:\w+=\S+ )*(?:python -m tests\.support\.softgpu .*?)?"
    r"(?:(?:\.venv/bin/)?python launch\.py|primus)(?P<words>| .*)"
)
LOOKS_LIKE_A_COMMAND = re.compile(
    rf"launch\.py\s+\S|(?<![\w/.-])(?<!from )primus\s+(?:\S+=|-|(?:mad|{'|'.join(VERBS)})\b)"
)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(text, language):
    return [textwrap.dedent(body) for kind, body in FENCED.findall(text) if kind == language]


def commands_in(text):
    """Returns the words of each of Primus's commands, whether it is in a fenced block, an indented one or a sentence.

    A `text` block is output, in which a command counts only if it has a line to itself.
    """
    output = {line for block in blocks(text, "text") for line in block.splitlines()}
    found = []
    for line in re.sub(r"\\\n\s*", "", text).splitlines():
        for part in [line] if COMMAND.fullmatch(line) else re.split(r'`|"\$\(|\)"', line):
            if match := COMMAND.fullmatch(part):
                if part == line or match["words"] not in ("", " mad"):  # those two name the program in a sentence
                    found.append(shlex.split(match["words"], comments=True))
            elif line not in output:
                assert not LOOKS_LIKE_A_COMMAND.search(part), f"This command is not recognised: {line}"
    return found


def commands(page):
    return commands_in(page.read_text())


@pytest.mark.parametrize(
    "text",
    [
        "```\npython launch.py seed=1\n```",
        "```console\n$ primus seed=1  # a comment\n```",
        "1. A step:\n   ```sh\n   A=b python launch.py \\\n      seed=1\n   ```",
        "Run:\n\n    .venv/bin/python launch.py seed=1\n",
        "Run `primus seed=1`, where `primus` is the program.",
    ],
)
def test_a_command_is_found_wherever_it_stands(text):
    assert commands_in(text) == [["seed=1"]]


@pytest.mark.parametrize("line", ["python3 launch.py seed=1", "cd here && primus status", "% primus -m seed=1,2"])
def test_a_command_in_an_unknown_form_is_not_overlooked(line):
    with pytest.raises(AssertionError, match="not recognised"):
        commands_in(f"```sh\n{line}\n```")


@pytest.mark.parametrize("page", TEACH_COMMANDS, ids=name_of)
def test_a_page_that_teaches_has_commands(page):
    assert commands(page)


def save_files_of(page):
    """Writes the files that the page tells its reader to save."""
    for path, body in re.findall(r"Save\sthis\sas\s`(.*?)`:\n\n```\w+\n(.*?)```", page.read_text(), re.DOTALL):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(body)


def write_stand_ins():
    """Writes a tiny file for each path that the manual names, and a folder for each name on the Hub."""
    Path("examples").symlink_to(ROOT / "examples")
    for page in PAGES:
        save_files_of(page)
    for path in map(Path, ["book.txt", "books/a.txt", "web/a.txt", "code/a.txt"]):
        path.parent.mkdir(exist_ok=True)
        write_prose(path, 30_000)
    Path("code/a.jsonl.zst").write_bytes(zstandard.compress(json.dumps({"text": "pass " * 9000}).encode()))
    for path in map(Path, ["clips", "squares/clips"]):
        path.mkdir(parents=True)
        write_clips(path, 32)
    write_chats(Path("chats.jsonl"), 200)
    write_chats(Path("test.jsonl"), 4)
    write_chats(Path("pairs.jsonl"), 4, pairs=True)
    write_indexed("pile_text_document", [[list(range(200))]] * 10)
    Path("primus.sif").touch()
    for name, kind in [("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"), ("openai-community/gpt2", "gpt2")]:
        write_chat_model(Path(name), kind, max_position_embeddings=2048)
    for name, family in [("Qwen/Qwen3.5-9B", "qwen3_5"), ("openai/gpt-oss-120b", "gpt_oss")]:
        write_family(Path(name), family, max_position_embeddings=2048)
    write_tokenizer(Path("gpt2"))
    Path("train_configs").mkdir()
    Path("train_configs/llama3_8b.toml").write_text('model = {name = "llama3", flavor = "8B"}')
    Path("configs/MI300X").mkdir(parents=True)
    amd = {"framework": "torchtitan", "config": "pre_trainer.yaml", "model": "llama3.1_8B-fp8.yaml"}
    Path("configs/MI300X/llama3.1_8B-FP8-pretrain.yaml").write_text(json.dumps({"modules": {"pre_trainer": amd}}))


def write_earlier_runs():
    """Makes the runs that the manual's commands resume, branch or start from."""
    made_by = {word: words for page in TEACH_COMMANDS for words in commands(page) for word in words}
    succeed(made_by["run.dir=outputs/base"])
    chat = [word for word in made_by["run.dir=outputs/chat"] if not word.startswith("train.epochs")]
    succeed([*chat, "train.steps=1"])
    succeed("model=wan2.2_tiny train.steps=1 checkpoint.every=1 run.dir=outputs/squares")
    video = api.open_run("outputs/squares").config.model.video
    save_encoders(Path("squares/encoders"), video, small_vae(video, 16))
    for name in ("outputs/first", "outputs/on-slurm"):  # a run that has not saved yet is its config and a log
        config = api.check(api.compose([*made_by[f"run.dir={name}"], "dry_run=true"])).config
        Path(name).mkdir()
        (folder := RunFolder(Path(name).absolute())).write_config(updated(config, {"dry_run": False}))
        folder.log_file(0).parent.mkdir()
        folder.log_file(0).touch()


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("manual"))
        write_stand_ins()
        write_earlier_runs()
    return folder


@pytest.fixture
def readers_machine(stand_ins, host, monkeypatch):
    """Has the manual's files, and container engines that do nothing. It has no GPU or network."""
    monkeypatch.chdir(stand_ins)
    host(docker="", podman="", apptainer="")
    monkeypatch.setattr(socket, "getaddrinfo", lambda name, *_, **__: pytest.fail(f"{name} was looked up"))


def check(words, run=primus):
    """Takes a command as far as it goes without starting anything."""
    verb = words[0] if words else None
    if words == ["mad", "build"]:  # all recipes share the image, and composing each of them takes seconds
        words = [*words, "--tags", "MI300X+llama3_8b"]
    if verb in ("status", "logs", "cancel", "report", "export", "cache"):  # these verbs plan nothing
        verb_parser(verb).parse_intermixed_args(words[1:])
        return
    if verb in ("import", "-sc") or words[:2] == ["mad", "discover"] or "task=plan" in words:
        done = run(words)
    else:
        elsewhere = [word.replace("run.dir=", "run.dir=new/") for word in words]
        done = run([*elsewhere, "--dry-run" if verb == "mad" else "dry_run=true"])
    assert done.status == 0, done.text
    # A dry run, a plan and a sweep exit with 0 where the real launch would be refused, and only say so.
    said = " ".join(done.text.split())
    assert not re.search("does not fit|skipped|would be refused", said), done.text
    for obstacle in re.findall(r"It could not start here\. (.*?)\.(?: |$)", said):
        assert re.search("found no GPU|sbatch", obstacle), done.text


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != PLUG_INS], ids=name_of)
def test_every_command_passes_the_planner_and_its_checks(page, readers_machine):
    for words in commands(page):
        check(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "model=llama3_8b hw=mi300x parallelism.tp=7",
        "model=llama3_70b hw=mi300x train.local_batch_size=16",
        "model=llama3_8b launcher=slurm",
        "nodes=2",
        "data=text data.path=missing.txt",
        "-m parallelism.tp=1,3",
    ],
)
def test_a_command_that_could_not_run_fails_that_check(line, readers_machine):
    with pytest.raises(AssertionError):
        check(line.split())


@pytest.mark.thorough
def test_the_plug_in_guides_tracker_installs_and_runs(tmp_path, monkeypatch, host):
    """Python finds entry points once, so these commands need processes of their own."""
    monkeypatch.chdir(tmp_path)
    host()
    save_files_of(PLUG_INS)
    shutil.copytree(ROOT / "examples/plugin", "examples/plugin")  # building writes beside the source
    packages = re.findall(r"^pip install (\S+)$", PLUG_INS.read_text(), re.MULTILINE)
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *packages], check=True)
    run = partial(with_plug_in, tmp_path / "site")

    tracked, *others = commands(PLUG_INS)
    assert (done := run(tracked)).status == 0, done.text
    assert [Path("outputs/tracked/progress.csv").read_text()] == blocks(PLUG_INS.read_text(), "text")
    for words in others:
        check(words, run)


def test_the_plug_in_guides_excerpts_are_the_examples():
    files = [each.read_text() for each in (ROOT / "examples/plugin").rglob("*") if each.suffix in (".py", ".yaml")]
    _, *excerpts = blocks(PLUG_INS.read_text(), "python") + blocks(PLUG_INS.read_text(), "yaml")
    assert excerpts
    for excerpt in excerpts:
        pattern = ".*".join(re.escape(part.strip()) for part in re.split(r"(?m)^ *\.\.\.$", excerpt))
        assert any(re.search(pattern, text, re.DOTALL) for text in files), excerpt


@pytest.mark.parametrize("kind", [api.Tracker, api.Callback, api.StepContext, api.BatchContext, api.LanguageModel])
def test_the_reference_has_every_hook_with_its_arguments(kind):
    text = (DOCS / "reference/plugins.md").read_text()
    hooks = {name: each for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_"}
    signatures = [f"`{name}({', '.join([*inspect.signature(each).parameters][1:])})`" for name, each in hooks.items()]
    assert signatures and [each for each in signatures if each not in text] == []


def without_figures(text):
    return [" ".join(re.sub(r"\d[\d.,:]*", "N", line).split()) for line in text.splitlines()]


@pytest.mark.thorough
def test_the_first_run_prints_what_its_page_shows(tmp_path, monkeypatch, host):
    monkeypatch.chdir(tmp_path)
    host()
    default, longer, cancel, *rest = commands(FIRST_RUN)
    printed = succeed(default).text
    with start(longer) as training:
        wait_until(lambda: metrics("outputs/first"))
        succeed(cancel)
        printed += training.communicate()[0]
    printed += "".join(succeed(words).text for words in rest)
    printed = re.sub(r"\S*(?:python\S* launch\.py|primus) resume", "python launch.py resume", printed)

    *outputs, listing, exported = blocks(FIRST_RUN.read_text(), "text")
    assert set(without_figures("".join([*outputs, exported]))) - set(without_figures(printed)) == {"..."}
    folder, *files = (line.split()[0] for line in listing.splitlines())
    assert [name for name in files if not Path(folder, name).exists()] == []
    assert Path("first-model/model.safetensors").is_file()


@pytest.mark.thorough
@pytest.mark.network
def test_the_readmes_fine_tune_learns_its_facts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for words in commands(README):
        succeed([*words, "dry_run=true"] if "launcher=slurm" in words else words)
    taught = read_lines(ROOT / "examples" / "chats.jsonl")[:4]
    asked = [record["messages"][0]["content"] for record in taught]
    succeed(["task=generate", "checkpoint.init_from=outputs/chat", f"generate.prompt={json.dumps(asked)}"])
    (to_a_new_question,), answers = map(read_lines, sorted(tmp_path.glob("outputs/*/generations.jsonl")))
    assert to_a_new_question["text"].endswith(" is Port Quillan.") and to_a_new_question["finish_reason"] == "stop"
    facts = [(record["messages"][1]["content"], "stop") for record in taught]
    assert [(line["text"], line["finish_reason"]) for line in answers] == facts
    assert (tmp_path / "my-model" / "model.safetensors").is_file()


FILE = re.compile(r".*\.(jsonl?|ya?ml|toml|py|md|txt|csv|html|log|bin|idx|jinja|sif|safetensors)")
NOT_KEYS = (
    "api.",
    "torch.",
    "primus.",
    "hydra.",
    "slurm.",
    "distributed.",
    "engine.",
    "details.",
    "context.",
    "benchmarks.",
)
"""Python's names, Hydra's and madengine's keys, and paths in JSON files."""
TORCHTITANS_KEYS = {"optimizer.name", "training.dtype", "training.enable_cpu_offload"}


def unknown_keys(text):
    spans = re.findall(r"`([^`]+)`", FENCED.sub("", text))
    words = (word.strip("'+~") for span in spans for word in span.split())
    named = (match[1] for word in words if (match := re.fullmatch(r"([a-z_]+(?:\.\w+)+)(?:=.*)?", word)))
    return [
        key
        for key in named
        if not (keys.is_key(key) or keys.is_section(key) or keys.open_map_of(key))
        and not (FILE.fullmatch(key) or key.startswith(NOT_KEYS) or key in TORCHTITANS_KEYS)
    ]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_key_in_backticks_exists(page):
    assert unknown_keys(page.read_text()) == []


def test_a_misspelt_key_or_section_is_noticed():
    assert unknown_keys("`train.steps`, `train.stepz=3`, `+trian.steps`") == ["train.stepz", "trian.steps"]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


def test_the_index_lists_every_page():
    listed = {DOCS / path for path in re.findall(r"\]\(([\w/-]+\.md)\)", (DOCS / "README.md").read_text())}
    assert listed == set(PAGES) - {README, DOCS / "README.md"}


def test_the_config_reference_is_the_schemas():
    assert (DOCS / "reference/config.md").read_text() == reference() + "\n", "python -m scripts.config_reference"
