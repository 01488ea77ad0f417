"""Samples from a language model a token at a time, with any engine that has a key-value cache."""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from primus.config.schema import RunConfig
from primus.data.chat.prompts import Answer, Prompter, prompts_of
from primus.data.rank_group import RankGroup
from primus.objectives.sampling import Completion, SampleRequest
from primus.weights.architectures import position_limit

NextLogits = Callable[[Tensor, Tensor], Tensor]
"""A function that returns the next token's logits for each row, and caches the tokens that it has seen.

It takes all tokens so far, and a mask that is False for padding. Both are `[prompts, tokens]`.
"""
_FILLER = SampleRequest([0], seed=0, max_tokens=1, temperature=0)
"""What a rank decodes while only other ranks have prompts left, since a forward pass may be collective."""


def answer_prompts(
    config: RunConfig, start: Callable[[], NextLogits], device: torch.device, ranks: RankGroup
) -> list[Answer]:
    """Divides the run's prompts among the ranks, and returns all ranks' answers in the order of the prompts."""
    prompter, prompts, settings = Prompter(config), prompts_of(config), config.generate
    requests = [
        SampleRequest(
            prompter.encode(prompt),
            hash((config.seed, number)) % 2**32,
            settings.max_tokens,
            settings.temperature,
            prompter.has_stopped,
        )
        for number, prompt in enumerate(prompts)
    ]
    per_round, answered_here = settings.batch_size * ranks.size, dict[int, list[int]]()
    for first in range(0, len(prompts), per_round):
        ranks.progress("answering", first, len(prompts))
        numbers = range(len(prompts))[first + ranks.rank : first + per_round : ranks.size]
        completions = sample_completions(config, start, device, [requests[number] for number in numbers])
        answered_here |= {number: each.tokens for number, each in zip(numbers, completions, strict=True)}
    ranks.progress("answering", len(prompts), len(prompts))
    answered = {number: tokens for of_rank in ranks.gather(answered_here) for number, tokens in of_rank.items()}
    return [prompter.answer(prompt, answered[number]) for number, prompt in enumerate(prompts)]


def sample_completions(
    config: RunConfig, start: Callable[[], NextLogits], device: torch.device, requests: Sequence[SampleRequest]
) -> list[Completion]:
    """Continues this rank's prompts, `generate.batch_size` at a time. `start` begins a batch with an empty cache.

    All ranks call it together, each with any number of requests. It leaves torch's global random state alone.
    """
    completions: list[Completion] = []
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # every forward pass has another shape
        while _on_any_rank(len(completions) < len(requests)):
            batch = requests[len(completions) : len(completions) + config.generate.batch_size]
            completions += _decode(config, start(), batch or [_FILLER], device)[: len(batch)]
    return completions


def positions_of(is_token: Tensor) -> Tensor:
    """Returns each token's position in its row, not counting padding."""
    return (is_token.cumsum(1) - 1).clamp(min=0)


def _decode(
    config: RunConfig, next_logits: NextLogits, requests: Sequence[SampleRequest], device: torch.device
) -> list[Completion]:
    """Decodes one batch, padded on the left, until every row on every rank has ended."""
    prompts = [list(map(int, each.prompt)) for each in requests]
    width, limit = max(map(len, prompts)), position_limit(config.model) or 2**31
    tokens = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=device)
    is_token = torch.tensor([[at >= width - len(each) for at in range(width)] for each in prompts], device=device)
    generators = [torch.Generator().manual_seed(each.seed) for each in requests]
    room = [min(each.max_tokens, limit + 1 - len(each.prompt)) for each in requests]
    completions, is_open = [Completion([], [], "length") for _ in requests], [True] * len(requests)
    while _on_any_rank(any(is_open)):
        chosen, log_probabilities = _choose(next_logits(tokens, is_token).float(), requests, generators)
        for row in itertools.compress(range(len(requests)), list(is_open)):
            completion, has_stopped = completions[row], requests[row].has_stopped
            completion.tokens.append(chosen[row])
            completion.log_probabilities.append(log_probabilities[row])
            if has_stopped and has_stopped(completion.tokens):
                completions[row] = completion._replace(finish_reason="stop")
            is_open[row] = len(completion.tokens) < room[row] and completions[row].finish_reason != "stop"
        tokens = torch.cat([tokens, tokens.new_tensor(chosen)[:, None]], 1)
        is_token = torch.cat([is_token, is_token.new_tensor(is_open)[:, None]], 1)
    return completions


def _choose(
    logits: Tensor, requests: Sequence[SampleRequest], generators: Sequence[torch.Generator]
) -> tuple[list[int], list[float]]:
    """Returns each row's next token, and that token's log-probability."""
    if not any(each.temperature for each in requests):  # the logits then need not leave the device
        return logits.argmax(1).tolist(), (logits.amax(1) - logits.logsumexp(1)).tolist()
    temperatures = torch.tensor([[each.temperature or 1] for each in requests], dtype=torch.float64)
    chances = ((logits - logits.amax(1, keepdim=True)).cpu().double() / temperatures).softmax(1)
    chosen = [
        int(row.multinomial(1, generator=generator) if request.temperature else row.argmax())
        for row, request, generator in zip(chances, requests, generators, strict=True)
    ]
    return chosen, chances[torch.arange(len(chosen)), chosen].log().tolist()


def _on_any_rank(holds: bool) -> bool:
    dist.all_reduce(count := torch.tensor(int(holds)))
    return bool(count)
