"""What a run starts from stays what it was: DPO's reference, a LoRA's base, and a run's tokenizer and template."""

import json
import math
import os
import shutil

import pytest

from primus import api
from primus.errors import Refusal
from primus.runs.folder import RunFolder
from primus.weights.base import Base
from tests.support.chats import write_chat_model, write_chat_tokenizer, write_chats
from tests.support.command import losses, metrics, primus, succeed
from tests.support.configs import resolved

pytestmark = pytest.mark.slow
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    (folder / "own.jinja").write_text(TEMPLATE)
    data = f"data=chat data.path={write_chats(folder / 'chats.jsonl', 9)} data.chat_template={folder}/own.jinja"
    answers = "generate.every=1 generate.max_tokens=3 train.seq_len=128 train.steps=2 checkpoint.keep=1"
    succeed(
        f"model={write_chat_model(folder / 'llama', 'llama')} {data} {answers} optimizer.lr=1e-2 run.dir={folder}/sft"
    )
    return folder


def test_dpo_keeps_its_reference_while_that_run_goes_on_and_scores_new_pairs_with_it(trained, tmp_path):
    sft, dpo = shutil.copytree(trained / "sft", tmp_path / "sft"), tmp_path / "dpo"
    pairs, held_out = write_chats(tmp_path / "a.jsonl", 6, pairs=True), write_chats(tmp_path / "b.jsonl", 2, pairs=True)
    data = f"data=preference data.path={pairs} data.eval_path={held_out} eval.every=2 train.seq_len=128"
    plan = api.check(
        api.compose(f"checkpoint.init_from={sft} {data} train.steps=2 checkpoint.every=1 run.dir={dpo}".split())
    )

    answers = (sft / "generations.jsonl").read_text()
    (sft / "generations.jsonl").write_text("".join(answers.splitlines(keepends=True)[:4]))  # as if killed in step 2's
    succeed(f"resume {sft} train.steps=3")
    assert (sft / "generations.jsonl").read_text().startswith(answers)

    api.execute(plan, api.Observer())
    expected = losses(dpo)
    assert (expected[0], metrics(dpo)[0]["reward_margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    assert (RunFolder(sft).saved_steps(), (sft / "checkpoints/keep-2").exists()) == ([2, 3], True)

    shutil.rmtree(dpo / "checkpoints/step-2")
    (dpo / "result.json").unlink()
    write_chats(held_out, 3, pairs=True, seed=1)
    (sft / "checkpoints/step-2").rename(tmp_path / "away")
    refused = primus(f"resume {dpo}")
    assert (refused.status, f"DPO's reference, {sft} at step 2, is gone" in refused.stderr) == (2, True)
    (tmp_path / "away").rename(sft / "checkpoints/step-2")
    assert "scoring the reference" in succeed(f"resume {dpo}").stdout
    assert losses(dpo) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("edited", [False, True])
def test_a_run_is_asked_with_the_template_and_tokenizer_that_it_trained_with(trained, edited):
    line = ["task=generate", f"checkpoint.init_from={trained}/sft", "generate.prompt=a"]
    settings, checkpoint = trained / "llama/tokenizer_config.json", trained / "sft/checkpoints/step-2"
    before = settings.read_text()
    try:
        if edited:
            (trained / "own.jinja").write_text(TEMPLATE.replace("[", "### "))
            settings.write_text(json.dumps(json.loads(before) | {"eos_token": "<pad>"}))
        data = api.check(api.compose(line)).config.data
    finally:
        (trained / "own.jinja").write_text(TEMPLATE)
        settings.write_text(before)
    copies, originals = (checkpoint / "tokenizer", checkpoint / "chat_template.jinja"), ("llama", "own.jinja")
    assert [data.tokenizer, data.chat_template] == [str(trained / each) for each in (copies if edited else originals)]


def test_a_base_that_differs_in_one_byte_is_refused_and_one_that_was_copied_is_not(tmp_path):
    folder = write_chat_tokenizer(write_chat_model(tmp_path / "base", "llama", hidden_size=256, intermediate_size=1024))
    config, file = resolved(), folder / "model.safetensors"
    (tmp_path / "base.json").write_bytes(Base.of(config, str(folder)).as_json())
    base, content, status = Base.read(tmp_path / "base.json"), bytearray(file.read_bytes()), file.stat()
    file.write_bytes(content)
    assert base.folder(config) == folder
    content[len(content) // 256 * 100 + 5000] ^= 1  # between two of the places that format version 2 sampled
    file.write_bytes(content)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(Refusal, match="no longer has the weights"):
        base.folder(config)
