"""Whole models with windows, chunks, sinks and caps, against the library's eager attention on each document alone."""

import functools

import numpy as np
import pytest
import torch
import transformers.masking_utils as library
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from primus import api
from primus.backends.transformers.blocks import prepare_blocks
from primus.backends.transformers.causal_lm import CausalLM
from primus.backends.transformers.documents import Documents
from primus.backends.transformers.masks import masks_within_documents
from primus.backends.transformers.model import build_model, empty_model
from primus.backends.transformers.weights import allocate
from primus.config.convert import updated
from primus.data.batches import Batch
from primus.errors import Refusal
from primus.kernels.attention_band import Band
from primus.kernels.catalog import candidates
from primus.kernels.checks import randomise
from primus.kernels.comparison import relative_error
from primus.training.tensors import plain_name
from tests.support.families import WINDOW, write_family

pytestmark = pytest.mark.slow
CPU, TOKENS = torch.device("cpu"), 43  # no other size of these models is 43
FIELDS = {"gemma2": {"attn_logit_softcapping": 0.5}}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp(name), name, **FIELDS.get(name, {})))


def config_of(folder, line="hw=cpu"):
    return api.check(api.compose(f"model={folder} gpus_per_node=1 train.seq_len={TOKENS} {line}".split())).config


def models_of(folder, **changes):
    """Returns a model with random weights in plain transformers, and the same as a run builds it."""
    config = updated(config_of(folder), {"data.isolate_documents": True, **changes})
    torch.manual_seed(0)
    plain, ours = build_model(config, attention="eager", experts="eager"), empty_model(config)
    randomise(plain)
    allocate(ours, CPU)
    ours.load_state_dict(plain.state_dict())
    prepare_blocks(ours, config)
    return plain, CausalLM(ours, config)


def batch_of(*samples):
    inputs, labels = np.random.default_rng(0).integers(100, size=(2, len(samples), TOKENS))
    positions = np.array([[place for length in sample for place in range(length)] for sample in samples])
    return Batch(inputs, labels, positions=positions)


def with_gradient(model, loss):
    model.zero_grad()
    loss.backward()
    weights = sorted((plain_name(name), each) for name, each in model.named_parameters() if each.grad is not None)
    return loss.detach(), torch.cat([each.grad.flatten() for _, each in weights])


def together(ours, batch):
    inputs, labels = torch.from_numpy(batch.inputs), torch.from_numpy(batch.labels)
    return with_gradient(ours, ours(inputs, labels, Documents.of(batch, CPU)).cross_entropy)


def error_on(batch, plain, ours):
    starts = np.flatnonzero(batch.positions == 0)[1:].tolist()
    documents = torch.from_numpy(batch.inputs).flatten().tensor_split(starts)
    logits = torch.cat([plain(input_ids=each[None], use_cache=False).logits[0] for each in documents])
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch.labels).flatten(), reduction="sum")
    return max(map(relative_error, together(ours, batch), with_gradient(plain, loss)))


class Operators(TorchDispatchMode):
    """Notes the operators that run, and whether any of their results has a value for each pair of tokens."""

    def __init__(self):
        super().__init__()
        self.names, self.squares = [], set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.names.append(str(operator))
        if any(isinstance(each, torch.Tensor) and each.shape.count(TOKENS) > 1 for each in tree_leaves(result)):
            self.squares.add(str(operator))
        return result


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "gemma4", "llama4"])
def test_packed_documents_train_as_they_would_alone_with_no_mask_and_no_attention_computed_twice(folder_of, name):
    plain, ours = models_of(folder_of(name), **{"train.activation_checkpoint": "attention"})
    batch = batch_of([3, 30, 10], [TOKENS])
    assert error_on(batch, plain, ours) < 1e-4
    with Operators() as seen:
        together(ours, batch)
    assert not seen.squares
    forward, backward = (seen.names.count(f"primus.banded_attention{each}.default") for each in ("", "_backward"))
    assert forward == backward > 0


@pytest.mark.parametrize(
    ("name", "policy", "kinds"),
    [("gemma4", "attention", 4), pytest.param("gemma2", "full", 2, marks=pytest.mark.exhaustive)],
)
def test_each_kind_of_block_is_one_graph_whatever_the_documents(folder_of, monkeypatch, name, policy, kinds):
    graphs = []

    def note(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=note, fullgraph=True))
    changes = {"train.compile": True, "train.activation_checkpoint": policy, "train.loss": "plain"}
    plain, ours = models_of(folder_of(name), **changes)
    for batch in (batch_of([3, 30, 10], [TOKENS]), batch_of([5] * 8 + [3], [1] * TOKENS)):
        assert error_on(batch, plain, ours) < 1e-4
    assert len(graphs) == kinds


@pytest.mark.parametrize("name", ["gpt_oss", "gemma2", "gemma4"])
@torch.no_grad()
def test_padded_prompts_get_their_own_logits_from_a_cache(folder_of, name):
    plain, ours = models_of(folder_of(name))
    tokens, state = torch.randint(100, (2, 2 * WINDOW)), {}
    is_token = torch.arange(2 * WINDOW) >= torch.tensor([[0], [3]])
    for length in range(2 * WINDOW - 3, 2 * WINDOW):
        found = ours.next_logits(tokens[:, :length], is_token[:, :length], state)
        alone = [plain(input_ids=tokens[row, None, start:length]).logits[0, -1] for row, start in enumerate((0, 3))]
        assert relative_error(found, torch.stack(alone)) < 1e-4


def test_only_a_mask_of_known_pieces_becomes_a_band(folder_of):
    model = models_of(folder_of("gemma2"))[1].model
    positions = torch.from_numpy(batch_of([13, 30]).positions)

    def mask_with(**pieces):
        with masks_within_documents(model, positions):
            return library.create_sliding_window_causal_mask(
                model.config, torch.zeros(1, TOKENS, 1), None, None, **pieces
            )

    band, groups = mask_with(), torch.full((1, TOKENS), -1)
    assert (type(band), band.window) == (Band, WINDOW)
    sees = band.written_out(1, TOKENS, CPU)
    is_even = (positions % 2 == 0)[:, None, None]
    assert torch.equal(mask_with(and_mask_function=lambda _, __, query, key: key % 2 == 0), sees & is_even)
    assert mask_with(block_sequence_ids=groups.where(positions > 2, 0))[0, 0, 0, 2], "an image sees all of itself"
    assert isinstance(mask_with(block_sequence_ids=groups), Band)


def test_only_kernels_that_train_a_cap_are_tried_or_accepted(folder_of):
    line, folder = "hw=mi355x dry_run=true", folder_of("gemma2")
    assert candidates(config_of(folder, line), "attention") == ["flex", "blockwise"]
    for kernel in ("flash", "aiter", "turbo", "sdpa_flash"):
        with pytest.raises(Refusal, match=f"{kernel} cannot cap scores as .* does. Use kernels.attention=auto"):
            config_of(folder, f"{line} kernels.attention={kernel}")
