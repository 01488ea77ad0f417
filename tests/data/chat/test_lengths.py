"""Unpacked conversations: who gets them, how they are batched by length, and that stored runs keep their samples."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from primus import api
from primus.backends.transformers import packable
from primus.config.convert import from_flat, to_flat
from primus.data.base import open_loader
from primus.data.batches import ANSWERS, IGNORED
from primus.data.chat.lengths import MAX_LENGTHS, GroupedEpoch, batch_lengths
from primus.data.order import shuffled
from primus.jobs.claim import claim_folder
from primus.plan import continuation
from primus.plan.packing import check_packing
from primus.runs.folder import RunFolder
from primus.runs.migrate import FORMAT_VERSION, upgrade_config
from tests.support.chats import write_chat_tokenizer, write_chats, write_lines
from tests.support.configs import resolved

COUNT = 103


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Returns the words for chats that each have a length of their own: 43 tokens and those of the answer."""
    root = tmp_path_factory.mktemp("chats")
    sizes = random.Random(0).sample(range(1, 200), COUNT)
    path = write_lines(root / "chats.jsonl", [{"prompt": "?", "completion": "b" * size} for size in sizes])
    tokenizer = write_chat_tokenizer(root / "tokenizer")
    return f"data=chat data.path={path} data.tokenizer={tokenizer} data.cache_dir={root} train.seq_len=256"


def sizes_in(batches):
    """Returns the length of each row up to its last label."""
    return [int(np.flatnonzero(row != IGNORED).max()) + 1 for batch in batches for row in batch.labels]


def config_only(folder, **fields):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 272}
    (folder / "config.json").write_text(json.dumps(sizes | {"max_position_embeddings": 256} | fields))
    return f"model={folder} checkpoint.init_from=null"


def test_mixed_lengths_are_padded_far_less_than_to_the_longest():
    draw = random.Random(0)
    sizes = np.array([min(4096, 1 + int(400 * draw.lognormvariate(0, 0.8))) for _ in range(8000)])
    lengths, order = batch_lengths(sizes, 4096, 32), GroupedEpoch(sizes.__getitem__, len(sizes), 32, 0, "key")
    steps = sizes[[order[place] for place in range(len(sizes))]].reshape(-1, 32)
    padded = np.array(lengths)[np.searchsorted(lengths, steps.max(1))]
    assert len(lengths) <= MAX_LENGTHS and not any(each % 32 for each in lengths)
    print(1 - sizes.sum() / (32 * padded.sum()), 1 - sizes.mean() / 4096, lengths)
    assert sizes.sum() / (32 * padded.sum()) > 0.7 and sizes.mean() / 4096 < 0.15
    assert padded[0] == padded[:50].max(), "the first step finds out whether the memory is enough"
    assert abs(np.corrcoef(padded[:-1], padded[1:])[0, 1]) < 0.2, "a step's length says nothing about the next one's"


def test_each_epoch_has_every_conversation_once_in_steps_of_one_length_with_true_counts(chats):
    loader = open_loader(resolved(f"{chats} backend=transformers data.pack=false train.local_batch_size=4"), 0)
    batches = [batch for _ in range(COUNT) for batch in loader.next_step()]
    sizes = sizes_in(batches)
    assert list(Counter(sizes).values()) == [4] * COUNT and len(set(sizes[:100])) == 100
    assert [batch.step.tokens for batch in batches] == [sum(sizes_in([batch])) for batch in batches]
    assert batches[-1].step.tokens_so_far == sum(sizes)
    for epoch in (batches[:25], batches[26:51]):  # the second epoch starts within a step
        assert sum(sizes_in(epoch)) / sum(batch.inputs.size for batch in epoch) > 0.8 > np.mean(sizes) / 256 + 0.2


def test_a_step_has_the_same_conversations_on_any_layout_and_ranks_share_each_length(chats):
    line = f"{chats} backend=transformers data.pack=false train.global_batch_size=8"
    alone, ranks = open_loader(resolved(line), 0), resolved(f"{line} gpus_per_node=2 train.local_batch_size=2")
    for _ in range(11):
        alone.next_step()
    loaders = [open_loader(ranks, rank) for rank in range(2)]
    for loader in loaders:
        loader.seek(json.loads(json.dumps(alone.position())))
    for _ in range(4):  # past the epoch's end
        first, second = (loader.next_step() for loader in loaders)
        assert sorted(sizes_in(first + second)) == sorted(sizes_in(alone.next_step()))
        assert [each.inputs.shape for each in first] == [each.inputs.shape for each in second]


