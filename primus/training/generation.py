"""Answers prompts a token at a time, with any engine that has a key-value cache."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from primus.config.schema import RunConfig
from primus.data.chat.prompts import Answer, Prompter, prompts_of
from primus.data.rank_group import RankGroup
from primus.weights.architectures import position_limit

NextLogits = Callable[[Tensor, Tensor], Tensor]
"""Takes all tokens so far and which of them are not padding, both `[prompts, tokens]`. It remembers what it saw."""


def answer_prompts(
    config: RunConfig, start: Callable[[], NextLogits], device: torch.device, share: RankGroup
) -> list[Answer]:
    """All ranks' answers, in the prompts' order. The ranks keep in step, since a forward pass may be collective."""
    prompter, prompts, size = Prompter(config), prompts_of(config), config.generate.batch_size
    encoded, mine = [prompter.encode(each) for each in prompts], dict[int, list[int]]()
    for first in range(0, len(prompts), size * share.size):
        share.progress("answering", first, len(prompts))
        numbers = range(len(prompts))[first + share.rank : first + size * share.size : share.size]
        asked = {number: encoded[number] for number in numbers or [first]}  # a rank with none repeats one
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # every step has another shape
            mine |= _decode(config, prompter, start(), asked, device)
    share.progress("answering", len(prompts), len(prompts))
    everyone = {number: tokens for own in reversed(share.gather(mine)) for number, tokens in own.items()}
    return [prompter.answer(prompt, everyone[number]) for number, prompt in enumerate(prompts)]


def positions_of(is_token: Tensor) -> Tensor:
    return (is_token.cumsum(1) - 1).clamp(min=0)


def _decode(
    config: RunConfig, prompter: Prompter, next_logits: NextLogits, asked: dict[int, list[int]], device: torch.device
) -> dict[int, list[int]]:
    """Prompts are padded on the left. Each has random numbers of its own, so its batch does not change its answer."""
    width, limit = max(map(len, asked.values())), position_limit(config.model)
    tokens = torch.tensor([[0] * (width - len(each)) + each for each in asked.values()], device=device)
    is_token = torch.tensor(
        [[at >= width - len(each) for at in range(width)] for each in asked.values()], device=device
    )
    generators = [torch.Generator().manual_seed(hash((config.seed, number)) % 2**32) for number in asked]
    room = [min(config.generate.max_tokens, (limit or 2**31) + 1 - len(each)) for each in asked.values()]
    answers, is_open = [list[int]() for _ in asked], [True] * len(asked)
    while _on_any_rank(any(is_open)):
        chosen = _choose(next_logits(tokens, is_token).float(), config.generate.temperature, generators)
        for row in itertools.compress(range(len(asked)), list(is_open)):
            answers[row].append(chosen[row])
            is_open[row] = len(answers[row]) < room[row] and not prompter.has_stopped(answers[row])
        tokens = torch.cat([tokens, tokens.new_tensor(chosen)[:, None]], 1)
        is_token = torch.cat([is_token, is_token.new_tensor(is_open)[:, None]], 1)
    return dict(zip(asked, answers, strict=True))


def _choose(logits: Tensor, temperature: float, generators: Sequence[torch.Generator]) -> list[int]:
    if not temperature:
        return logits.argmax(1).tolist()
    chances = ((logits - logits.amax(1, keepdim=True)).cpu().double() / temperature).softmax(1)
    return [int(row.multinomial(1, generator=own)) for row, own in zip(chances, generators, strict=True)]


def _on_any_rank(holds: bool) -> bool:
    dist.all_reduce(count := torch.tensor(int(holds)))
    return bool(count)
