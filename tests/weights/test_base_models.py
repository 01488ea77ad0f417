"""Given weights are the ones that are loaded, and an export keeps what training did not change."""

import json
import shutil
import stat

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from primus.errors import Refusal
from primus.runs.checkpoints import POSITION, checksum, draft_dir, publish
from primus.runs.folder import RunFolder
from primus.weights.hf_config import hf_config
from primus.weights.shards import DIFFUSERS, TRANSFORMERS, tensor_files
from tests.support.command import primus, succeed, write_prose
from tests.support.configs import SMALL, resolved
from tests.support.tokenizers import BEGIN, END, PAD, TURN_END, write_tokenizer

SHAPE = (
    "hw=cpu model=llama3_tiny model.dim=32 model.n_layers=2 model.n_heads=2 model.n_kv_heads=2 model.ffn_dim=64 "
    "model.vocab_size=272 model.rope_theta=10000 model.rope_scaling=1 train.seq_len=32 train.steps=1"
)
IDS = {"bos_token_id": BEGIN, "eos_token_id": [END, TURN_END], "pad_token_id": PAD}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Writes a chat model in two shards, beside three shards of an older upload whose last norm is 7."""
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

    folder, old = tmp_path_factory.mktemp("base"), tmp_path_factory.mktemp("old")
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    model = LlamaForCausalLM(
        LlamaConfig(**shape, **IDS, vocab_size=272, rms_norm_eps=1e-5, max_position_embeddings=8192)
    )
    model.generation_config = GenerationConfig(**IDS, do_sample=True, temperature=0.6)
    model.save_pretrained(folder, max_shard_size="90KB")
    write_tokenizer(folder)
    model.model.norm.weight.data.fill_(7)
    model.save_pretrained(old, max_shard_size="60KB")
    for file in old.glob("*.safetensors"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture
def base(published, tmp_path):
    return shutil.copytree(published, tmp_path / "base")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torchtitan", pytest.param("megatron", marks=pytest.mark.thorough)])
def test_a_fine_tune_starts_from_the_indexed_shards_and_exports_its_bases_settings(backend, base, tmp_path):
    from transformers import AutoConfig, GenerationConfig

    data, out = f"data=text data.path={write_prose(tmp_path / 'book.txt', 2000)}", tmp_path / "out"
    index = json.loads((base / "model.safetensors.index.json").read_text())
    index["weight_map"]["mtp.fc.weight"] = "drafts.safetensors"
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file({"mtp.fc.weight": np.arange(3.0)}, base / "drafts.safetensors")
    done = succeed(
        f"{SHAPE} backend={backend} checkpoint.init_from={base} {data} optimizer.lr=1e-12 run.dir={tmp_path / 'run'}"
    )
    assert "carried over into an export: mtp (1 tensor)" in done.text
    shutil.rmtree(base)
    succeed(f"export {tmp_path / 'run'} --to {out}")
    assert load_file(out / "model.safetensors")["model.norm.weight"] == pytest.approx(1)
    assert load_file(out / "model.safetensors")["mtp.fc.weight"].tolist() == [0, 1, 2]
    config, generation = AutoConfig.from_pretrained(out), GenerationConfig.from_pretrained(out)
    assert (config.max_position_embeddings, generation.temperature) == (8192, 0.6)
    for settings in (config, generation):
        assert {name: getattr(settings, name) for name in IDS} == IDS
    assert len({stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()}) == 1


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "Git LFS pointer"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is cut short"),
        (lambda file: file.write_bytes(b""), "is cut short"),
        (lambda file: save_file({"other": np.zeros(1)}, file), "though model.safetensors.index.json says so"),
        (lambda file: file.with_name("model.safetensors.index.json").unlink(), "no index says which"),
    ],
)
def test_weights_that_are_not_all_there_are_refused_before_launch(spoil, expected, base):
    spoil(base / "model-00002-of-00002.safetensors")
    done = primus(f"{SHAPE} checkpoint.init_from={base} dry_run=true")
    assert (done.status, expected in done.stderr) == (2, True), done.text


@pytest.mark.parametrize(("stem", "chosen"), [(TRANSFORMERS, "model.safetensors"), (DIFFUSERS, "shard.safetensors")])
def test_beside_an_index_transformers_takes_a_single_file_and_diffusers_does_not(stem, chosen, tmp_path):
    for name in (stem, f"{stem}.fp16", "shard"):
        save_file({"w": np.zeros(1)}, tmp_path / f"{name}.safetensors")
    (tmp_path / f"{stem}.safetensors.index.json").write_text('{"weight_map": {"w": "shard.safetensors"}}')
    assert tensor_files(tmp_path, stem) == {"w": tmp_path / chosen}


def test_a_missing_shard_is_noticed_without_an_index(tmp_path):
    save_file({"w": np.zeros(1)}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(Refusal, match=r"00002-of-00002\.safetensors is missing"):
        tensor_files(tmp_path, TRANSFORMERS)


@pytest.mark.parametrize(("model", "mscale"), [("16b", 0.707), ("236b", 0.707), ("671b", 1.0)])
@pytest.mark.parametrize("seq_len", [2048, 8192])
def test_deepseeks_published_yarn_is_taken_at_any_length(model, mscale, seq_len, tmp_path):
    line = f"model=deepseek_v3_{model} hw=mi355x nodes=32 dry_run=true"
    yarn = {"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
    yarn |= {"mscale": mscale, "mscale_all_dim": mscale}
    (tmp_path / "config.json").write_text(json.dumps(hf_config(resolved(line)) | {"rope_scaling": yarn}))
    save_file({"w": np.zeros(1)}, tmp_path / "model.safetensors")
    config = resolved(f"{line} train.seq_len={seq_len} checkpoint.init_from={tmp_path}")
    assert (config.uses_yarn, config.model.mla.yarn_mscale) == (True, mscale)
    assert resolved(line).model.mla.yarn_mscale == mscale


@pytest.mark.parametrize(("trained", "then"), [(32, 16), (16, 32)])
def test_a_runs_rotary_embedding_outlasts_another_sequence_length_and_a_corrected_preset(trained, then, tmp_path):
    line = f"model=deepseek_v3_tiny {SMALL} model.rope_original_len=16 dry_run=true"
    earlier = resolved(f"{line} train.seq_len={trained} model.mla.yarn_mscale=0.7")
    RunFolder(tmp_path).write_config(earlier)
    (draft := draft_dir(RunFolder(tmp_path), 1)).mkdir(parents=True)
    (draft / POSITION).write_text('{"identity": {"fingerprint": ""}}')
    publish(RunFolder(tmp_path), 1, {POSITION: checksum(draft / POSITION)})
    for later in (
        f"train.seq_len={then} checkpoint.init_from={tmp_path}",
        f"train.seq_len={trained} run.dir={tmp_path}",
    ):
        config = resolved(f"{line} {later}")
        assert (config.uses_yarn, config.model.mla.yarn_mscale) == (trained > 16, 0.7)
