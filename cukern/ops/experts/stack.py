"""One of a layer's two weights as a GPU holds it: all the experts' rows in one weight."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cukern.devices import download, upload_beside
from cukern.errors import wrong_value
from cukern.ops.experts.matrices import (
    first_array,
    first_matrix,
    new_beside,
    require_same_part,
    shape_of,
    stacked,
    without_groups,
)
from cukern.ops.join_rows import join_rows
from cukern.ops.linear.product import STRIP_ROWS
from cukern.ops.quantized_linear import as_float32, tiling
from cukern.ops.quantized_linear.decoders import PLAIN
from cukern.ops.quantized_linear.decoding import Decoding, decoding_of
from cukern.ops.quantized_linear.tiles import TILE_COLUMNS, Tiles
from cukern.ops.repack import copy
from cukern.quantized import QuantizedArray, parts_of
from cukern.quantized.formats.format import Format, Spec
from cukern.quantized.formats.tiling import WHOLE_ROW, Tiling
from cukern.runtime.target import Target
from cukern.values import FLOAT16, FLOAT32, UINT16, Array, DType, Shape

OTHER_ARRAYS = ("factors", "orders", "bias")
"""What a stack may hold besides the weight's parts. A plain weight's only part is "codes"."""


@dataclass(frozen=True, eq=False)
class StackLayout:
    """All that a plan knows of a stack. It compares by identity, and `stack_layout` makes it."""

    shape: Shape
    """(experts, rows, columns)"""
    dtype: DType
    spec: Spec | None
    """That of all the experts' rows, or None for a plain weight."""
    decoding: Decoding | None
    """If it is in tiles."""
    gate_first: bool
    """Whether the stored weight and the bias have an expert's gate rows before its up rows. Tiles
    and their factors always have the two in turn."""

    @property
    def format(self) -> Format | None:
        return self.spec.format if self.spec else None

    @property
    def expert_bytes(self) -> int:
        """Those of one expert's codes."""
        bits = self.format.bits if self.format else 8 * self.dtype.itemsize
        return self.shape[1] * self.shape[2] * bits // 8


stack_layout = functools.lru_cache(maxsize=1024)(StackLayout)


