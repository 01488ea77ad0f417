"""Calls an objective's hooks on one rank, and counts what the batches that it makes really hold."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from primus.config.schema import RunConfig
from primus.data.batches import IGNORED, Batch, StepCounts
from primus.data.chat.prompts import Prompter
from primus.data.loaders.batching import own_samples, shared_out
from primus.errors import RunFailure
from primus.io.files import write_atomically
from primus.objectives import Objective
from primus.objectives.context import BatchContext
from primus.objectives.sampling import Completion, SampleRequest
from primus.plugins import objective_of, source_of
from primus.runs.checkpoints import MADE_TOKENS
from primus.runs.metrics import steps_from_end
from primus.training.engine import Engine
from primus.training.expert_load import without_padding
from primus.weights.base import REFERENCE, Base
from primus.worker.checkpoint.starting_weights import start_from_weights, starting_step, with_digests
from primus.worker.rank import Rank

_EVALUATION = 0
"""The step that seeds every evaluation's random numbers. No training step has this number."""


def prepare_objective(rank: Rank, engine: Engine) -> None:
    """Calls the objective's `prepare`. All ranks call it together, before any checkpoint is loaded."""
    objective_of(rank.config).prepare(_PrepareContext(rank, engine))
    rank.world.barrier()  # so that every rank finds what one of them has written


class MadeBatches(NamedTuple):
    """This rank's batches, and the metrics that the objective added as it made them."""

    batches: Sequence[Any]
    metrics: dict[str, float]


class BatchMaker:
    """The step between the loader and the engine. It costs nothing for an objective that takes the loader's batches."""

    def __init__(self, rank: Rank, engine: Engine) -> None:
        self._rank, self._engine, self._objective = rank, engine, objective_of(rank.config)
        self._prompter = functools.cache(lambda: Prompter(rank.config))
        self._tokens_until: dict[int, int] = {}
        """The tokens trained on up to the end of the last step whose batches were made, by that step's number."""

    def for_step(self, step: int, loaded: Sequence[Any]) -> MadeBatches:
        """Returns the batches to train on, each with the counts of the step as the objective made it."""
        if not self._objective.makes_batches:
            return MadeBatches(loaded, {})
        places = own_samples(self._rank.config, self._data_rank)
        context = _BatchContext(self._rank, self._engine, step, step, places, self._prompter)
        (batches, metrics), sizes = self._make(self._objective.make_batches, context, loaded)
        if not isinstance(batches[0], Batch):
            return MadeBatches(batches, metrics)
        self._tokens_until = {step: self._tokens_before(step) + sizes.tokens}
        span = sizes.attention_spans / max(sizes.tokens, 1)
        counts = StepCounts(sizes.tokens, sizes.trained_tokens, span, self._tokens_until[step])
        return MadeBatches([replace(batch, step=counts) for batch in batches], metrics)

    def for_evaluation(self, step: int, held_out: Sequence[Any]) -> MadeBatches:
        if type(self._objective).make_eval_batches is Objective.make_eval_batches:
            return MadeBatches(held_out, {})
        config = self._rank.config
        rows = range(len(held_out) * config.train.local_batch_size * config.parallelism.dp)
        places = [place for of_batch in shared_out(config, self._data_rank, rows) for place in of_batch]
        context = _BatchContext(self._rank, self._engine, step, _EVALUATION, places, self._prompter)
        return self._make(self._objective.make_eval_batches, context, held_out)[0]

    def position(self, step: int) -> dict[str, int]:
        """Returns the tokens trained on up to that step, for a checkpoint, if the objective made their batches."""
        return {MADE_TOKENS: self._tokens_before(step + 1)} if self._tokens_until else {}

    @property
    def _data_rank(self) -> int:
        return self._engine.data_rank

    def _make(
        self, hook: Callable[[BatchContext, Sequence[Any]], Sequence[Any]], context: _BatchContext, given: Sequence[Any]
    ) -> tuple[MadeBatches, _Sizes]:
        """Calls the hook, and returns its batches with the sizes and the metrics of all ranks together."""
        config, who = self._rank.config, f"objective={self._objective.name}"
        batches = list(hook(context, given))
        tokens = [each for each in batches if isinstance(each, Batch)]
        if problem := next(filter(None, (_malformed(config, each) for each in tokens)), None):
            raise RunFailure(f"{who} made a batch {problem}.")
        here = len(batches), sum(map(self._objective.count, batches)), _sizes(config, tokens), dict(context.values)
        by_data_rank = dict(self._rank.world.gather((self._data_rank, here)))  # model-parallel ranks count once
        lengths, counts, sizes, values = zip(*by_data_rank.values(), strict=True)
        if len(set(lengths)) > 1:
            raise RunFailure(
                f"{who} made {min(lengths)} batches on one rank and {max(lengths)} on another, which would hang. "
                "Fill up with batches whose labels are all IGNORED."
            )
        if not sum(counts):
            raise RunFailure(
                f"{who} made no batch with anything that counts at step {context.step}, so the loss has no mean. "
                "Have it keep at least one sample."
            )
        metrics = {}
        for name in dict.fromkeys(name for of_rank in values for name in of_rank):
            if pooled := [value for of_rank in values for value in of_rank.get(name, ())]:
                metrics[name] = math.fsum(pooled) / len(pooled)
        return MadeBatches(batches, metrics), _Sizes(*map(sum, zip(*sizes, strict=True)))

    def _tokens_before(self, step: int) -> int:
        """Returns the tokens trained on before that step. After a resume or a spike, `metrics.jsonl` has them."""
        if step - 1 in self._tokens_until:
            return self._tokens_until[step - 1]
        rank = self._rank
        last = rank.world.gather(next(steps_from_end(rank.folder), {}) if rank.world.rank == 0 else {})[0]
        return last["tokens"] if last.get("step") == step - 1 else rank.config.units_until(step - 1)


