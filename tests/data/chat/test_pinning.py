"""What a run keeps to once it is launched: its chat template, and what it has not trained on."""

import shutil

import pytest

from primus import api
from primus.config.convert import updated
from primus.config.schema import Config
from primus.config.schema.data import Data
from primus.data.chat.pinning import pinned_template
from primus.errors import Refusal
from primus.jobs.claim import claim_folder
from primus.plugins import source_of
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from tests.support.chats import read_lines, write_lines
from tests.support.command import succeed

pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
EDITED = TEMPLATE.replace("[", "<")
TOY = "backend=toy model.dim=64 model.n_layers=1 train.steps=2 eval.every=2"


def write_facts(path, name, count):
    return write_lines(path, [{"prompt": f"{name}{at}", "completion": f"{at * 7919 % 1000}"} for at in range(count)])


def launch(root):
    files = f"data.path={root}/a.jsonl data.chat_template={root}/t.jinja data.cache_dir={root}/cache"
    return f"{TOY} data=chat data.pack=false {files}"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Gives a folder with a run whose template has been edited since it began."""
    root = tmp_path_factory.mktemp("held")
    (root / "t.jinja").write_text(TEMPLATE)
    write_facts(root / "a.jsonl", "a", 1000)
    succeed(f"{launch(root)} run.dir={root}/parent")
    (root / "t.jinja").write_text(EDITED)
    return root


def branched(parent, line):
    return api.check(api.compose_branch(parent, ["train.steps=4", *line.split()])).config


def questions(config, which):
    examples = source_of(config).examples(config)
    return {bytes(examples.conversations(each)[0].astype("u1")).split(b"\0")[0] for each in examples.split[which]}


def test_a_resume_goes_on_with_the_template_that_the_run_began_with(root, tmp_path):
    run = shutil.copytree(root / "parent", tmp_path / "run")
    succeed(f"{launch(root)} train.steps=3 run.dir={run}".replace("train.steps=2", ""))
    assert (checkpoint_dir(RunFolder(run), 3) / "chat_template.jinja").read_text() == TEMPLATE


def test_a_branch_keeps_its_parents_template_unless_it_names_one(root):
    assert pinned_template(branched(root / "parent", "")) == TEMPLATE
    assert pinned_template(branched(root / "parent", f"data.chat_template={root}/t.jinja")) == EDITED


def test_a_run_that_waits_in_a_queue_keeps_the_template_that_its_launch_checked(root, tmp_path):
    (file := tmp_path / "t.jinja").write_text(TEMPLATE)
    words = f"{launch(root)} run.dir={tmp_path}/run".replace(f"{root}/t.jinja", str(file)).split()
    folder, lock = claim_folder(api.check(api.compose(words)))
    lock.close()
    file.write_text(EDITED)
    assert pinned_template(folder.read_config()) == TEMPLATE
    assert pinned_template(api.check(api.compose(words)).config) == EDITED  # launched again before its first step
    (folder.path / "chat_template.jinja").unlink()
    with pytest.raises(Refusal, match="has changed since the run was launched"):
        pinned_template(folder.read_config())


@pytest.mark.parametrize("change", ["another file", "one longer file", "longer samples"])
def test_a_branch_holds_out_nothing_that_its_parent_trained_on(root, tmp_path, change):
    more, parent = write_facts(tmp_path / "b.jsonl", "b", 130), api.open_run(root / "parent").config
    both = write_lines(tmp_path / "both.jsonl", read_lines(more) + read_lines(root / "a.jsonl")[::-1])
    lines = {"another file": f"data.path=[{root}/a.jsonl,{more}]", "one longer file": f"data.path={both}"}
    branch = branched(root / "parent", lines.get(change, "train.seq_len=256"))
    assert len(questions(parent, 1)) == 10 and len(questions(branch, 1)) >= 8
    assert questions(branch, 1).isdisjoint(questions(parent, 0))


def test_a_branch_on_other_chats_holds_out_its_own_and_one_on_trained_chats_alone_is_refused(root, tmp_path):
    other = branched(root / "parent", f"data.path={write_facts(tmp_path / 'b.jsonl', 'b', 5)}")
    assert len(questions(other, 1)) == 1
    some = write_lines(tmp_path / "some.jsonl", read_lines(root / "a.jsonl")[:5])
    with pytest.raises(Refusal, match=r"has trained on data that the branch would hold out.*data\.eval_path"):
        branched(root / "parent", f"data.path={some}")


def test_copies_of_a_conversation_are_all_held_out_or_all_trained_on(root, tmp_path):
    copies = write_lines(tmp_path / "a.jsonl", read_lines(root / "a.jsonl")[:20] * 3)
    config = api.check(api.compose(launch(root).replace(f"{root}/a.jsonl", str(copies)).split())).config
    assert len(questions(config, 1)) == 1 and questions(config, 1).isdisjoint(questions(config, 0))


def test_a_branch_whose_held_out_text_was_trained_on_is_refused(tmp_path):
    (folder := tmp_path / "text").mkdir()
    (folder / "m.txt").write_text("Some words. " * 900)
    (other := tmp_path / "other.txt").write_text("Other words. " * 900)
    succeed(f"{TOY} train.seq_len=32 data=text data.path={folder} run.dir={tmp_path}/run")
    assert branched(tmp_path / "run", f"data.path=[{folder},{other}] train.seq_len=64")
    with pytest.raises(Refusal, match="would hold out"):  # one sample is then longer than what was held out
        branched(tmp_path / "run", "train.seq_len=256")
    shutil.copy(other, folder / "a.txt")
    with pytest.raises(Refusal, match="would hold out"):
        branched(tmp_path / "run", "")


def test_a_branch_with_some_of_its_parents_clips_in_another_list_would_hold_out_others(tmp_path):
    def config(*names):
        for name in names:
            (tmp_path / f"{name}.mp4").touch()
        rows = [{"video": f"{name}.mp4", "prompt": name} for name in names]
        data = Data(kind="video", path=str(write_lines(tmp_path / f"{''.join(names)}.jsonl", rows)))
        return updated(Config(data=data), {"run.dir": str(tmp_path / "run")})

    parent, position = config("a", "b"), {"identity": {"fingerprint": ""}}
    verdicts = [source_of(parent).would_hold_out_seen(config(*each), parent, position) for each in ("ab", "cd", "abc")]
    assert verdicts == [False, False, True]
