"""Both engines on packed conversations, against transformers and peft on the same conversations one by one."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

from primus import api
from primus.data.base import open_loader
from primus.objectives.sampling import SampleRequest
from primus.plugins import backend_of
from primus.training.lora.files import write_adapter
from primus.training.tensors import is_adapter, local_shard
from primus.weights.source import pretrained_folder
from tests.support.chats import marked_by_transformers, read_lines, write_chat_model, write_chats
from tests.support.ranks import on_ranks
from tests.support.tiny_models import load
from tests.support.training import whole

pytestmark = pytest.mark.slow
ON_TORCHTITAN = ["llama", "qwen3", "deepseek_v3"]
ON_TRANSFORMERS = ["llama", "qwen2", "gemma3_text", "gemma2", "gpt2", "phi3", "mixtral"]
MODELS = [*(f"torchtitan {kind}" for kind in ON_TORCHTITAN), *(f"transformers {kind}" for kind in ON_TRANSFORMERS)]
LAYOUTS = {
    "accumulation": (1, "train.local_batch_size=1"),
    "unpacked": (1, "data.pack=false train.global_batch_size=8"),
    "recomputed": (1, "train.activation_checkpoint=projections"),
    "plain loss": (1, "train.loss=plain"),
    "fsdp": (2, "train.local_batch_size=1"),
    "ddp": (2, "parallelism=ddp"),
}
OF_TORCHTITAN = {"tp": (2, "parallelism.tp=2"), "pp": (2, "parallelism.pp=2")}
PROMPTS = ["a", "a much longer prompt than that", "bcd"]
TOKENS = [5, 97, 33]
FP8, SHARDED = "precision=fp8 train.local_batch_size=1", "train.keep_gathered=false"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    for kind in {*ON_TORCHTITAN, *ON_TRANSFORMERS, "mamba"}:
        unbalanced = {"router_aux_loss_coef": 0.0} if kind == "mixtral" else {}  # that loss is of a whole batch
        write_chat_model(folder / kind, kind, **unbalanced)
    write_chats(folder / "chats.jsonl", 8)
    return folder


def line_of(files, model, more=""):
    """Returns the keys of a run in which every step has all the conversations, in four samples."""
    backend, kind = model.split()
    data = f"data=chat data.path={files}/chats.jsonl data.cache_dir={files}/cache train.seq_len=160"
    steps = "train.global_batch_size=4 train.local_batch_size=2 train.steps=3 optimizer.lr=1e-3"
    return f"hw=cpu model={files / kind} backend={backend} {data} {steps} {more}"


def start(line):
    words = shlex.split(f"{line} gpus_per_node={dist.get_world_size()}")
    last = {word.partition("=")[0]: word for word in words}
    config = api.check(api.compose(list(last.values()))).config
    engine = backend_of(config).build(config, torch.device("cpu"))
    engine.load_pretrained(pretrained_folder(config))
    return config, engine, open_loader(config, engine.data_rank)


def gather(value):
    dist.all_gather_object(everyone := [None] * dist.get_world_size(), value)
    return everyone


def train(case):
    """Takes three steps. It then answers and samples if the run generates, and writes any adapter to a folder."""
    line, to = case
    config, engine, loader = start(line)
    frozen = {name: whole(each).clone() for name, each in engine.weights().items() if not is_adapter(name)}
    steps = [engine.step(batches := loader.next_step()) for _ in range(3)]
    found = {"loss": [each.loss for each in steps], "grad_norm": [each.grad_norm for each in steps]}
    found |= {
        "trained_tokens": batches[0].step.trained_tokens,
        "after": engine.evaluate(batches),
        "facts": engine.facts,
    }
    if config.generate.every:
        ranks = SimpleNamespace(rank=dist.get_rank(), size=config.world_size, gather=gather, progress=lambda *_: None)
        found["answers"] = [answer.text for answer in engine.generate_samples(config.folder, ranks).answers]
        requests = [SampleRequest(TOKENS, seed=0, max_tokens=4, temperature=1.0)]
        found["completions"] = engine.sample([] if ranks.rank else requests)
    if config.lora.rank:
        weights = {name: whole(each) for name, each in engine.weights().items()}
        held = [each for part in engine._parts for each in part.parameters() if not each.requires_grad]
        found["frozen_bytes"] = sum(local_shard(each).nbytes for each in held)
        found["frozen_types"] = sorted({str(each.dtype) for each in frozen.values()})
        found["stayed_frozen"] = {torch.equal(each, weights[name]) for name, each in frozen.items()} == {True}
        found["has_state_for_adapters_alone"] = set(map(is_adapter, engine.optimizer_state())) == {True}
        rename = backend_of(config).exporter(config).adapter_to_hugging_face
        if to and not dist.get_rank():
            adapter = dict(rename({name: each for name, each in weights.items() if is_adapter(name)}))
            write_adapter(config, adapter, SimpleNamespace(source=config.checkpoint.init_from, revision=None), Path(to))
    return found


def lora(files, model, more=""):
    prompts = ",".join(f'"{each}"' for each in PROMPTS)
    answering = f"generate.every=3 generate.max_tokens=12 generate.batch_size=2 'generate.prompt=[{prompts}]'"
    return line_of(files, model, f"lora.rank=4 lora.alpha=12 optimizer.lr=1e-2 {answering} {more}")


@pytest.fixture(scope="module")
def runs(files):
    by_size = {1: {}, 2: {}}
    for model in MODELS:
        by_size[1][model] = line_of(files, model), None
        by_size[1][f"{model} lora"] = lora(files, model), str(files / f"adapter {model}")
    for backend in ("torchtitan", "transformers"):
        model = f"{backend} llama"
        for name, (size, more) in (LAYOUTS | (OF_TORCHTITAN if backend == "torchtitan" else {})).items():
            by_size[size][f"{model} {name}"] = line_of(files, model, more), None
        by_size[1][f"{model} leaking"] = line_of(files, model, "data.isolate_documents=false"), None
        by_size[1][f"{model} lora bf16"] = lora(files, model, "precision=bf16"), None
        for name in ("fsdp", "ddp"):
            by_size[2][f"{model} lora {name}"] = lora(files, model, f"{LAYOUTS[name][1]} {SHARDED}"), None
        by_size[1][f"{model} lora fp8"] = lora(files, model, FP8), None
        for name, more in {"whole": "train.keep_gathered=true", "sharded": SHARDED}.items():
            by_size[2][f"{model} lora fp8 {name}"] = lora(files, model, f"{FP8} {more}"), None
        by_size[2][f"{model} lora fsdp bf16"] = lora(files, model, "precision=bf16"), None
    for model in ("torchtitan deepseek_v3", "transformers gpt2"):
        by_size[1][f"{model} lora fp8"] = lora(files, model, "precision=fp8_rowwise"), None
    by_size[2]["torchtitan qwen3 tp"] = line_of(files, "torchtitan qwen3", "parallelism.tp=2"), None
    by_size[2]["torchtitan deepseek_v3 ep"] = line_of(files, "torchtitan deepseek_v3", "parallelism.ep=2"), None
    balanced = f"{LAYOUTS['unpacked'][1]} +backend.overrides.router_aux_loss_coef=0.1"
    for length in (160, 256):
        by_size[1][f"padded to {length}"] = (
            line_of(files, "transformers mixtral", f"{balanced} train.seq_len={length}"),
            None,
        )
    sampling = {"alone": (1, "generate.batch_size=1"), "on two ranks": (2, ""), "otherwise": (1, "seed=1")}
    for name, (size, more) in sampling.items():
        by_size[size][f"sampled {name}"] = lora(files, "torchtitan llama", f"generate.temperature=1 {more}"), None
    by_size[1]["mamba"] = line_of(files, "transformers mamba", "train.global_batch_size=8"), None
    found = {
        size: on_ranks(size, train, cases, preload="torchtitan transformers peft") for size, cases in by_size.items()
    }
    return lambda name: found[2 if name in by_size[2] else 1][name]


def one_by_one(model, files):
    """Returns the mean loss over the trained tokens, its gradient's norm, and the number of those tokens."""
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(files / "llama"), 0, 0
    for record in read_lines(files / "chats.jsonl"):
        ids, mask = map(torch.tensor, marked_by_transformers(tokenizer, "chatml", record["messages"]))
        loss = model(input_ids=ids[None], labels=ids.masked_fill(mask == 0, -100)[None], use_cache=False).loss
        total, count = total + loss * mask.sum(), count + int(mask.sum())
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = (
        torch.autograd.grad(total / count, trained, allow_unused=True, materialize_grads=True)
        if trained
        else [total * 0]
    )
    return (total / count).item(), torch.cat([each.flatten() for each in gradients]).double().norm().item(), count