class _Sizes(NamedTuple):
    """Sums over some batches, without their padding."""

    tokens: int
    trained_tokens: int
    attention_spans: int
    """The sum, over the tokens, of the length of a token's document."""


def _sizes(config: RunConfig, batches: Sequence[Batch]) -> _Sizes:
    tokens = trained_tokens = spans = 0
    for batch in batches:
        is_token = without_padding(batch)
        tokens += int(is_token.sum())
        trained_tokens += int((batch.labels != IGNORED).sum())
        if batch.positions is None:
            spans += int(is_token.sum() * config.train.seq_len if config.data.pack else (is_token.sum(1) ** 2).sum())
        else:  # the first n odd numbers add up to n * n
            spans += int((2 * batch.positions + 1)[is_token].sum())
    return _Sizes(tokens, trained_tokens, spans)


def _malformed(config: RunConfig, batch: Batch) -> str | None:
    """Returns what is wrong with a batch and how to mend it, or None if the engine can take it."""
    if config.isolates_documents and batch.positions is None:
        return "without positions, and this run isolates documents. Give each token's position in its document"
    if not config.isolates_documents and batch.positions is not None:
        return "with positions, and this run does not isolate documents. Leave them out"
    sides = 2 if source_of(config).objective and not config.data.pack else 1  # an unpacked pair takes two rows
    shape = (config.train.local_batch_size * sides, config.train.seq_len // sides)
    if config.data.group_by_length and np.ndim(batch.inputs) == 2:
        shape = shape[0], min(shape[1], np.shape(batch.inputs)[1])
    for name, array in {"inputs": batch.inputs, "labels": batch.labels, "positions": batch.positions}.items():
        is_right = isinstance(array, np.ndarray) and array.shape == shape and array.dtype == np.int64
        if array is not None and not is_right:
            return f"whose {name} are not a numpy array of int64 in the shape {shape}. Pad or convert them"
    return None


class _ModelContext:
    def __init__(self, rank: Rank, engine: Engine, *, stoppable: bool) -> None:
        self._rank, self._engine = rank, engine
        self.config, self.device, self.data_rank = rank.config, rank.world.device, engine.data_rank
        self.ranks = rank.group(stoppable=stoppable)

    def infer(self, compute: Callable[[Any, Any], Tensor], batch: Any) -> Tensor:
        return self._engine.infer(compute, batch)


class _PrepareContext(_ModelContext):
    def __init__(self, rank: Rank, engine: Engine) -> None:
        super().__init__(rank, engine, stoppable=True)

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._rank.folder.saved_steps())

    def load_starting_weights(self) -> None:
        rank, settings, file = self._rank, self.config.checkpoint, self._rank.folder.reference_weights_file
        if not settings.init_from:
            return
        if began_with := rank.world.gather(Base.read(file) if self.has_checkpoint else None)[0]:
            began_with.folder(self.config, REFERENCE)  # it fails if the weights have changed since
        start_from_weights(rank, self._engine, quietly=True)
        if not began_with:
            weights = with_digests(rank, Base(settings.init_from, settings.revision, starting_step(rank), ""))
            if rank.world.rank == 0:
                file.parent.mkdir(exist_ok=True)
                write_atomically(file, weights.as_json())


