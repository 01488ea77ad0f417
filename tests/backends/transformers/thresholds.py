"""Trains models whose samples pass a window or a threshold, beside transformers on each document alone.

The tests of AMD's image run it as a program, since these models differ between releases of transformers.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from primus import api
from primus.data.batches import IGNORED, Batch
from primus.plugins import backend_of
from primus.weights.source import pretrained_folder
from tests.support.chats import write_chat_model
from tests.support.tiny_models import LATENT, load

LIMIT, TOKENS = 24, 96
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "head_dim": 16}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
_LENGTH = {"original_max_position_embeddings": LIMIT}
MODELS = {
    "afmoe": _EXPERTS | {"num_experts": 4, "sliding_window": LIMIT, "global_attn_every_n_layers": 2},
    "glm_moe_dsa": LATENT | {"index_topk": LIMIT, "index_n_heads": 32, "index_head_dim": 16},
    "phi3": _LENGTH | {"rope_parameters": _LONGROPE | _LENGTH | {"rope_theta": 1e4}},
    "llama4_text": _EXPERTS
    | {"num_local_experts": 4, "intermediate_size_mlp": 96, "no_rope_layers": [1, 0], "attn_scale": 1.0}
    | {"floor_scale": LIMIT, "attention_chunk_size": LIMIT, "router_aux_loss_coef": 0.0},
    "llama": {"max_position_embeddings": LIMIT, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
}
# The documents' lengths, in each sample of each pass. The first pass has none over the limit.
PACKED, PADDED = [[[20, 9, 22], [11]], [[7, 60, 13], [40, 30]]], [[[20], [11]], [[60], [13]]]


def chats_line(folder, kind, **fields):
    folder = Path(folder)
    write_chat_model(folder / kind, kind, **MODELS.get(kind, {}) | fields)
    (folder / "chats.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"}) + "\n")
    data = f"data=chat data.path={folder}/chats.jsonl data.cache_dir={folder}/cache"
    return f"model={folder / kind} {data} train.seq_len={TOKENS} train.local_batch_size=2"


def engine_of(line):
    config = api.check(api.compose(f"backend=transformers hw=cpu gpus_per_node=1 {line}".split())).config
    engine = backend_of(config).build(config, torch.device("cpu"))
    engine.load_pretrained(pretrained_folder(config))
    return engine


def step_and_library(folder, kind, is_packed, more=""):
    """Returns a step's loss and gradient norm, and those that transformers gives."""
    engine = engine_of(f"{chats_line(folder, kind)} data.pack={is_packed} {more}")
    batches, random, summed, gradients = [], np.random.default_rng(0), 0, []
    for samples in PACKED if is_packed else PADDED:
        inputs, labels = random.integers(256, size=(2, 2, TOKENS))
        positions = np.array([[at for size in (*each, TOKENS - sum(each)) for at in range(size)] for each in samples])
        for row, lengths in enumerate(samples):
            labels[row, sum(lengths) :] = IGNORED
            for end, length in zip(np.cumsum(lengths), lengths, strict=True):
                model, own = load(Path(folder, kind)), slice(end - length, end)  # anew, for a dynamic rotary table
                logits = model(torch.from_numpy(inputs[None, row, own]), use_cache=False).logits[0]
                loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[row, own]), reduction="sum")
                weights = [each for each in model.parameters() if each.requires_grad]
                parts = torch.autograd.grad(loss, weights, materialize_grads=True)
                summed, gradients = summed + loss.item(), [*gradients, torch.cat([each.flatten() for each in parts])]
        batches.append(Batch(inputs, labels, positions=positions if is_packed else None))
    step, count = engine.step(batches), sum(int((each.labels != IGNORED).sum()) for each in batches)
    library = [summed / count, sum(gradients).norm().item() / count]
    return {"ours": [step.loss, step.grad_norm], "library": library, "passed": engine.facts["self_check"]["passed"]}


CASES = [*((kind, True) for kind in MODELS), ("phi3", False), ("glm_moe_dsa", False)]

if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(json.dumps([step_and_library(sys.argv[1], *case) for case in CASES]))
