"""The operations of Triton's IR on pointers. An address outside its tensor's storage is an error."""

from dataclasses import dataclass

import numpy as np

from tests.support.softgpu.ttir.arithmetic import Array, unsigned
from tests.support.softgpu.ttir.parse import Operation

_ATOMICS: dict[str, np.ufunc] = {
    **dict.fromkeys(("add", "fadd"), np.add),
    **dict.fromkeys(("max", "umax"), np.maximum),
    **dict.fromkeys(("min", "umin"), np.minimum),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@dataclass(frozen=True)
class Pointers:
    memory: Array
    """The elements from where the kernel's argument points to the end of its storage."""
    places: Array

    @classmethod
    def at_start(cls, memory: Array, dtype: np.dtype) -> "Pointers":
        return cls(memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype), np.zeros(1, np.int64))

    def moved(self, offsets: Array) -> "Pointers":
        return Pointers(self.memory, self.places + offsets)

    def cast(self, dtype: np.dtype) -> "Pointers":
        memory = Pointers.at_start(self.memory.view(np.uint8), dtype).memory
        return Pointers(memory, self.places * self.memory.itemsize // dtype.itemsize)

    def load(self, mask: Array | None = None, other: Array | None = None) -> Array:
        if mask is None or mask.all():
            return self.memory.take(self._checked(self.places))
        fill = np.zeros((), self.memory.dtype) if other is None else other
        if not mask.any():
            return np.broadcast_to(fill, np.broadcast_shapes(fill.shape, mask.shape))
        return np.where(mask, self.memory.take(self._checked(np.where(mask, self.places, 0))), fill)

    def store(self, values: Array, mask: Array | None = None) -> None:
        places, values = self._unmasked(values, mask)
        self.memory[places] = values

    def update(self, kind: str, values: Array, mask: Array | None) -> None:
        """Applies an atomic operation for every element, even where two have one address."""
        places, values = self._unmasked(values, mask)
        if kind.startswith("u"):
            _ATOMICS[kind].at(unsigned(self.memory), places, unsigned(values))
        else:
            _ATOMICS[kind].at(self.memory, places, values)

    def _unmasked(self, values: Array, mask: Array | None) -> tuple[Array, Array]:
        if mask is None or mask.all():
            places, values = np.broadcast_arrays(self.places, values)
            return self._checked(places), values
        places, values, mask = np.broadcast_arrays(self.places, values, mask)
        return self._checked(places[mask]), values[mask]

    def _checked(self, places: Array) -> Array:
        if places.size and unsigned(places).max() >= len(self.memory):
            raise RuntimeError(
                f"illegal memory access: a Triton kernel reaches elements {places.min()} to {places.max()} "
                f"of {len(self.memory)}"
            )
        return places


def atomic_kind(operation: Operation) -> str:
    kind = operation.text.split(",")[0].strip()
    if kind not in _ATOMICS:
        raise NotImplementedError(f"The software GPU has no atomic {kind}.")
    return kind
