"""An op's array arguments, and the checks that every op makes of them. Needs no GPU."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import require
from cukern.runtime.layout import VECTOR_BYTES, Layout, may_share_bytes
from cukern.values import Array, DType, Shape, float_dtype, require_dtype

Layouts = Sequence[Layout | None]


class Operand(NamedTuple):
    """An array argument of an op."""

    name: str
    """What errors call it, and the parameter by which the op's functions take it."""
    row_axis: int = 0
    """The kernel takes rows made of the axes from this one on. Other layouts go through a copy."""
    optional: bool = False
    in_place: bool = False
    """For an input: whether an output may be this very array."""
    updated: bool = False
    """For an output: whether the caller must give it, because the op writes only part of it."""
    private: bool = False
    """For an input: whether the caller never sees it, so that a graph must keep it alive."""
    suits: Callable[[Any], bool] = lambda _: True
    """For a kernel that takes only some rows. The others go through a copy too."""
    view: Callable[[Layout, int], Any] | None = None
    """For a kernel that takes something other than rows: it stands in for `Layout.rows`."""
    part_of: tuple[str, str] | None = None
    """For one of several arrays that the functions take as a dictionary: its parameter and key."""
    field: tuple[str, ...] = ()
    """For an array that the functions find inside an option: its name, and a path of NamedTuples'
    fields from there."""

    def addressed(self, layout: Layout, slot: int) -> Any:
        """What the plan gets, or None if the kernel cannot address this layout."""
        return self.view(layout, slot) if self.view else layout.rows(self.row_axis, slot)


def result_dtype(asked: DType | None, out: Layout | Array | None, usual: DType) -> DType:
    """For an op with a `dtype` argument: that one, or else the dtype of `out`, or else `usual`."""
    if asked is not None:
        return asked
    return usual if out is None else float_dtype("out", out.dtype)


def require_output(name: str, given: Layout, shape: Shape, dtype: DType) -> None:
    require(name, shape, given.shape)
    require_dtype(name, given.dtype, dtype)
    if given.size and given.may_overlap_itself():
        expected = "an array whose elements do not overlap (not a broadcast)"
        raise wrong_value(name, expected, f"strides {given.strides} for shape {shape}")


class Overlaps(NamedTuple):
    """Refuses an output that shares memory with another operand, wherever a call finds them.

    It is a tuple so that a trace can rebuild it for new sizes.
    """

    operands: Sequence[Operand]
    layouts: Sequence[Any]
    pairs: Sequence[tuple[int, int, int, int, bool]]
    """Two slots; the distances between which their spans meet; whether they match at 0."""

    @classmethod
    def of(cls, operands: Sequence[Operand], inputs: int, layouts: Layouts) -> "Overlaps":
        """The first `inputs` operands are inputs. `layouts` has None for any that was not given."""
        if not any(layouts[inputs:]):
            return cls(operands, (), ())
        given = {slot: (a.span, a.elements()) for slot, a in enumerate(layouts) if a and a.size}
        pairs = [
            (output, other, a[0] - b[1], a[1] - b[0], a_elements == b_elements)
            for output, (a, a_elements) in given.items()
            for other, (b, b_elements) in given.items()
            if output >= inputs and other < output
        ]
        return cls(operands, layouts, pairs)

    def refuse(self, addresses: Sequence[int]) -> None:
        for output, other, nearest, farthest, same_elements in self.pairs:
            distance = addresses[other] - addresses[output]
            if not nearest < distance < farthest:
                continue
            written, operand = self.operands[output], self.operands[other]
            in_place = operand.in_place and not written.updated
            if in_place and same_elements and distance == 0:
                continue
            if may_share_bytes(self.layouts[output], self.layouts[other], distance):
                alias = f", or exactly {operand.name}" if in_place else ""
                expected = f"memory apart from {operand.name}{alias}"
                raise wrong_value(written.name, expected, "an overlap")


def placed_layout(array: Array) -> Layout:
    """With its phase, as a plan needs it."""
    return Layout.of(array)._replace(phase=address_of(array) % VECTOR_BYTES)


def address_of(array: Array | None) -> int:
    if array is None:
        return 0
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)
