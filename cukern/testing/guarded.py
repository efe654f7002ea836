"""Arrays inside poisoned buffers, which show what was written around them."""

from typing import Any, Self

import numpy as np

from cukern.devices import allocatable, download, upload
from cukern.errors import wrong_value
from cukern.geometry import ceil_div, integer
from cukern.runtime.layout import Layout
from cukern.testing.layouts import WRITABLE, known_layout, offset_of, strides_of
from cukern.values import Array, DType, Shape

NAN, HUGE = 0xFF, 0x7B
"""Bytes to fill with: in every float dtype, one makes NaNs and the other large numbers."""
LEAST_GUARD = 4096
_ALIGNMENT = 512  # that of CuPy's allocations


def guard_bytes(guard: int | None, nbytes: int = 0) -> int:
    """By default, so many that a kernel which takes any layout for a dense one stays inside."""
    wanted = max(LEAST_GUARD, nbytes) if guard is None else integer("guard", guard, 0, 2**40)
    return ceil_div(wanted, _ALIGNMENT) * _ALIGNMENT


class Guarded:
    """`values` as `array`, of `xp` (NumPy or CuPy), in the given layout and with poison around it.

    There are `guard` bytes of it on each side. With 0 the array touches both ends of its
    allocation, for compute-sanitizer to watch.
    """

    def __init__(
        self,
        xp: Any,
        values: np.ndarray,
        layout: str = "dense",
        guard: int | None = None,
        poison: int = NAN,
    ) -> None:
        shape, dtype = values.shape, values.dtype
        self._layout = Layout(shape, strides_of(layout, shape, dtype), dtype)
        low, high = self._layout.span if values.size else (0, dtype.itemsize)
        guard = guard_bytes(guard, values.nbytes)
        self._start = guard + offset_of(layout, dtype) - low
        self._span = self._start + low, self._start + (high if values.size else 0)
        self.before = np.full(self._start + high + guard, poison, np.uint8)
        self.given = self._view(self.before)
        self.given[...] = values
        if layout not in WRITABLE and self.given.tobytes() != values.tobytes():
            raise wrong_value("values", f"ones that repeat, as {layout} needs", "different ones")
        self.buffer: Array = self.before.copy() if xp is np else upload(self.before, None)
        self.array: Array
        if xp is np:
            self.array = self._view(self.buffer)
        else:
            start, plain = self.buffer.data + self._start, allocatable(dtype)  # type: ignore[operator]
            array = xp.ndarray(shape, plain, start, self._layout.strides)
            self.array = array if plain == dtype else array.view(dtype)

    @classmethod
    def poisoned(
        cls, xp: Any, like: Any, layout: str = "dense", guard: int | None = None, poison: int = NAN
    ) -> Self:
        """An output with the shape and dtype of `like`, that is poison throughout."""
        values = filled(like.shape, like.dtype, poison)
        return cls(xp, values, known_layout(layout, written=True), guard, poison)

    def read(self) -> np.ndarray:
        """The values now. Raises an AssertionError if a byte around them has changed."""
        __tracebackhide__ = True
        now = download(self.buffer).copy()
        values = self._view(now).copy()
        self._view(now)[...] = self.given
        if stray := describe_stray(now != self.before, *self._span):
            raise AssertionError(stray)
        return values

    def assert_unchanged(self) -> None:
        __tracebackhide__ = True
        if self.read().tobytes() != self.given.tobytes():
            raise AssertionError("the values changed")

    def _view(self, buffer: np.ndarray) -> np.ndarray:
        shape, strides, dtype, _ = self._layout
        return np.ndarray(shape, dtype, buffer, self._start, strides)


def filled(shape: Shape, dtype: DType, byte: int) -> np.ndarray:
    return np.broadcast_to(np.full(dtype.itemsize, byte, np.uint8).view(dtype)[0, ...], shape)


def describe_stray(changed: np.ndarray, start: int, end: int) -> str | None:
    """Where the bytes in the mask lie, for an array that reaches from `start` up to `end`."""
    places = np.flatnonzero(changed)
    if not places.size:
        return None
    sides = []
    if places[0] < start:
        sides.append(f"up to {start - places[0]} before its start")
    if ((start <= places) & (places < end)).any():
        sides.append("between its elements")
    if places[-1] >= end:
        sides.append(f"up to {places[-1] + 1 - end} past its end")
    return f"{places.size} bytes changed: " + ", and ".join(sides)
