"""Named models from the command line, with real ranks."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch

from primus import api
from primus.data.base import open_loader
from tests.support.command import losses, metrics, primus, processes_of, result, start, succeed, wait_until, write_prose
from tests.support.tiny_models import load, loss_and_gradient_norm, write_model

pytestmark = pytest.mark.slow
SHORT = "train.seq_len=32 train.local_batch_size=2 optimizer.lr=1e-3"
OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class OddConfig(LlamaConfig):
    model_type = "odd"


class OddForCausalLM(LlamaForCausalLM):
    config_class = OddConfig

    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        outputs.logits = 5 * torch.sin(outputs.logits)
        return outputs
"""


def test_a_llama_has_the_same_five_losses_on_both_backends(tmp_path):
    line = f"model={write_model(tmp_path / 'llama', 'llama')} {SHORT} train.steps=5"
    assert "on torchtitan" in succeed(f"{line} run.dir={tmp_path / 'titan'}").text
    assert "on transformers" in succeed(f"{line} backend=transformers run.dir={tmp_path / 'library'}").text
    assert losses(tmp_path / "library") == pytest.approx(losses(tmp_path / "titan"), rel=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        "mixtral",
        # test_families.py goes on from a checkpoint of each of these, and exports it.
        *(
            pytest.param(kind, marks=pytest.mark.exhaustive)
            for kind in ("gemma3_text", "qwen2", "mistral", "phi3", "olmo2", "gpt_oss")
        ),
        *(
            pytest.param(name, marks=[pytest.mark.exhaustive, pytest.mark.network])
            for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
        ),
    ],
)
def test_a_killed_run_resumes_bit_for_bit_without_its_base_and_exports(tmp_path, kind):
    base, book = (
        kind if "/" in kind else write_model(tmp_path / "base", kind),
        write_prose(tmp_path / "book.txt", 50_000),
    )
    steps, every = (6, 3) if "/" in kind else (60, 5)
    line = f"model={base} backend=transformers {SHORT} data=text data.path={book} train.steps={steps}"
    line += f" gpus_per_node=2 eval.every={steps}"
    succeed(f"{line} eval.samples=4 checkpoint.every=0 run.dir={(calm := tmp_path / 'calm')}")

    line += f" eval.samples=4 checkpoint.every={every} run.dir={(run := tmp_path / 'killed')}"
    launcher = start(line)
    wait_until(lambda: (run / "checkpoints" / f"step-{every}").exists())
    for process in (*processes_of(run), launcher):
        process.send_signal(signal.SIGKILL)
    launcher.communicate()
    wait_until(lambda: not processes_of(run))
    if "/" not in kind:
        (base / "config.json").unlink()
        (base / "model.safetensors").unlink()
    assert "Resumed from step" in succeed(line).text
    assert losses(run) == losses(calm)

    succeed(f"export {run} --to {(exported := tmp_path / 'export')}")
    model, total, count = load(exported), 0.0, 0
    for rank in range(2):
        for batch in open_loader(api.check(api.compose(line.split())).config, rank).held_out():
            logits = model(torch.from_numpy(batch.inputs)).logits.flatten(0, 1)
            total += torch.nn.functional.cross_entropy(
                logits, torch.from_numpy(batch.labels).flatten(), reduction="sum"
            ).item()
            count += int(np.sum(batch.labels >= 0))
    assert total / count == pytest.approx(metrics(run)[-1]["eval_loss"], rel=1e-5)


