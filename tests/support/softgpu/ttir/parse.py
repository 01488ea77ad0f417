"""Reads the text of Triton's IR into operations, each with its operands and its nested regions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_OPERATION = re.compile(r'(?:(?P<results>%[^=]*) = )?"?(?P<name>\w+\.[\w.]+)"?(?P<rest>.*)')
_LOCATION = re.compile(r" loc\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
_TYPE = re.compile(r"(?:tensor<((?:\d+x)+)|\b)(?:!tt\.ptr<)?(i\d+|bf16|f\d+\w*)\b")
_DTYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


@dataclass(frozen=True)
class Type:
    shape: tuple[int, ...]
    dtype: np.dtype
    """For a pointer, this is the type that it points to."""


@dataclass
class Block:
    label: str = ""
    arguments: list[str] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


Region = list[Block]


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str
    """All that follows the name, other than regions."""
    regions: list[Region] = field(default_factory=list)

    @property
    def types(self) -> list[Type]:
        """Returns the types after the last colon. The last is that of the result, if the operation states one."""
        return types_in(self.text.rpartition(" : ")[2])

    def attribute(self, name: str) -> str | None:
        found = re.search(rf'\b{name} = "?([\w.-]+)', self.text)
        return found[1] if found else None

    def integer(self, name: str) -> int:
        return int(self.attribute(name) or 0)

    def walk(self) -> Iterator["Operation"]:
        """Yields it, and then every operation within it."""
        yield self
        for block in (block for region in self.regions for block in region):
            for operation in block.operations:
                yield from operation.walk()


def types_in(text: str) -> list[Type]:
    return [
        Type(tuple(int(size) for size in shape.split("x")[:-1]), np.dtype(_DTYPES[element]))
        for shape, element in _TYPE.findall(text)
    ]


def values_in(text: str) -> list[str]:
    return _VALUE.findall(text)


def parse(text: str) -> Operation:
    """Returns the kernel's function. Those that it calls have been inlined."""
    lines = (_LOCATION.sub("", line).strip() for line in text.splitlines() if not line.startswith(("#", "module")))
    return _operation(next(line for line in lines if line.startswith("tt.func")), lines)


def _operation(line: str, lines: Iterator[str]) -> Operation:
    parts = _OPERATION.fullmatch(line)
    if not parts:
        raise NotImplementedError(f"The software GPU cannot read this line of Triton's IR: {line}")
    name, text = parts["name"], parts["rest"]
    # A function binds its parameters, and a loop binds names with `%name = %first_value`.
    bound = values_in(text) if name == "tt.func" else re.findall(rf"({_VALUE.pattern}) = %", text)
    operands = [each for each in values_in(text) if each not in bound]
    operation = Operation(name, _results(parts["results"] or ""), operands, text)
    while line.endswith("{"):
        region, line = _region(Block(arguments=[] if operation.regions else bound), lines)
        operation.regions.append(region)
        operation.text += line
    return operation


def _results(text: str) -> list[str]:
    """Returns an operation's result names. `%x:2` stands for `%x#0` and `%x#1`."""
    groups = [each.strip().partition(":") for each in text.split(",") if each]
    return [
        result
        for name, _, count in groups
        for result in ([f"{name}#{index}" for index in range(int(count))] if count else [name])
    ]


def _region(first: Block, lines: Iterator[str]) -> tuple[Region, str]:
    """Returns it with the line that closes it."""
    blocks = [first]
    while not (line := next(lines)).startswith("}"):
        if line.startswith("^"):
            block = Block(re.split("[(:]", line)[0], values_in(line))
            blocks = [*blocks, block] if blocks[-1].operations else [block]
        else:
            blocks[-1].operations.append(_operation(line, lines))
    return blocks, line
