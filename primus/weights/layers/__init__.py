"""Describes a language model as a list of layers, each with its token mixer and its feed-forward parts.

`shapes` builds the parts from a `config.json`. `known` and `variants` say which parts each architecture has.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Linear(NamedTuple):
    """A matrix that each token is multiplied by, as transformers holds it. Projections that it joins are one."""

    rows: int
    """The number of outputs."""
    columns: int
    """The number of inputs."""
    has_bias: bool = False
    takes_adapter: bool = True
    """Whether a LoRA can train an adapter on it."""

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True, kw_only=True)
class Part:
    linears: tuple[Linear, ...]
    """The part's linear layers, in the order in which they are used. The last one writes to the residual stream."""
    others: int = 0
    """The number of its other parameters: those of norms, convolutions, routers and sinks."""

    @property
    def parameters(self) -> int:
        return _parameters(self.linears) + self.others


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    heads: int
    kv_heads: int
    key: int
    """The size of a query or key head."""
    value: int
    """The size of a value head."""
    normed: int = 0
    """The values of each token that pass through its own norms: those of queries and keys, or of latents."""
    window: int | None = None
    """The most tokens that a token attends to, if it has a sliding window or chunks."""
    selects: int | None = None
    """The most tokens that an indexer selects for a token."""
    index_heads: int = 0
    """The number of heads of its own indexer."""
    index_size: int = 0
    is_latent: bool = False
    is_gated: bool = False
    shares_keys: bool = False
    """Whether it reads an earlier layer's keys and values."""
    has_sinks: bool = False
    caps_scores: bool = False

    def flops(self, span: float) -> float:
        """Returns a token's FLOPs in samples of `span` tokens, with no discount for causality.

        An indexer scores every pair of tokens, and has no backward pass.
        """
        attended = min(span, self.window or span, self.selects or span)
        return 6 * self.heads * (self.key + self.value) * attended + 2 * self.index_heads * self.index_size * span


@dataclass(frozen=True, kw_only=True)
class Recurrence(Part):
    """A short convolution over the tokens, and after it a scan unless its kind is `convolution`."""

    kind: Literal["delta_rule", "mamba", "convolution"]
    channels: int
    """The number of channels that are convolved."""
    heads: int = 0
    key: int = 0
    """The rows of a head's state: the size of a key, or of Mamba's B and C."""
    value: int = 0
    """The columns of a head's state."""

    def flops(self, span: float) -> float:
        """Returns a token's FLOPs in the scan, which writes and reads its state. The delta rule reads it twice."""
        return 6 * (3 if self.kind == "delta_rule" else 2) * self.heads * self.key * self.value


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    """A feed-forward network that every token passes through, such as a shared expert."""

    hidden: int
    is_gated: bool = True


@dataclass(frozen=True, kw_only=True)
class Experts(Part):
    """Routed experts. `linears` are any projections into and out of their narrower input, and `others` the router."""

    count: int
    top_k: int
    matrices: tuple[Linear, Linear]
    """One expert's two matrices. In a gated expert, the first is the gate and the up projection together."""
    routes_in_float32: bool = False
    """Whether the router works on a float32 copy of its input."""
    norms: int = 0
    """The number of further norms around them, as in Gemma 4. Their parameters are among `others`."""

    @property
    def width(self) -> int:
        """Returns the size of the rows that are sent to the experts."""
        return self.matrices[0].columns

    @property
    def hidden(self) -> int:
        return self.matrices[1].columns

    @property
    def each(self) -> int:
        """Returns the parameters of one expert."""
        return _parameters(self.matrices)

    @property
    def parameters(self) -> int:
        return super().parameters + self.count * self.each


@dataclass(frozen=True)
class Layer:
    """One block of a model. Nemotron-H's have either a mixer or a feed-forward part, and all others have both."""

    mixer: Attention | Recurrence | None = None
    mlps: tuple[Mlp, ...] = ()
    experts: Experts | None = None
    norms: int = 2
    """The number of its norms that are as wide as the residual stream."""
    norm_size: int = 0
    """The parameters of each of those norms."""
    unexplained: int = 0
    """How many more parameters an unknown architecture's files hold for the layer than its parts have."""

    def __hash__(self) -> int:
        return self.parameters  # the planner counts kinds of layer thousands of times, and this is cached

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(part for part in (self.mixer, *self.mlps, self.experts) if part)

    @functools.cached_property
    def linears(self) -> tuple[Linear, ...]:
        """Returns all its linear layers, except routers and routed experts."""
        return tuple(each for part in self.parts for each in part.linears)

    @property
    def attention_linears(self) -> tuple[Linear, ...]:
        """Returns the linear layers of its attention. transformers counts the delta rule as linear attention."""
        is_other = isinstance(self.mixer, Recurrence) and self.mixer.kind != "delta_rule"
        return self.mixer.linears if self.mixer and not is_other else ()

    @functools.cached_property
    def parameters(self) -> int:
        return sum(part.parameters for part in self.parts) + self.norms * self.norm_size + self.unexplained

    @property
    def routed(self) -> int:
        """Returns the parameters of its routed experts."""
        return self.experts.count * self.experts.each if self.experts else 0

    @property
    def idle(self) -> int:
        """Returns the parameters of the experts that a token is not sent to."""
        return max(0, self.experts.count - self.experts.top_k) * self.experts.each if self.experts else 0


@dataclass(frozen=True)
class Network:
    """A whole language model, without any vision or audio tower."""

    layers: tuple[Layer, ...]
    looked_up: int
    """The parameters of the tables that rows are only read from. A tied embedding is part of `multiplied`."""
    multiplied: int
    """The other parameters outside the layers, above all the output layer's."""
    per_layer_input: int = 0
    """The size of the embedding that each layer has of its own, as in Gemma 4."""

    @functools.cached_property
    def kinds(self) -> Counter[Layer]:
        """Returns each different layer with the number of such layers, in the order in which they first occur."""
        return Counter(self.layers)

    @property
    def outer(self) -> int:
        """Returns the parameters outside the layers."""
        return self.looked_up + self.multiplied

    @functools.cached_property
    def in_layers(self) -> int:
        return sum(count * layer.parameters for layer, count in self.kinds.items())

    @functools.cached_property
    def routed(self) -> int:
        """Returns the parameters of all routed experts."""
        return sum(count * layer.routed for layer, count in self.kinds.items())

    @property
    def parameters(self) -> int:
        return self.outer + self.in_layers

    @property
    def active(self) -> int:
        """Returns the parameters that each token is multiplied by."""
        return self.multiplied + sum(
            count * max(0, layer.parameters - layer.idle) for layer, count in self.kinds.items()
        )

    @functools.cached_property
    def expert_layers(self) -> int:
        return sum(count for layer, count in self.kinds.items() if layer.experts)

    @property
    def mixers(self) -> list[Attention | Recurrence]:
        """Returns the different token mixers."""
        return list(dict.fromkeys(layer.mixer for layer in self.kinds if layer.mixer))

    def mixing_flops(self, span: float) -> float:
        """Returns a token's FLOPs in attention and scans, forward and backward, in samples of `span` tokens."""
        return sum(count * layer.mixer.flops(span) for layer, count in self.kinds.items() if layer.mixer)


def _parameters(linears: tuple[Linear, ...]) -> int:
    return sum(each.size + each.rows * each.has_bias for each in linears)
