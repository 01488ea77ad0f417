"""What the engines of language models share: the model handle that an objective sees, and generating text."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from primus.data.batches import Batch
from primus.data.rank_group import RankGroup
from primus.errors import RunFailure
from primus.objectives.sampling import Completion, SampleRequest
from primus.training.engine import Samples, StepResult
from primus.training.fp8.history import History
from primus.training.generation import NextLogits, answer_prompts, sample_completions
from primus.training.patching import replaced
from primus.training.step import TorchEngine


class ForwardPass(NamedTuple):
    """The results of one forward pass. They are functions, so that an objective pays only for what it asks for."""

    cross_entropy: Callable[[], Tensor]
    """Returns the cross-entropy, summed over the labels."""
    logits: Callable[[], Tensor] | None
    """Returns the whole logits. It is None if the fused loss never computed them."""


class LanguageEngine(TorchEngine):
    """The engine of a language model. A subclass provides the forward pass, and may provide decoding."""

    _fp8_history: History | None = None
    """The history of `precision=fp8_delayed`, which a subclass makes."""

    def step(self, batches: Sequence[Batch]) -> StepResult:
        take_step = functools.partial(super().step, batches)
        if self._fp8_history and self._fp8_history.is_empty:
            with replaced(self, accepts=lambda *_: False):  # a rejected step changes nothing
                self._fp8_history.estimate(take_step)
        return take_step()

    def optimizer_state(self) -> dict[str, Tensor]:
        return super().optimizer_state() | (self._fp8_history.state() if self._fp8_history else {})

    def resume_at(self, steps_done: int) -> None:
        super().resume_at(steps_done)
        if self._fp8_history:
            self._fp8_history.note_loaded()

    def generate_samples(self, folder: Path, ranks: RankGroup) -> Samples:
        with self._inference(), self._decoding():
            return Samples(answers=answer_prompts(self._config, self._start_decoding, self._device, ranks))

    def sample(self, requests: Sequence[SampleRequest]) -> list[Completion]:
        with self._inference(), self._decoding():
            return sample_completions(self._config, self._start_decoding, self._device, requests)

    def _before_first_pass(self, count: Tensor) -> None:
        super()._before_first_pass(count)
        if self._fp8_history:
            self._fp8_history.begin_step(self._averaged_over / count)

    def _update(self, norm: Tensor) -> None:
        super()._update(norm)
        if self._fp8_history:
            self._fp8_history.end_step()

    def _model_handle(self) -> "ModelHandle":
        return ModelHandle(self)

    @abstractmethod
    def _forward(self, batch: Batch) -> ForwardPass: ...

    def _log_probabilities(self, batch: Batch) -> Tensor:
        """Takes a forward pass, and returns each label's log-probability. That of an ignored label is 0."""
        raise self._unsupported("compute each label's log-probability")

    def _start_decoding(self) -> NextLogits:
        """Returns the function that continues one batch of prompts, with an empty key-value cache."""
        raise self._unsupported("generate text")

    def _decoding(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which the model can decode, if it must be changed for that."""
        return contextlib.nullcontext()


class ModelHandle:
    """The `LanguageModel` that an objective sees. It is dropped before the backward pass, which frees any logits."""

    def __init__(self, engine: LanguageEngine) -> None:
        self._engine = engine
        self._last: tuple[Batch, ForwardPass] | None = None

    def tensor(self, array: Any) -> Tensor:
        return self._engine.tensor(array)

    def cross_entropy(self, batch: Batch) -> Tensor:
        return self._forward(batch).cross_entropy()

    def log_probabilities(self, batch: Batch) -> Tensor:
        return self._engine._log_probabilities(batch)

    def logits(self, batch: Batch) -> Tensor:
        if (logits := self._forward(batch).logits) is None:
            raise RunFailure("train.loss=fused computes no logits. Set needs_logits = True in the objective's class.")
        return logits()

    def _forward(self, batch: Batch) -> ForwardPass:
        """Returns the batch's forward pass, which consecutive calls with the same batch share."""
        if self._last is None or self._last[0] is not batch:
            self._last = batch, self._engine._forward(batch)
        return self._last[1]
