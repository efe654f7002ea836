"""Hypothesis strategies for shapes, dtypes and arrays.

An argument that offers a choice takes one value, a list of them or a strategy. Each shrinks toward
its first value.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from hypothesis import strategies as st

from cukern.errors import wrong_value
from cukern.geometry import ceil_div, integer
from cukern.quantized import BLOCK_SIZES
from cukern.quantized.formats import ABSMAX, known_format
from cukern.testing.data import INTEGER_KINDS
from cukern.testing.layouts import VIEWS, WRITABLE
from cukern.testing.samples import MAX_SEED, Output, QuantizedSample, Sample, numeric_dtype
from cukern.values import FLOATS, DType, Shape

# By an element or a vector of 16-bit ones; or by a share of the way to the next edge.
_NUDGES = (*[1, 0, -1, 0, 8, -8] * 12, *(share / 37 for share in range(1, 37)))
_MOST = 2**62
_FLOAT_VALUES = ("normal", "positive", "special")
_SEEDS = st.integers(0, MAX_SEED)
_QUANTIZABLE = tuple(each.name for each in ABSMAX)


def sizes(low: int = 1, high: int = 4200, *, multiple_of: int = 1) -> st.SearchStrategy[int]:
    """Sizes from `low` to `high`: mostly at or beside the edge of a vector, a warp or a tile.

    The edges are the powers of two, and one and a half times those.
    """
    step = integer("multiple_of", multiple_of, 1, _MOST)
    first = ceil_div(integer("low", low, 0, _MOST), step)
    last = integer("high", high, 0, _MOST) // step
    if first > last:
        raise wrong_value("high", f"at least {first * step}", high)
    return _sizes(first, last, step)


@functools.lru_cache(maxsize=1024)
def _sizes(first: int, last: int, step: int) -> st.SearchStrategy[int]:
    """`first` and `last` count steps.

    An edge and a nudge from it are drawn apart. So a size that fails for being one past an edge
    can shrink from edge to edge, without passing through the sizes that do not fail.
    """
    tiles = (base << shift for shift in range((last * step).bit_length()) for base in (8, 12))
    marks = {*range(first - 1, first + 7), *(tile // step for tile in tiles), last}
    edges = sorted(mark for mark in marks if first - 1 <= mark <= last)
    gaps = [after - edge for edge, after in itertools.pairwise([*edges, last])]

    def size(at: int, nudge: int | float) -> int:
        moved = edges[at] + (nudge if isinstance(nudge, int) else int(nudge * gaps[at]))
        return step * min(max(moved, first), last)

    return st.builds(size, st.sampled_from(range(len(edges))), st.sampled_from(_NUDGES))


def shapes(
    ndim: Any = (1, 2, 3), *, max_elements: int = 2**17, empty: bool = False
) -> st.SearchStrategy[Shape]:
    """Shapes of `sizes`, with at most `max_elements`. With `empty`, a size may be 0."""
    counts, most = _choice("ndim", ndim), integer("max_elements", max_elements, 1, _MOST)

    @st.composite
    def shape(draw: st.DrawFn) -> Shape:
        room, axes = most, list[int]()
        for _ in range(integer("ndim", draw(counts), 0, 32)):  # the last axis has the first pick
            axes.insert(0, draw(sizes(1 - empty, room)))
            room //= max(axes[0], 1)
        return tuple(axes)

    return shape()


def dtypes() -> st.SearchStrategy[DType]:
    """bfloat16, float16 and float32."""
    return st.sampled_from(FLOATS)


def arrays(
    shape: Any,
    dtype: Any = FLOATS,
    *,
    values: Any = None,
    scale: Any = 1.0,
    layouts: Any = None,
    in_place: bool = False,
) -> st.SearchStrategy[Sample]:
    """Inputs, as `Sample`s. `shape` is a strategy, or a tuple of sizes and of strategies for them.

    By default, floats are "normal", "positive" or "special", integers of every kind, and the layout
    is any that a view can have. docs/testing.md lists the `values` and the `layouts`.
    """
    views = [name for name in VIEWS if name in WRITABLE or not in_place]

    def of_dtype(chosen: Any) -> st.SearchStrategy[Sample]:
        usual = INTEGER_KINDS if numeric_dtype(chosen).kind in "iu" else _FLOAT_VALUES
        return st.builds(
            Sample,
            _shape(shape),
            st.just(chosen),
            layout=_layout(views if layouts is None else layouts),
            values=_choice("values", usual if values is None else values),
            scale=_choice("scale", scale),
            seed=_SEEDS,
            in_place=st.just(in_place),
        )

    return _choice("dtype", dtype).flatmap(of_dtype)


def outputs(shape: Any, dtype: Any, *, layouts: Any = "dense") -> st.SearchStrategy[Output]:
    """Arrays for the function to fill, as `Output`s."""
    return st.builds(Output, _shape(shape), _choice("dtype", dtype), layout=_layout(layouts))


def quantized(
    shape: Any,
    dtype: Any = FLOATS,
    *,
    format: Any = _QUANTIZABLE,
    block_size: Any = BLOCK_SIZES,
    nested: Any = (False, True),
    values: Any = ("normal", "codes"),
    layouts: Any = "dense",
) -> st.SearchStrategy[QuantizedSample]:
    """Quantized inputs, as `QuantizedSample`s. By default, in the formats that `quantize` makes.

    A format ignores `block_size` and `nested` if it has no choice in them. If its rows must be
    whole blocks, the last axis of `shape` is rounded up.
    """

    def of_format(chosen: str) -> st.SearchStrategy[QuantizedSample]:
        known = known_format("format", chosen)
        step = known.fixed_block_size or 1
        blocks = {} if known.per_row or known.fixed_block_size else {"block_size": block_size}
        blocks |= {"nested": nested} if "nested_scales" in known.part_names else {}
        return st.builds(
            QuantizedSample,
            _shape(shape).map(functools.partial(_in_whole_blocks, step)),
            _choice("dtype", dtype),
            format=st.just(chosen),
            **{name: _choice(name, choices) for name, choices in blocks.items()},
            layout=_layout(layouts),
            values=_choice("values", values),
            seed=_SEEDS,
        )

    return _choice("format", format).flatmap(of_format)


def _in_whole_blocks(block_size: int, shape: Any) -> Any:
    if block_size == 1:
        return shape
    *rows, columns = (shape,) if isinstance(shape, int) else shape or (1,)
    return (*rows, ceil_div(columns, block_size) * block_size)


def _choice(name: str, choices: Any) -> st.SearchStrategy[Any]:
    if isinstance(choices, st.SearchStrategy):
        return choices
    if isinstance(choices, str) or not isinstance(choices, Sequence):
        return st.just(choices)
    if not choices:
        raise wrong_value(name, "at least one choice", choices)
    return st.sampled_from(choices)


def _layout(choices: Any) -> st.SearchStrategy[Any]:
    """The first of a list comes more often: a fast path needs all its arrays dense."""
    if isinstance(choices, list | tuple):
        choices = [*choices[:1] * (len(choices) // 2), *choices]
    return _choice("layouts", choices)


def _shape(shape: Any) -> st.SearchStrategy[Any]:
    if isinstance(shape, tuple | list):
        return st.tuples(*(_choice("shape", size) for size in shape))
    return _choice("shape", shape)