@pytest.mark.thorough
def test_a_run_goes_on_at_another_size_and_starts_another_run(tmp_path):
    line = f"model={write_model(tmp_path / 'base', 'qwen2')} {SHORT} checkpoint.every=2 optimizer.decay_ratio=0"
    succeed(f"{line} gpus_per_node=2 train.steps=4 run.dir={(whole := tmp_path / 'whole')}")
    shutil.copytree(whole, shrunk := tmp_path / "shrunk")
    shutil.rmtree(shrunk / "checkpoints" / "step-4")
    succeed(f"resume {shrunk} gpus_per_node=1 train.steps=5")
    assert losses(shrunk)[:4] == pytest.approx(losses(whole), rel=1e-5)

    done = succeed(
        f"checkpoint.init_from={whole} {SHORT} train.global_batch_size=4 train.steps=1 run.dir={tmp_path / 'next'}"
    )
    assert "on transformers" in done.text
    assert losses(tmp_path / "next")[0] < losses(whole)[0]


@pytest.mark.thorough
def test_own_code_runs_only_when_trusted_and_what_it_does_to_its_logits_is_found(tmp_path):
    folder = write_model(tmp_path / "odd", "llama")
    (folder / "odd.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{OWN_CODE}")
    own = {"model_type": "odd", "architectures": ["OddForCausalLM"]}
    own["auto_map"] = {"AutoConfig": "odd.OddConfig", "AutoModelForCausalLM": "odd.OddForCausalLM"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    line = f"model={folder} {SHORT} train.steps=1 checkpoint.every=1 run.dir={(run := tmp_path / 'run')}"

    assert "add model.trust_remote_code=true" in primus(line).stderr
    assert not (tmp_path / "ran").exists()
    line += f" model.trust_remote_code=true +env.HF_MODULES_CACHE={tmp_path / 'modules'}"
    assert "falls back to OddForCausalLM's own attention and loss" in " ".join(succeed(line).text.split())
    assert not result(run)["engine"]["self_check"]["passed"]
    (batch,) = open_loader(api.check(api.compose(line.split())).config, 0).next_step()
    first = metrics(run)[0]
    expected = loss_and_gradient_norm(folder, batch, trust_remote_code=True)
    assert (first["loss"], first["grad_norm"]) == pytest.approx(expected, rel=1e-4)

    assert "add model.trust_remote_code=true" in primus(f"checkpoint.init_from={run}").stderr
    succeed(f"export {run} --to {tmp_path / 'export'}")
    assert type(load(tmp_path / "export", trust_remote_code=True)).__name__ == "OddForCausalLM"


@pytest.mark.thorough
def test_a_large_model_is_rehearsed_from_its_config_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 2880, "num_hidden_layers": 24, "num_attention_heads": 64, "num_key_value_heads": 8}
    sizes |= {"intermediate_size": 2880, "vocab_size": 201088, "num_local_experts": 32, "num_experts_per_tok": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss", "sliding_window": 128} | sizes))
    done = succeed(f"model={tmp_path} checkpoint.init_from=null hw=mi355x precision=fp8 rehearse=true")
    assert "parameters 20,914,757,184 ->" in " ".join(done.text.split())


@pytest.mark.thorough
def test_compiled_blocks_pass_their_start_up_check_and_a_job_is_measured(tmp_path):
    line = f"model={write_model(tmp_path / 'base', 'gemma3_text')} {SHORT} train.compile=true gpus_per_node=8"
    succeed(f"{line} task=measure run.dir={tmp_path / 'run'} +env.XDG_CACHE_HOME={tmp_path}")
    (check,) = result(tmp_path / "run")["trials"]["compile"]
    assert (check["passed"], len(check["tried"])) == (True, 2)  # with a window, and without
    assert result(tmp_path / "run")["measurement"]["ranks"] == 8


@pytest.mark.thorough
def test_a_token_past_the_embedding_is_allowed_in_the_tokenizer_and_named_in_the_data(tmp_path):
    (book := tmp_path / "book.txt").write_text("A word. <pad> " * 200)
    line = f"model={write_model(tmp_path / 'base', 'qwen2', vocab_size=259)} {SHORT} data=text data.path={book}"
    done = primus(f"{line} run.dir={tmp_path / 'run'}")
    assert "the data has token 259, and base's embedding has only 259 rows" in " ".join(done.text.split())