class _BatchContext(_ModelContext):
    def __init__(
        self,
        rank: Rank,
        engine: Engine,
        step: int,
        seed_step: int,
        places: Sequence[int],
        prompter: Callable[[], Prompter],
    ) -> None:
        super().__init__(rank, engine, stoppable=False)  # a run stops only between steps
        self.step, self.places, self._seed_step = step, places, seed_step
        self.values = defaultdict[str, list[float]](list)
        self._draws, self._prompter = Counter[int](), prompter

    @property
    def text(self) -> Prompter:
        return self._prompter()

    def random(self, place: int) -> np.random.Generator:
        self._draws[place] += 1
        # With a spawn key, no loader's `default_rng([seed, ...])` can have the same numbers.
        key = (self._seed_step, place, self._draws[place])
        return np.random.default_rng(np.random.SeedSequence(self.config.seed, spawn_key=key))

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        max_tokens: int,
        places: Sequence[int] | None = None,
        temperature: float = 1.0,
        has_stopped: Callable[[list[int]], bool] | None = None,
    ) -> list[Completion]:
        objective, seq_len = objective_of(self.config), self.config.train.seq_len
        who, places = f"objective={objective.name}", self.places if places is None else places
        if not objective.needs_sampling:
            raise RunFailure(f"{who} samples from the model. Set needs_sampling = True in its class.")
        if len(prompts) != len(places):
            raise RunFailure(f"{who} gave {len(prompts)} prompts for {len(places)} places. Give each prompt's place.")
        if max_tokens < 1 or temperature < 0:
            raise RunFailure(f"{who} must sample with max_tokens of at least 1, and a temperature of at least 0.")
        if wrong := [len(each) for each in prompts if not 0 < len(each) <= seq_len]:
            raise RunFailure(f"{who} gave a prompt of {wrong[0]} tokens. Give from 1 to train.seq_len={seq_len}.")
        requests = [
            SampleRequest(
                prompt,
                int(self.random(place).integers(2**63)),
                min(max_tokens, seq_len + 1 - len(prompt)),
                temperature,
                has_stopped,
            )
            for prompt, place in zip(prompts, places, strict=True)
        ]
        return self._engine.sample(requests)

    def add_metric(self, name: str, values: Iterable[float]) -> None:
        numbers = [float(each) for each in values]
        if not all(map(math.isfinite, numbers)):
            who = f"objective={objective_of(self.config).name}"
            raise RunFailure(f"{who} gave the metric {name} a value that is not finite, at step {self.step}.")
        self.values[name] += numbers
