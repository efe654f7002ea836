"""What an op takes and gives, and all that follows from its arrays' layouts. Needs no GPU."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cukern.errors import wrong_type, wrong_value
from cukern.geometry import product, require
from cukern.runtime.cublas import Product
from cukern.runtime.declaration import Declaration, Launch
from cukern.runtime.layout import Layout, Rows, may_share_bytes
from cukern.runtime.loader import Target
from cukern.runtime.restride import plan_copy
from cukern.values import Array, DType, Shape, require_dtype

Layouts = Sequence[Layout | None]
Step = Launch | Product
Scratch = Callable[[Shape, DType], Rows]


@dataclass(frozen=True)
class Operand:
    """An array argument of an op."""

    name: str
    row_axis: int = 0
    """The kernel takes rows made of the axes from this one on. Other layouts go through a copy."""
    optional: bool = False
    in_place: bool = False
    """For an input: whether an output may be this very array."""
    updated: bool = False
    """For an output: whether the caller must give it, because the op writes only part of it."""
    suits: Callable[[Any], bool] = lambda _: True
    """For a kernel that takes only some rows. The others go through a copy too."""
    view: Callable[[Layout, int], Any] | None = None
    """For a kernel that takes something other than rows: it stands in for `Layout.rows`."""

    def addressed(self, layout: Layout, slot: int) -> Any:
        """What the plan gets, or None if the kernel cannot address this layout."""
        return self.view(layout, slot) if self.view else layout.rows(self.row_axis, slot)


class Neighbours(NamedTuple):
    """An output and another operand that must not overlap, wherever a call finds them."""

    output: int
    other: int
    nearest: int
    farthest: int
    """Their spans meet if `other` starts strictly between these distances after `output`."""
    layouts: tuple[Layout, Layout]
    same_elements: bool
    """Whether they are one and the same array when they start at the same address."""


@dataclass(frozen=True)
class Signature:
    """An op, as four functions. `kernel` is any of those in its .cu file: it tells the target.

    `settle(*given)` checks the arguments that are not arrays, and makes one value of them: the
    options. The others take an argument for each operand, which may be None, and then the options:

    `check(*layouts, options)` makes the op's own checks, and gives each output's shape and dtype.
    `plan(target, *rows, options)` chooses the launch, or a list of them, unless every output is
    empty. With `needs_scratch` it also gets `scratch(shape, dtype)`, which gives it a new array.
    `reference(*arrays, options)` gives the outputs as new NumPy arrays, unless only a GPU has
    any use for the op.
    """

    kernel: Declaration
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    settle: Callable[..., Any]
    check: Callable[..., Sequence[tuple[Shape, DType] | None]]
    plan: Callable[..., Launch | Sequence[Step]]
    reference: Callable[..., Sequence[Array]] | None
    needs_scratch: bool = False

    @functools.cached_property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    def complete(self, layouts: Layouts, options: Any) -> list[Layout | None]:
        """Check the layouts, and fill in those of the outputs that the caller left out."""
        completed = list(layouts)
        for slot, (operand, layout) in enumerate(zip(self.operands, layouts, strict=True)):
            needed = not operand.optional if slot < len(self.inputs) else operand.updated
            if layout is None and needed:
                raise wrong_type(operand.name, "an array", None)
        for slot, result in enumerate(self.check(*layouts, options), len(self.inputs)):
            if result is None:  # an output that this call does without
                continue
            (shape, dtype), name, given = result, self.operands[slot].name, layouts[slot]
            if given is None:
                completed[slot] = Layout.dense(shape, dtype)
                continue
            require(name, shape, given.shape)
            require_dtype(name, given.dtype, dtype)
            if given.size and given.may_overlap_itself():
                raise wrong_value(
                    name,
                    "an array whose elements do not overlap (not a broadcast)",
                    f"strides {given.strides} for shape {shape}",
                )
        return completed

    def neighbours(self, layouts: Layouts) -> list[Neighbours]:
        """The pairs for `refuse_overlaps`, among the arrays that the caller gave."""
        given = {slot: layout for slot, layout in enumerate(layouts) if layout and layout.size}
        return [
            Neighbours(
                output,
                other,
                nearest=a.span[0] - b.span[1],
                farthest=a.span[1] - b.span[0],
                layouts=(a, b),
                same_elements=a.elements() == b.elements(),
            )
            for output, a in given.items()
            if output >= len(self.inputs)
            for other, b in given.items()
            if other < output
        ]

    def refuse_overlaps(self, pairs: Sequence[Neighbours], addresses: Sequence[int]) -> None:
        for output, other, nearest, farthest, layouts, same_elements in pairs:
            distance = addresses[other] - addresses[output]
            if not nearest < distance < farthest:
                continue
            operand = self.operands[other]
            in_place = operand.in_place and not self.operands[output].updated
            if in_place and same_elements and distance == 0:
                continue
            if may_share_bytes(*layouts, distance):
                alias = f", or exactly {operand.name}" if in_place else ""
                expected = f"memory apart from {operand.name}{alias}"
                raise wrong_value(self.operands[output].name, expected, "an overlap")

    def examine(self, arrays: Sequence[Array], options: Any) -> list[Any]:
        """Make every check on NumPy or CuPy arrays, and give the completed layouts."""
        layouts = [None if a is None else Layout(a.shape, a.strides, a.dtype) for a in arrays]
        completed = self.complete(layouts, options)
        self.refuse_overlaps(self.neighbours(layouts), list(map(_address, arrays)))
        return completed

    def launches(
        self, target: Target, layouts: Layouts, options: Any
    ) -> tuple[Sequence[Step], list[int]]:
        """The launches for completed layouts, and the sizes of the scratch buffers that they need.

        The buffers take the slots after the operands'.
        """
        if not any(each and each.size for each in layouts[len(self.inputs) :]):
            return [], []
        before, after, sizes = [], [], list[int]()

        def reserve(size: int, dtype: DType) -> int:
            sizes.append(max(size, 1) * dtype.itemsize)
            return len(layouts) + len(sizes) - 1

        def scratch(shape: Shape, dtype: DType) -> Rows:
            number, columns = product(*shape[:-1]), shape[-1]
            slot = reserve(product(number, columns), dtype)
            return Rows(slot, shape, dtype, 0, number, columns, columns, group=number, jump=0)

        arrays: list[Rows | None] = []
        for slot, (operand, layout) in enumerate(zip(self.operands, layouts, strict=True)):
            if layout and not layout.size:  # its strides mean nothing
                layout = Layout.dense(layout.shape, layout.dtype)
            rows = operand.addressed(layout, slot) if layout else None
            if layout and not (rows and operand.suits(rows)):
                dense = Layout.dense(layout.shape, layout.dtype)
                spare = reserve(dense.size, dense.dtype)
                rows = operand.addressed(dense, spare)
                if dense.size and (slot < len(self.inputs) or operand.updated):
                    before.append(plan_copy(layout, slot, dense, spare))
                if dense.size and slot >= len(self.inputs):
                    after.append(plan_copy(dense, spare, layout, slot))
            arrays.append(rows)
        planned = self.plan(target, *arrays, options, *[scratch] * self.needs_scratch)
        return [*before, *([planned] if isinstance(planned, Launch) else planned), *after], sizes


def _address(array: Array | None) -> int:
    if array is None:
        return 0
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)
