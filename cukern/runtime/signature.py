"""What an op takes and gives, and all that follows from its arrays' layouts. Needs no GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cukern.errors import ArgumentValueError, wrong_type, wrong_value
from cukern.geometry import require
from cukern.runtime.driver import Target
from cukern.runtime.kernel import Launch
from cukern.runtime.layout import Layout, Rows, may_share_bytes, merge_axes
from cukern.runtime.restride import plan_copy
from cukern.values import DType, Shape, require_dtype

Layouts = Sequence[Layout | None]


@dataclass(frozen=True)
class Operand:
    """An array argument of an op."""

    name: str
    row_axis: int = 0
    """The kernel takes rows made of the axes from this one on. Other layouts go through a copy."""
    optional: bool = False
    in_place: bool = False
    """For an input: whether an output may be this very array."""


class Neighbours(NamedTuple):
    """An output and another operand that must not overlap, wherever a call finds them."""

    output: int
    other: int
    nearest: int
    farthest: int
    """Their spans meet if `other` starts strictly between these distances after `output`."""


@dataclass(frozen=True)
class Signature:
    """An op, as functions of layouts. Both take one argument an operand, then the op's options.

    `check(*layouts, *options)` makes the op's own checks and gives each output's shape and dtype.
    `plan(target, *rows, *options)` chooses the launch; it never sees an empty output.
    """

    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    check: Callable[..., Sequence[tuple[Shape, DType]]]
    plan: Callable[..., Launch]

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    def complete(self, layouts: Layouts, options: Sequence[object]) -> list[Layout | None]:
        """Check the layouts, and fill in those of the outputs that the caller left out."""
        completed = list(layouts)
        for operand, layout in zip(self.inputs, layouts, strict=False):
            if layout is None and not operand.optional:
                raise wrong_type(operand.name, "an array", None)
        for slot, (shape, dtype) in enumerate(self.check(*layouts, *options), len(self.inputs)):
            name, given = self.operands[slot].name, layouts[slot]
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
        spans = {slot: each.span for slot, each in enumerate(layouts) if each and each.size}
        return [
            Neighbours(output, other, low - other_high, high - other_low)
            for output, (low, high) in spans.items()
            for other, (other_low, other_high) in spans.items()
            if output >= len(self.inputs) and other < output
        ]

    def refuse_overlaps(
        self, pairs: Sequence[Neighbours], layouts: Layouts, addresses: Sequence[int]
    ) -> None:
        for output, other, nearest, farthest in pairs:
            distance = addresses[other] - addresses[output]
            if not nearest < distance < farthest:
                continue
            a, b, operands = layouts[output], layouts[other], self.operands
            assert a and b
            in_place = operands[other].in_place
            if in_place and distance == 0 and _same_elements(a, b):
                continue
            if may_share_bytes(a, b, distance):
                name = operands[other].name
                raise ArgumentValueError(
                    f"{operands[output].name}: expected memory apart from {name}"
                    f"{f', or exactly {name}' if in_place else ''}, got an array that overlaps it"
                )

    def launches(
        self, target: Target, layouts: Layouts, options: Sequence[object]
    ) -> tuple[list[Launch], list[int]]:
        """The launches for completed layouts, and the sizes of the scratch buffers that they need.

        The buffers take the slots after the operands'.
        """
        if not any(each and each.size for each in layouts[len(self.inputs) :]):
            return [], []
        before, after, scratch = [], [], list[int]()
        arrays: list[Rows | None] = []
        for slot, (operand, layout) in enumerate(zip(self.operands, layouts, strict=True)):
            rows = layout.rows(operand.row_axis, slot) if layout else None
            if layout and not rows:
                dense, spare = Layout.dense(layout.shape, layout.dtype), len(layouts) + len(scratch)
                scratch.append(dense.span[1])
                rows = dense.rows(operand.row_axis, spare)
                if slot < len(self.inputs):
                    before.append(plan_copy(layout, slot, dense, spare))
                else:
                    after.append(plan_copy(dense, spare, layout, slot))
            arrays.append(rows)
        return [*before, self.plan(target, *arrays, *options), *after], scratch


def _same_elements(a: Layout, b: Layout) -> bool:
    if a.strides == b.strides:
        return a == b
    return a.shape == b.shape and merge_axes(a.shape, a.strides) == merge_axes(b.shape, b.strides)
