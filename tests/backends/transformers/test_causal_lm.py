"""Decoding gives each padded prompt the logits that plain transformers gives it alone."""

import pytest
import torch

from primus import api
from primus.backends.transformers.causal_lm import CausalLM
from primus.kernels.comparison import relative_error
from tests.support.tiny_models import load, write_model

STARTS, LENGTHS = (0, 3), (6, 7, 8)


@pytest.mark.parametrize(("kind", "tokens_read"), [("qwen2", (6, 1, 1)), ("mamba", (6, 7, 8)), ("rwkv", (6, 6, 7, 8))])
@torch.no_grad()
def test_a_model_with_attention_reads_each_token_once_and_any_other_reads_them_all_again(tmp_path, kind, tokens_read):
    """RWKV's first pass shows that it keeps no cache."""
    plain, model, read = load(write_model(tmp_path, kind)), load(tmp_path), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    ours, state = CausalLM(model, api.plan([f"model={tmp_path}", "hw=cpu"]).config), {}
    tokens = torch.randint(100, (len(STARTS), LENGTHS[-1]), generator=torch.Generator().manual_seed(0))
    is_token = torch.arange(LENGTHS[-1]) >= torch.tensor(STARTS)[:, None]
    for length in LENGTHS:
        found = ours.next_logits(tokens[:, :length], is_token[:, :length], state)
        alone = [plain(tokens[row, None, start:length]).logits[0, -1] for row, start in enumerate(STARTS)]
        assert relative_error(found, torch.stack(alone)) < 1e-4
    assert tuple(read) == tokens_read