def answers_of(model, files):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "llama")
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        stops = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<end>"])
        tokens = model.generate(inputs["input_ids"], max_new_tokens=12, do_sample=False, eos_token_id=stops)
        yield tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("model", MODELS)
def test_packed_conversations_have_the_loss_and_gradient_of_the_same_ones_one_by_one(runs, files, model):
    run = runs(model)
    expected = one_by_one(load(files / model.split()[1]), files)
    assert (run["loss"][0], run["grad_norm"][0], run["trained_tokens"]) == pytest.approx(expected, rel=1e-4)
    assert model.startswith("torchtitan") or run["facts"]["self_check"]["passed"]


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_conversations_that_see_each_other_would_be_noticed(runs, backend):
    assert runs(f"{backend} llama leaking")["grad_norm"][0] != pytest.approx(
        runs(f"{backend} llama")["grad_norm"][0], rel=1e-2
    )


@pytest.mark.parametrize(
    "case",
    [
        *(f"{backend} llama {name}" for backend in ("torchtitan", "transformers") for name in LAYOUTS),
        *("torchtitan llama tp", "torchtitan llama pp", "torchtitan qwen3 tp", "torchtitan deepseek_v3 ep"),
    ],
)
def test_no_layout_or_accumulation_changes_the_weighting(runs, case):
    for figure in ("loss", "grad_norm"):
        assert runs(case)[figure] == pytest.approx(runs(" ".join(case.split()[:2]))[figure], rel=1e-4)


