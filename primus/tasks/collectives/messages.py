"""Chooses the messages that the collectives benchmark times: the run's own, or a sweep of sizes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from primus.config.schema import RunConfig
from primus.costs.terms import ITEM_BYTES
from primus.errors import Refusal, did_you_mean, one_of
from primus.plugins import backend_of
from primus.reports.comparison import readable_bytes

PROGRAMS = {
    "all_reduce": "all_reduce_perf",
    "all_gather": "all_gather_perf",
    "reduce_scatter": "reduce_scatter_perf",
    "all_to_all": "alltoall_perf",
    "broadcast": "broadcast_perf",
    "send_recv": "sendrecv_perf",
}
"""Each operation, with its program in rccl-tests."""
SHARDED = ("all_gather", "reduce_scatter", "all_to_all")
"""The operations whose buffer has an equal part for each rank."""
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,6})?) *(?:([KMGT])(?:I?B)?|B)?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Message:
    op: str
    dtype: str
    elements: int
    """The length of the whole buffer: an all_gather's output, or a reduce_scatter's input."""
    ranks: int
    stride: int = 1
    """How far apart a group's ranks are. All the groups send at once, as they do in training."""
    group: str = ""
    carries: str = ""
    calls: int = 0
    """How often one training step sends it. It is 0 for a message that the run does not send."""
    overlapped: bool = False

    @property
    def bytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]

    @property
    def input_elements(self) -> int:
        return self.elements // self.ranks if self.op == "all_gather" else self.elements

    @property
    def output_elements(self) -> int:
        return self.elements // self.ranks if self.op == "reduce_scatter" else self.elements

    @property
    def in_place(self) -> bool:
        """Returns whether PyTorch's call for this operation writes its result into its input."""
        return self.op in ("all_reduce", "broadcast")

    def groups(self, world_size: int) -> list[list[int]]:
        block = self.ranks * self.stride
        starts = (base + offset for base in range(0, world_size, block) for offset in range(self.stride))
        return [list(range(start, start + block, self.stride)) for start in starts]

    def buffer_bytes(self, *, on_cpu: bool) -> int:
        """Returns the memory that one rank allocates. Gloo works on a copy of the whole buffer."""
        elements = self.input_elements + self.output_elements * (not self.in_place) + self.elements * on_cpu
        return elements * ITEM_BYTES[self.dtype]


def messages_of(config: RunConfig) -> list[Message]:
    ops, settings = _chosen_ops(config), config.collectives
    if settings.sizes is not None:
        dtype = settings.dtype or config.precision.dtype
        sizes = sorted({size for span in parse_spans(settings.sizes) for size in sizes_in(span, settings.factor)})
        swept = (of_size(op, dtype, size, config.world_size) for op in ops or PROGRAMS for size in sizes)
        return list(dict.fromkeys(swept))

    planned = planned_messages(config)
    if not planned:
        raise Refusal(f"This layout of {config.model.name} sends no messages. Add collectives.sizes=1K..1G.")
    busiest = max(planned, key=lambda each: each.bytes * each.calls)
    unsent = [op for op in ops if all(each.op != op for each in planned)]
    chosen = [each for each in planned if each.op in ops or not ops]
    return chosen + [of_size(op, busiest.dtype, busiest.bytes, config.world_size) for op in unsent]


def planned_messages(config: RunConfig) -> list[Message]:
    planned = backend_of(config).collectives(config)
    return [
        replace(Message(**vars(each)), elements=_whole_shards(each.op, each.elements, each.ranks)) for each in planned
    ]


def of_size(op: str, dtype: str, size: int, ranks: int) -> Message:
    return Message(op, dtype, _whole_shards(op, size // ITEM_BYTES[dtype], ranks), ranks)


def op_named(word: str, key: str) -> str:
    """Returns the operation that a word names, in any usual form: `AllReduce`, `alltoall_perf` or `send/recv`."""
    letters = "".join(filter(str.isalpha, word.lower())).removesuffix("perf")
    for op in PROGRAMS:
        if letters == op.replace("_", ""):
            return op
    raise Refusal(f"{key} has {word!r}, which is not {one_of(PROGRAMS)}.{did_you_mean(word, PROGRAMS)}")


def _chosen_ops(config: RunConfig) -> list[str]:
    if config.collectives.ops is None:
        return []
    words = comma_separated(config.collectives.ops) or [""]
    named = (PROGRAMS if word == "all" else [op_named(word, "collectives.ops")] for word in words)
    return list(dict.fromkeys(op for ops in named for op in ops))


def _whole_shards(op: str, elements: int, ranks: int) -> int:
    """Rounds a length down to whole shards, as rccl-tests does, but never to zero."""
    unit = ranks if op in SHARDED else 1
    return max(elements // unit, 1) * unit


def comma_separated(value: str | Sequence[str]) -> list[str]:
    """Returns the items of a key that takes a list, or text with commas."""
    return [item.strip() for text in ([value] if isinstance(value, str) else value) for item in text.split(",")]


def parse_spans(value: str | Sequence[str]) -> list[tuple[int, int]]:
    """Returns the first and last size of each item. K, M and G are powers of 1024, as in rccl-tests."""
    spans = []
    for item in comma_separated(value) or [""]:
        first, dots, last = item.partition("..")
        span = _parse_size(first, item), _parse_size(last if dots else first, item)
        if span[0] > span[1]:
            raise Refusal(f"collectives.sizes={item} goes downwards. Use {last.strip()}..{first.strip()}.")
        spans.append(span)
    return spans


def sizes_in(span: tuple[int, int], factor: int) -> list[int]:
    sizes = [span[0]]
    while sizes[-1] * factor <= span[1]:
        sizes.append(sizes[-1] * factor)
    return sizes


def _parse_size(text: str, item: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    size = int(Fraction(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if size < 1:
        raise Refusal(
            f"collectives.sizes has {item!r}, which is not a size of a byte or more. "
            "Use a size such as 64M, a range such as 1K..1G, or a list of them."
        )
    return size


def too_large(config: RunConfig, messages: Sequence[Message], room: float) -> str | None:
    """Returns a message if the largest buffer does not fit in `room` bytes on each rank, and otherwise None."""
    largest = max(messages, key=lambda each: each.buffer_bytes(on_cpu=config.on_cpu))
    needed = largest.buffer_bytes(on_cpu=config.on_cpu)
    if needed <= room:
        return None
    fitting = int(room * largest.bytes / needed).bit_length() - 1
    sizes = f"1K..{readable_bytes(2**fitting).replace(' ', '').removesuffix('iB')}"
    fix = f"Use collectives.sizes={sizes}" if room > 2**20 else "Free some memory, or use fewer ranks"
    return (
        f"The {largest.op} of {readable_bytes(largest.bytes)}{largest.carries and f' ({largest.carries})'} needs "
        f"{readable_bytes(needed)} on each rank, and there is room for {readable_bytes(max(room, 0))}. {fix}."
    )
