"""Sizes in bytes, as people type them and read them."""

import re
from collections.abc import Sequence
from fractions import Fraction

from primus.errors import Refusal

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,6})?) *(?:([KMGT])(?:I?B)?|B)?", re.IGNORECASE | re.ASCII)
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def comma_separated(value: str | Sequence[str]) -> list[str]:
    """The items of a key that takes a list, or text with commas."""
    return [item.strip() for text in ([value] if isinstance(value, str) else value) for item in text.split(",")]


def parse_spans(value: str | Sequence[str]) -> list[tuple[int, int]]:
    """The first and last size of each item. K, M and G are powers of 1024, as in rccl-tests."""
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


def readable_bytes(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"


def _parse_size(text: str, item: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    size = int(Fraction(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) if match else 0
    if size < 1:
        raise Refusal(
            f"collectives.sizes has {item!r}, which is not a size of a byte or more. "
            "Use a size such as 64M, a range such as 1K..1G, or a list of them."
        )
    return size