def test_a_run_from_before_batching_by_length_keeps_its_order_and_its_padding(chats):
    line = f"{chats} backend=transformers data.pack=false train.local_batch_size=4"
    stored = {key: value for key, value in to_flat(resolved(line)).items() if key != "data.group_by_length"}
    (batch,) = open_loader(from_flat(upgrade_config(stored, FORMAT_VERSION, ())), 0).next_step()
    as_in_the_file = random.Random(0).sample(range(1, 200), COUNT)
    assert batch.inputs.shape == (4, 256)
    assert (batch.labels != IGNORED).sum(1).tolist() == [
        as_in_the_file[shuffled(place, COUNT, (0, 0))] + 1 for place in range(4)
    ]


@pytest.mark.parametrize(("backend", "length"), [("torchtitan", 128), ("transformers", 64)])
def test_an_unpacked_pair_has_a_row_for_each_answer(chats, tmp_path, backend, length):
    pairs = f"data=preference data.path={write_chats(tmp_path / 'pairs.jsonl', 4, pairs=True)} data.pack=false"
    (batch,) = open_loader(resolved(f"{chats} {pairs} backend={backend} train.local_batch_size=2"), 0).next_step()
    assert (batch.inputs.shape, batch.positions) == ((4, length), None)
    assert batch.extras[ANSWERS][:, 0].tolist() == [0, 1, 2, 3]
    assert (batch.inputs[0, :40] == batch.inputs[1, :40]).all()


OWN_CODE = {"model_type": "llama", "auto_map": {"AutoModelForCausalLM": "own.Model"}}


@pytest.mark.parametrize(("fields", "more"), [({"model_type": "rwkv"}, ""), (OWN_CODE, "model.trust_remote_code=true")])
def test_a_model_that_may_mix_documents_is_not_packed_and_the_plan_says_so(chats, tmp_path, fields, more):
    line = f"{config_only(tmp_path, **fields)} {chats} hw=cpu {more}"
    plan = api.plan(line.split())
    assert (plan.config.data.pack, plan.config.data.group_by_length) == (False, True)
    assert any("Each conversation gets a sample of its own, batched by length" in note for note in plan.notes)
    assert api.plan(f"{line} data.isolate_documents=false".split()).config.data.pack
    with pytest.raises(api.Refusal, match=r"cannot keep packed conversations apart: .* Use data.pack=false"):
        api.plan(f"{line} data.pack=true".split())
    with pytest.raises(api.Refusal, match=r"Leave out data.isolate_documents"):
        api.plan(f"{line} data=text data.isolate_documents=true".split())


def test_a_run_that_has_trained_packed_goes_on_packed_though_a_new_one_would_not(chats, tmp_path, monkeypatch):
    line = f"{config_only(tmp_path, model_type='rwkv')} {chats} hw=cpu run.dir={tmp_path / 'run'}"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(packable, "why_not_kept_apart", lambda _: None)
        earlier = api.check(api.compose(line.split()))
    claim_folder(earlier)[1].close()
    assert not api.check(api.compose(line.split())).config.data.pack, "without a checkpoint, it starts again"
    monkeypatch.setattr(RunFolder, "saved_steps", lambda _: [1])
    monkeypatch.setattr(continuation, "trained_config", lambda _: earlier.config)
    assert continuation.continue_run(api.compose(line.split()))[0].config.data.pack
    assert check_packing(earlier.config, has_trained_packed=True) == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("backend=transformers data.group_by_length=true", "is for unpacked conversations"),
        ("data.pack=false data.group_by_length=true", "pads every batch to train.seq_len"),
        ("data=text data.group_by_length=true", "has no effect with data=text"),
        ("data=preference data.pack=false train.seq_len=255", "must be a multiple of 2. Use train.seq_len=254"),
    ],
)
def test_what_would_be_ignored_is_refused(chats, line, message):
    with pytest.raises(api.Refusal, match=message):
        resolved(f"{chats} {line} dry_run=true")
