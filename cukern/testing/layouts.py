"""The ways in which an array can lie in memory, by name."""

from collections.abc import Callable, Sequence

from cukern.geometry import product
from cukern.values import DType, Shape, one_of


def _dense(shape: Sequence[int]) -> list[int]:
    return [product(*shape[axis + 1 :]) for axis in range(len(shape))]


def _padded(shape: Shape, axis: int, extra: int) -> list[int]:
    """A slice of an array that is longer by `extra` along `axis`, which counts from the end."""
    return _dense([n + extra * (i == len(shape) + axis) for i, n in enumerate(shape)])


def _flipped(shape: Shape, axis: int) -> list[int]:
    return [-s if i == axis % len(shape) else s for i, s in enumerate(_dense(shape))]


# Each gives the strides for a shape, in elements. The simplest come first.
_STRIDES: dict[str, Callable[[Shape], list[int]]] = {
    "dense": _dense,
    "offset": _dense,
    "padded_rows": lambda shape: _padded(shape, -1, 8),
    "odd_rows": lambda shape: _padded(shape, -1, 3),
    "heads": lambda shape: _padded(shape, -2, 2),
    "spaced": lambda shape: [s + 8 * (i == 0) for i, s in enumerate(_dense(shape))],
    "sliced_throughout": lambda shape: _dense([n + 1 for n in shape]),
    "every_other": lambda shape: [2 * s for s in _dense(shape)],
    "transposed": lambda shape: _dense(shape[::-1])[::-1],
    "reversed_rows": lambda shape: _flipped(shape, 0),
    "reversed_columns": lambda shape: _flipped(shape, -1),
    "broadcast_rows": lambda shape: [0, *_dense(shape[1:])][: len(shape)],
    "broadcast_columns": lambda shape: [*_dense(shape[:-1]), 0][: len(shape)],
    "odd_byte": _dense,
}
LAYOUTS = tuple(_STRIDES)
VIEWS = tuple(name for name in LAYOUTS if name != "odd_byte")
"""Those that indexing, transposing and broadcasting can make."""
WRITABLE = tuple(name for name in LAYOUTS if not name.startswith("broadcast"))


def known_layout(layout: object, *, written: bool = False) -> str:
    return one_of("layout", layout, WRITABLE if written else LAYOUTS)


def strides_of(layout: str, shape: Shape, dtype: DType) -> Shape:
    """In bytes."""
    return tuple(dtype.itemsize * each for each in _STRIDES[known_layout(layout)](shape))


def offset_of(layout: str, dtype: DType) -> int:
    """How many bytes the lowest element lies past an aligned address."""
    return {"offset": dtype.itemsize, "odd_byte": 1}.get(layout, 0)


def distinct_shape(layout: str, shape: Shape) -> Shape:
    """With 1 for each axis along which the layout repeats an element."""
    strides = _STRIDES[layout](shape)
    return tuple(n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True))
