"""`model=` a name or a folder: which backend, recipe and sizes it gives, and what is refused."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from primus import api
from primus.config.convert import from_flat
from primus.config.keys import flatten
from primus.runs.folder import config_yaml
from primus.weights.description import exported_settings
from primus.weights.hf_config import hf_config
from tests.support.command import ROOT, primus, succeed
from tests.support.configs import resolved


def sized(kind, dim, layers, heads, kv_heads, ffn_dim, vocab_size, **more):
    sizes = {"hidden_size": dim, "num_hidden_layers": layers, "num_attention_heads": heads, "vocab_size": vocab_size}
    return {"model_type": kind, "num_key_value_heads": kv_heads, "intermediate_size": ffn_dim, **sizes, **more}


UNTIED = {"tie_word_embeddings": False}
LLAMA_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
LLAMA_ROPE["original_max_position_embeddings"] = 8192
LLAMA_8B = sized("llama", 4096, 32, 32, 8, 14336, 128256, rms_norm_eps=1e-5, rope_theta=5e5, rope_scaling=LLAMA_ROPE)
QWEN3_06B = sized("qwen3", 1024, 28, 16, 8, 3072, 151936, head_dim=128, rms_norm_eps=1e-6, rope_theta=1e6)
QWEN3_06B |= {"tie_word_embeddings": True, "sliding_window": None, "use_sliding_window": False, "max_window_layers": 28}
QWEN2_7B = sized("qwen2", 3584, 28, 28, 4, 18944, 152064, **UNTIED)
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
MIXTRAL = sized("mixtral", 4096, 32, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2, **UNTIED)


@pytest.fixture
def folder(tmp_path):
    def write(settings, name="my model"):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(settings))
        (tmp_path / name / "model.safetensors").touch()
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("settings", "backend", "parameters"),
    [  # as their pages on the Hub count them
        (LLAMA_8B, "torchtitan", 8_030_261_248),
        (QWEN3_06B, "torchtitan", 596_049_920),
        (QWEN2_7B, "transformers", 7_615_616_512),
        (MIXTRAL, "transformers", 46_702_792_704),
        (sized("phi3", 3072, 32, 32, 32, 8192, 32064, **UNTIED), "transformers", 3_821_079_552),
        (sized("gemma3_text", 1152, 26, 4, 1, 6912, 262144, head_dim=256), "transformers", 999_885_952),
        (GPT2, "transformers", 124_439_808),
    ],
)
@pytest.mark.parametrize("key", ["model", "checkpoint.init_from"])
def test_a_config_alone_gives_the_backend_and_the_exact_parameters(folder, key, settings, backend, parameters):
    plan = api.plan([f"{key}={folder(settings)}", "hw=mi300x"])
    assert (plan.config.backend.name, plan.parameters) == (backend, parameters)
    assert plan.config.checkpoint.init_from == str(folder(settings))
    assert not any("roughly" in note for note in plan.notes)


def test_a_model_of_a_shipped_shape_takes_that_ones_recipe_and_keeps_its_own_rotary_embedding(folder):
    config = api.plan(
        [f"model={folder(LLAMA_8B | {'rope_scaling': None})}", "hw=mi355x", "checkpoint.init_from=null"]
    ).config
    shipped = resolved("model=llama3_8b hw=mi355x task=plan")
    assert (config.recipe, config.train) == (shipped.recipe, shipped.train)
    assert (config.model.rope_scaling, shipped.model.rope_scaling) == (1, 8)


@pytest.mark.parametrize("name", ["llama3_70b", "smollm2_135m", "qwen3_32b", "qwen3_30b_a3b", "deepseek_v3_671b"])
def test_an_exports_config_is_read_back_as_the_same_model(folder, name):
    settings = hf_config(resolved(f"model={name} hw=mi355x nodes=16 task=plan"))
    config = api.plan([f"model={folder(settings)}", "hw=mi355x", "nodes=16"]).config
    assert (config.backend.name, hf_config(config)) == ("torchtitan", settings)


@pytest.mark.parametrize(
    "change",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"head_dim": 64},
        {"a_new_field": 1},
        {"partial_rotary_factor": 0.5},
        {"rope_scaling": LLAMA_ROPE | {"high_freq_factor": 8.0}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"layer_types": ["sliding_attention"] * 32},
    ],
    ids=str,
)
def test_any_field_that_torchtitan_would_ignore_sends_a_llama_to_transformers(folder, change):
    assert api.plan([f"model={folder(LLAMA_8B | change)}"]).config.backend.name == "transformers"
    with pytest.raises(api.Refusal, match=r"backend=torchtitan cannot build .* exactly: it"):
        api.plan([f"model={folder(LLAMA_8B | change)}", "backend=torchtitan"])


def test_sizes_can_change_from_scratch_and_not_under_the_weights(folder):
    line = [f"model={folder(QWEN2_7B)}", "model.n_layers=2", "hw=mi300x"]
    per_layer = 2 * 3584 * (3584 + 512) + 3584 + 2 * 512 + 3 * 3584 * 18944 + 2 * 3584
    assert api.plan([*line, "checkpoint.init_from=null"]).parameters == 7_615_616_512 - 26 * per_layer
    assert "model.n_layers is 2 here and 28 there" in primus([*line, "dry_run=true"]).stderr


def test_an_architecture_that_is_known_only_roughly_says_so(folder):
    notes = " ".join(api.plan([f"model={folder(sized('stablelm', 2048, 24, 32, 32, 5632, 100352))}"]).notes)
    assert "knows stablelm models only roughly" in notes
    assert "so are its parameters" in notes


def test_a_config_cannot_name_a_kernel_to_download(folder):
    named = dict.fromkeys(("_attn_implementation_internal", "attn_implementation"), "acme/kernel")
    config = api.plan([f"model={folder(QWEN2_7B | named | {'text': named})}"]).config
    assert "acme" not in config.model.hf.config


@pytest.mark.parametrize(
    ("settings", "line", "message"),
    [
        *((QWEN2_7B, f"parallelism.{name}=2", f"has no parallelism.{name}") for name in ("tp", "pp")),
        (QWEN2_7B, "precision=mxfp8", "has no precision=mxfp8"),
        (GPT2, "precision=fp8", "needs nn.Linear layers"),
        (GPT2, "train.seq_len=2048", "has positions for 1,024 tokens"),
        (QWEN2_7B, "model.rope_theta=5", "model.rope_theta has no meaning"),
        (QWEN2_7B, "+backend.overrides.hidden_size=5", "is not an option"),
        (QWEN2_7B, "model.trust_remote_code=true", "names no code of its own"),
        (QWEN2_7B, "checkpoint.revision=main", "is for a name on the Hub"),
        (QWEN2_7B | {"quantization_config": {"quant_method": "gptq"}}, "", "is quantised by gptq"),
        (LLAMA_8B | {"quantization_config": {"quant_method": "quark"}}, "", "is quantised by quark"),
        (QWEN2_7B | {"model_type": "qwen99"}, "", "no causal language model of type qwen99"),
        (QWEN2_7B | {"architectures": ["Qwen2ForSequenceClassification"]}, "", "trains causal language models"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "", "trains causal language models"),
        ({"model_type": "qwen2"}, "", "without hidden_size"),
        (QWEN2_7B | {"hidden_size": "wide"}, "", "a size that cannot be used"),
        ({}, "", "without a model_type"),
        ([], "", "Cannot read"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(folder, settings, line, message):
    done = primus([f"model={folder(settings)}", "hw=mi355x", "dry_run=true", *line.split()])
    assert done.status == 2
    assert message in " ".join(done.stderr.split())


def test_weights_without_their_tokenizer_are_not_trained_on_bytes(folder, tmp_path):
    (book := tmp_path / "book.txt").write_text("words " * 9000)
    line = [f"model={folder(QWEN2_7B)}", "hw=mi355x", "data=text", f"data.path={book}", "dry_run=true"]
    assert "has no tokenizer.json" in primus(line).stderr
    succeed([*line, "data.tokenizer=bytes"])


def test_what_a_user_would_not_expect_of_experts_is_said(folder):
    heavy = MIXTRAL | {"router_aux_loss_coef": 0.9}
    assert "auxiliary loss by 0.9" in " ".join(api.plan([f"model={folder(heavy)}", "hw=mi355x"]).notes)


def test_the_export_of_a_resized_model_keeps_no_field_of_the_old_size(folder):
    saved = QWEN3_06B | {"layer_types": ["full_attention"] * 28, "pad_token_id": 151643}
    line = [f"model={folder(saved)}", "checkpoint.init_from=null", "model.n_layers=3", "model.vocab_size=512"]
    exported = exported_settings(api.plan(line).config, {}, None, "float32")["config.json"]
    assert (exported["num_hidden_layers"], exported.keys() & {"layer_types", "pad_token_id"}) == (3, set())


def test_a_folder_without_a_config_is_refused(tmp_path):
    assert "has no config.json" in primus(f"model={tmp_path}").stderr
    assert "is not a folder" in primus(f"model={tmp_path}/nothing").stderr
    assert "is not a folder" in primus(f"checkpoint.init_from={tmp_path}/nothing task=plan").stderr


def test_named_models_are_swept(folder):
    names = ",".join(str(folder(settings, name)) for name, settings in {"a": QWEN2_7B, "b": QWEN3_06B}.items())
    answers = succeed(f"-m model={names} hw=mi300x task=plan format=json").json
    assert [each["parameters"] for each in answers] == [7_615_616_512, 596_049_920]


class Hub(BaseHTTPRequestHandler):
    """Its branch is at `server.commit`, and each commit's config has that many layers."""

    def do_GET(self):
        *_, revision, name = self.path.split("/")
        commit = self.server.commit if revision == "main" else revision
        body = json.dumps(QWEN2_7B | {"num_hidden_layers": int(commit[0])}).encode()
        self.send_response(200 if name in self.server.files else 404)
        for header, value in {"X-Repo-Commit": commit, "ETag": commit, "Content-Length": len(body)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_name_is_pinned_to_its_commit_and_then_planned_without_torch_or_the_network(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.commit, server.files = "2" * 40, ["config.json"]
    threading.Thread(target=server.serve_forever, daemon=True).start()
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")

    def launch(*words, home="home"):
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / home)}
        command = [sys.executable, ROOT / "launch.py", "model=acme/qwen", "format=json", *words]
        done = subprocess.run(command, env=os.environ | variables | {"PYTHONPATH": str(tmp_path)}, capture_output=True)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr.decode()

    config = launch("dry_run=true")["config"]
    assert (config["checkpoint"]["revision"], config["data"]["tokenizer"]) == ("2" * 40, "acme/qwen")
    assert "has no weights in safetensors" in launch("plan.enforce=false")

    (run := tmp_path / "run").mkdir()  # as a run that was preempted before its first checkpoint leaves it
    (run / "config.yaml").write_text(config_yaml(from_flat(flatten(config))))
    (run / "result.json").write_text('{"status": "stopped"}')
    server.commit = "3" * 40
    assert launch("dry_run=true", home="other")["config"]["model"]["n_layers"] == 3
    again = launch("dry_run=true", f"run.dir={run}", home="other")["config"]
    assert (again["checkpoint"]["revision"], again["model"]["n_layers"]) == ("2" * 40, 2)

    assert "has changed on the Hub" in launch("plan.enforce=false")  # a new run does not go by the cache

    server.shutdown()
    server.server_close()
    assert launch("task=plan")["parameters"] == 7_615_616_512 - 25 * 233_057_792