class Stack(NamedTuple):
    layout: StackLayout
    held: dict[str, Array]
    """Each part and each of OTHER_ARRAYS, or None. "orders" has, for each expert whose groups were
    shuffled, the column of x that each of its columns now takes."""

    @classmethod
    def of(
        cls, name: str, matrices: Any, bias: Array | None, target: Target, gate_first: bool
    ) -> "Stack":
        """On the current stream. This waits for the GPU a few times, however many the experts."""
        first = first_matrix(matrices)
        if isinstance(first, QuantizedArray):
            spec, decoding, held = _quantized(name, matrices, gate_first)
        else:
            spec, (decoding, held) = None, _plain(matrices, target, gate_first)
        if bias is not None:
            held["bias"] = as_float32(copy(bias).reshape(-1))
        layout = stack_layout(shape_of(matrices), first.dtype, spec, decoding, gate_first)
        parts = spec.format.part_names if spec else ["codes"]
        return cls(layout, {name: held.get(name) for name in (*parts, *OTHER_ARRAYS)})

    def matrices(self) -> Any:
        """The weight in the order that it came in."""
        layout, held = self
        if not layout.spec:
            if not layout.decoding:
                return held["codes"].reshape(layout.shape)
            weight = new_beside(held["codes"], layout.shape, layout.dtype)
            as_tiles = _as_tiles(weight, layout.gate_first)
            copy(held["codes"].reshape(as_tiles.shape), out=as_tiles)
            return weight

        parts = {name: held[name] for name in layout.spec.format.part_names}
        if layout.decoding:
            parts = dict(tiling.TiledWeight.holding(layout.spec, layout.decoding, held).restored())
        weight = QuantizedArray.assemble(
            layout.spec._replace(shape=layout.shape), layout.dtype, parts
        )
        if held["orders"] is None:
            return weight
        inverses = tiling.sorting_order(download(held["orders"]))
        groups = upload_beside(weight.codes, (inverses // weight.block_size).astype(UINT16))
        experts = _with_columns([*weight], upload_beside(weight.codes, inverses))
        return [
            q.with_parts({**q.parts, "groups": g}) for q, g in zip(experts, groups, strict=True)
        ]

    def bias(self) -> Array | None:
        """In float32."""
        held = self.held["bias"]
        return None if held is None else held.reshape(self.layout.shape[:2])


def _plain(
    matrices: Any, target: Target, gate_first: bool
) -> tuple[Decoding | None, dict[str, Array]]:
    (experts, rows, columns), first = shape_of(matrices), first_array(matrices)
    suits_tensor_cores = first.dtype == FLOAT16 or (first.dtype != FLOAT32 and target.has_mma)
    if not suits_tensor_cores or rows % STRIP_ROWS or columns % TILE_COLUMNS:
        if isinstance(matrices, list):
            matrices = stacked(matrices)
        dense = matrices if matrices.flags.c_contiguous else copy(matrices)
        return None, {"codes": dense.reshape(-1, columns)}

    tiled = new_beside(first, (experts, rows * columns), first.dtype)
    for matrix, place in zip(matrices, tiled, strict=True):
        as_tiles = _as_tiles(matrix[None], gate_first)
        copy(as_tiles, out=place.reshape(as_tiles.shape))
    decoding = decoding_of(Tiles.of(experts * rows, columns, PLAIN, {}), Tiling("plain", WHOLE_ROW))
    factors = upload_beside(tiled, np.ones(experts * rows, FLOAT32))
    return decoding, {"codes": tiled.reshape(-1), "factors": factors}


def _as_tiles(weight: Array, gate_first: bool) -> Array:
    """A view of plain (experts, rows, columns), whose row-major order is that of PlainCodes."""
    experts, rows, columns = weight.shape
    strips, per_strip = rows // STRIP_ROWS, columns // TILE_COLUMNS
    # A column is 64 tile + 16 fragment + 8 half + 2 t + k, and a row is 16 strip + 2 g + r.
    across = (per_strip, 4, 2, 4, 2)
    if gate_first:
        weight = weight.reshape(experts, 2, strips, 8, *across).transpose(0, 2, 3, 1, *range(4, 9))
    else:
        weight = weight.reshape(experts, strips, 8, 2, *across)
    expert, strip, g, r, tile, fragment, half, t, k = range(9)
    return weight.transpose(expert, strip, tile, fragment, g, t, half, r, k)


def _quantized(
    name: str, matrices: Any, gate_first: bool
) -> tuple[Spec, Decoding | None, dict[str, Array]]:
    (experts, rows, columns), orders = shape_of(matrices), None
    given = matrices if isinstance(matrices, list) else [matrices]
    if any(q.parts.get("groups") is not None for q in given):
        matrices, orders = _unshuffled(name, [*matrices])
    if isinstance(matrices, list):
        for part in parts_of(matrices[0]):
            if matrices[0].spec.parts[part].common:
                require_same_part(name, part, matrices)
        matrices = join_rows(matrices)
    spec = matrices.spec._replace(shape=(experts * rows, columns))
    weight = QuantizedArray.assemble(spec, matrices.dtype, matrices.parts)

    # Each expert starts a strip. With whole sets of 32 columns, no tile straddles two blocks.
    suits_tiles = rows % STRIP_ROWS == 0 and columns % 32 == 0
    if suits_tiles and (tiled := tiling.tile(weight, rows // 2 * gate_first)):
        return spec, tiled.decoding, {**tiled.held, "orders": orders}
    return spec, None, {**weight.parts, "orders": orders}


def _unshuffled(name: str, experts: list[QuantizedArray]) -> tuple[list[QuantizedArray], Array]:
    """Each expert with its columns sorted by group, and those orders."""
    codes, size = experts[0].codes, experts[0].block_size
    in_order = upload_beside(codes, (np.arange(experts[0].shape[1]) // size).astype(UINT16))
    every = [in_order if q.parts["groups"] is None else q.parts["groups"] for q in experts]
    if (orders := tiling.order_of_groups(download(stacked(every)), size)) is None:
        raise wrong_value(name, f"shuffled groups of {size} columns each", "groups of other sizes")
    orders = upload_beside(codes, orders)
    return _with_columns([*map(without_groups, experts)], orders), orders


def _with_columns(experts: list[QuantizedArray], orders: Array) -> list[QuantizedArray]:
    return [
        q.with_parts({**q.parts, "codes": tiling.permuted(q.codes, order, q.spec)})
        for q, order in zip(experts, orders, strict=True)
    ]