def test_padding_does_not_count_in_the_experts_balance(runs):
    assert runs("padded to 160")["loss"] == pytest.approx(runs("padded to 256")["loss"], rel=1e-5)
    assert runs("padded to 160")["loss"][0] > runs("transformers mixtral")["loss"][0] + 0.1


def test_a_model_whose_state_runs_through_a_sample_has_a_sample_for_each_conversation(runs, files):
    assert runs("mamba")["loss"][0] == pytest.approx(one_by_one(load(files / "mamba"), files)[0], rel=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_peft_loads_the_adapter_and_has_our_loss_and_our_answers(runs, files, model):
    run, base, folder = runs(f"{model} lora"), files / model.split()[1], files / f"adapter {model}"
    assert run["loss"][0] == pytest.approx(runs(model)["loss"][0], rel=1e-5)
    assert run["after"] < run["loss"][0] - 0.1 and run["stayed_frozen"] and run["has_state_for_adapters_alone"]
    adapted = peft.PeftModel.from_pretrained(load(base), folder)
    assert one_by_one(adapted, files)[0] == pytest.approx(run["after"], rel=1e-4)
    assert list(answers_of(adapted, files)) == run["answers"]
    assert (
        sum(each.numel() for name, each in adapted.named_parameters() if is_adapter(name))
        == run["facts"]["trained_parameters"]
    )


@pytest.mark.parametrize("layout", ["", " fsdp"])
@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_sampled_tokens_come_with_the_log_probabilities_that_peft_gives_them(runs, files, backend, layout):
    ((tokens, log_probabilities, _),) = runs(f"{backend} llama lora{layout}")["completions"]
    adapted = peft.PeftModel.from_pretrained(load(files / "llama"), files / f"adapter {backend} llama")
    logits = adapted(torch.tensor([TOKENS + tokens])).logits[0, len(TOKENS) - 1 : -1]
    assert log_probabilities == pytest.approx(logits.log_softmax(-1)[range(4), tokens].tolist(), abs=1e-3)


@pytest.mark.parametrize("layout", ["fsdp", "ddp"])
@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_a_lora_on_two_ranks_trains_and_answers_as_on_one(runs, backend, layout):
    one, two = runs(f"{backend} llama lora"), runs(f"{backend} llama lora {layout}")
    assert [*two["loss"], *two["grad_norm"]] == pytest.approx([*one["loss"], *one["grad_norm"]], rel=1e-4)
    assert two["answers"] == one["answers"]


@pytest.mark.parametrize("layout", ["bf16", "fsdp bf16"])
@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_frozen_weights_are_held_in_bf16(runs, backend, layout):
    run = runs(f"{backend} llama lora {layout}")
    assert run["frozen_types"] == ["torch.bfloat16"] and run["stayed_frozen"]
    assert run["loss"] == pytest.approx(runs(f"{backend} llama lora")["loss"], rel=0.02)


@pytest.mark.parametrize(
    "model", ["torchtitan llama", "transformers llama", "torchtitan deepseek_v3", "transformers gpt2"]
)
def test_a_lora_on_fp8_weights_learns_about_as_one_on_unquantised_weights(runs, model):
    fp8, plain = runs(f"{model} lora fp8"), runs(f"{model} lora")
    assert [*fp8["loss"], fp8["after"]] == pytest.approx([*plain["loss"], plain["after"]], rel=0.02)
    assert fp8["loss"] != plain["loss"] and fp8["stayed_frozen"] and len(fp8["answers"]) == len(PROMPTS)
    assert fp8["facts"].get("parameters") == plain["facts"].get("parameters")


@pytest.mark.parametrize("backend", ["torchtitan", "transformers"])
def test_fp8_weights_are_whole_or_sharded_as_asked_and_train_alike(runs, backend):
    one, held, sharded = (runs(f"{backend} llama lora fp8{each}") for each in ("", " whole", " sharded"))
    in_blocks, others = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96), 64 * (2 * 272 + 5)
    assert one["frozen_bytes"] == held["frozen_bytes"] == 2 * sharded["frozen_bytes"] == in_blocks + 4 * others
    assert (held["loss"], held["answers"]) == (sharded["loss"], sharded["answers"])
    assert (held["loss"][0], held["grad_norm"][0]) == pytest.approx((one["loss"][0], one["grad_norm"][0]), rel=1e-5)
    assert held["loss"] == pytest.approx(one["loss"], rel=1e-3)  # an update's last bit may tip a rounding to FP8


def test_sampling_follows_the_seed_and_not_the_batch_or_the_ranks(runs):
    alone, shared, other = (runs(f"sampled {name}")["answers"] for name in ("alone", "on two ranks", "otherwise"))
    assert alone == shared != other
    assert alone != runs("torchtitan llama lora")["answers"]
