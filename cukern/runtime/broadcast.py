"""An operand whose rows broadcast over those of another, as a norm's weight does."""

from typing import NamedTuple

from cukern.errors import wrong_value
from cukern.runtime.declaration import Launch
from cukern.runtime.heads import steps_of
from cukern.runtime.layout import Layout, Rows, broadcasts
from cukern.runtime.op import Scratch
from cukern.runtime.restride import plan_copy
from cukern.values import Shape


class BroadcastRows(NamedTuple):
    layout: Layout
    slot: int

    @classmethod
    def of(cls, layout: Layout, slot: int) -> "BroadcastRows | None":
        return cls(layout, slot) if layout.rows(-1, slot) else None

    def to(self, shape: Shape, scratch: Scratch, copies: list[Launch]) -> Rows:
        """A view of that shape; or if Rows cannot address one, a copy, which joins `copies`."""
        strides = (0,) * (len(shape) - len(self.layout.shape)) + steps_of(self.layout)
        layout = self.layout._replace(shape=shape, strides=strides)
        if rows := layout.rows(-1, self.slot):
            return rows
        rows = scratch(shape, layout.dtype)
        copies.append(plan_copy(layout, self.slot, Layout.dense(shape, layout.dtype), rows.slot))
        return rows


def require_broadcast_rows(name: str, layout: Layout, shape: Shape) -> None:
    if not (broadcasts(layout.shape, shape) and layout.shape[-1:] == shape[-1:]):
        expected = f"shape {shape[-1:]}, or such rows that broadcast to {shape}"
        raise wrong_value(name, expected, layout.shape)
