"""A weight into tiles, and back out of them, by the kernels of cuda_src/linear/tiles.cu."""

import functools
from typing import Any, NamedTuple

import numpy as np

from cukern.devices import download, place_of, upload_beside
from cukern.geometry import ceil_div
from cukern.ops.quantized_linear.decoding import Decoding, decoding_of
from cukern.ops.quantized_linear.tiles import tiles_for
from cukern.ops.repack import copy
from cukern.ops.weight import Parts, WeightKernel, part_operands
from cukern.quantized import QuantizedArray
from cukern.quantized.formats import OWN
from cukern.quantized.formats.format import Format, Spec
from cukern.runtime.declaration import Launch, built_in
from cukern.runtime.layout import Rows
from cukern.runtime.op import Op, Outputs, Scratch, unchecked
from cukern.runtime.operands import Operand
from cukern.runtime.structs import declare_struct
from cukern.runtime.team import WARP
from cukern.values import FLOAT32, UINT8, Array

_MOST_GROWTH = 1.15
_GRANULE = 512  # CuPy's pool rounds sizes up to it


class TiledWeight(NamedTuple):
    spec: Spec
    decoding: Decoding
    parts: Parts
    """The weight's parts, with the tiles as "codes", and None for any other that tiles replace."""
    factors: Array
    """The float32 that each row's scales are relative to."""
    order: Array | None
    """If the weight's groups were shuffled, its column for each column of the tiles."""
    groups: Array | None
    """A shuffled weight's group for each column (GPTQ's g_idx), kept to restore the weight."""

    @classmethod
    def holding(cls, spec: Spec, decoding: Decoding, held: Parts) -> "TiledWeight":
        parts = {name: held.get(name) for name in spec.format.part_names}
        return cls(spec, decoding, parts, held["factors"], held.get("order"), held.get("g_idx"))

    @property
    def held(self) -> Parts:
        """All its arrays, by name."""
        return {**self.parts, "factors": self.factors, "order": self.order, "g_idx": self.groups}

    def restored(self) -> Parts:
        """The weight's own parts."""
        names = self.spec.format.part_names
        arrays = [*self.parts.values(), *[None] * len(names)]
        new = _untile_op(self.spec.format).run(arrays, (self.spec, self.decoding), None)
        parts = _with_new(self.parts, dict(zip(names, new, strict=True)))
        if self.order is None:
            return parts
        inverse = upload_beside(self.order, sorting_order(download(self.order)))
        codes = permuted(parts["codes"], inverse, self.spec)
        return {**parts, "codes": codes, "groups": self.groups}


def plan_tiles(weight: QuantizedArray, gate_rows: int = 0) -> Decoding | None:
    """None if the weight does not go into tiles, or would grow too much. It reads small parts."""
    tiling = weight.spec.format.tiling(weight)
    if not (tiling and (tiles := tiles_for(weight.spec, tiling))):
        return None
    decoding = decoding_of(tiles, tiling, gate_rows)
    dropped = sum(weight.parts[name].nbytes for name in tiling.replaced)
    added = _tiled_bytes(weight.spec, decoding) + tiles.rows * FLOAT32.itemsize
    return decoding if weight.nbytes - dropped + added <= _MOST_GROWTH * weight.nbytes else None


def tile(weight: QuantizedArray, gate_rows: int = 0) -> TiledWeight | None:
    """None if tiles cannot hold the weight. This waits for the GPU."""
    spec, order = weight.spec, None
    if not spec.format.may_tile:
        return None
    parts = {name: _detached(part) for name, part in weight.parts.items() if name != "codes"}
    parts = {"codes": weight.codes, **parts}
    if (groups := parts.get("groups")) is not None:
        if (order := order_of_groups(download(groups), spec.block_size)) is None:
            return None
        parts["groups"] = None
    if not (decoding := plan_tiles(weight.with_parts(parts), gate_rows)):
        return None

    if order is not None:
        order = upload_beside(weight.codes, order)
        parts["codes"] = permuted(weight.codes, order, spec)
    misfit = upload_beside(weight.codes, np.zeros(1, UINT8))
    arrays = [*parts.values(), None, None, misfit]
    tiled, factors, misfit = _tile_op(spec.format).run(arrays, (spec, decoding), None)
    if download(misfit)[0]:
        return None
    parts |= dict.fromkeys(decoding.tiling.replaced) | {"codes": tiled}
    return TiledWeight(spec, decoding, parts, factors, order, groups)


def plan_untile(
    weight: Parts, spec: Spec, decoding: Decoding, scratch: Scratch, counts: Rows | None = None
) -> tuple[Launch, Parts]:
    """The launch that restores a TiledWeight's parts in scratch, and all the weight's parts then.

    With `counts`, the weight is a stack of as many matrices. Those whose count is 0 are left out.
    """
    parts = {name: spec.parts[name] for name in decoding.tiling.replaced}
    new = {name: scratch((part.size,), part.dtypes[0]) for name, part in parts.items()}
    return _untile(weight, new, spec, decoding, counts), _with_new(weight, new)


def _untile(
    weight: Parts, new: Parts, spec: Spec, decoding: Decoding, counts: Rows | None = None
) -> Launch:
    stack = {"counts": counts, "matrix_rows": spec.shape[0] // counts.size if counts else 0}
    arguments = {"tiled": weight["codes"], **stack, **_arguments(spec, decoding)}
    return _UNTILE.launch(spec, _with_new(weight, new), **arguments)


def _with_new(parts: Parts, new: Parts) -> Parts:
    return {name: part if new.get(name) is None else new[name] for name, part in parts.items()}


def order_of_groups(groups: np.ndarray, size: int) -> np.ndarray | None:
    """The columns, sorted by their shuffled groups; or None if those do not all have this size."""
    order = sorting_order(groups)
    is_even = np.take_along_axis(groups, order, -1) == np.arange(groups.shape[-1]) // size
    return order if is_even.all() else None


def sorting_order(values: np.ndarray) -> np.ndarray:
    return np.argsort(values, kind="stable").astype(np.uint32)


def permuted(codes: Array, order: Array, spec: Spec) -> Array:
    """New codes, whose column k is column order[k] of these."""
    rows = codes.reshape(spec.shape[0], -1)
    return _PERMUTE.run([rows, order, None], (spec.format.bits,), None)[0].reshape(-1)


def _detached(part: Array) -> Array:
    """A slice on a GPU is copied, since it would keep the whole of its allocation alive."""
    if place_of(part) in (None, "cpu"):
        return part
    is_whole = part.flags.c_contiguous and part.data.mem.size < part.nbytes + _GRANULE
    return part if is_whole else copy(part)


def _tiled_bytes(spec: Spec, decoding: Decoding) -> int:
    tiles = decoding.tiles
    blocks = tiles.rows * (tiles.columns // spec.block_size)
    return tiles.nbytes + blocks * decoding.tiling.header_bytes


def _a_warp_a_row(rows: int) -> dict[str, Any]:
    return {"grid": ceil_div(rows * WARP, _THREADS), "block": _THREADS}


def _arguments(spec: Spec, decoding: Decoding) -> dict[str, Any]:
    tiles, header_bytes = decoding.tiles, decoding.tiling.header_bytes
    layout = {"tiles": tiles, "rows": tiles.rows, "columns": tiles.columns}
    headers = {"header_bytes": header_bytes, "header_columns": spec.block_size}
    layout["gate_rows"] = decoding.gate_rows
    return {"layout": layout | headers, **_a_warp_a_row(tiles.rows)}


def _check_tile(spec: Spec, decoding: Decoding) -> Outputs:
    return [((_tiled_bytes(spec, decoding),), UINT8), (spec.shape[:1], FLOAT32), ((1,), UINT8)]


def _plan_tile(
    weight: Parts, tiled: Rows, factors: Rows, misfit: Rows, spec: Spec, decoding: Decoding
) -> list[Launch]:
    common = {"tiled": tiled, "misfit": misfit, **_arguments(spec, decoding)}
    a_block_a_tile = {"grid": decoding.tiles.strips * decoding.tiles.per_strip}
    relative = {"factor_mask": decoding.factor_mask, "top": decoding.top, "factors": factors}
    return [
        _TILE_CODES.launch(spec, weight, **common | a_block_a_tile),
        _TILE_TERMS.launch(spec, weight, **common | relative),
    ]


def _check_untile(spec: Spec, decoding: Decoding) -> Outputs:
    new = {n: ((spec.parts[n].size,), spec.parts[n].dtypes[0]) for n in decoding.tiling.replaced}
    return [new.get(name) for name in spec.format.part_names]


def _plan_permute(codes: Rows, order: Rows, out: Rows, bits: int) -> Launch:
    return _PERMUTE_CODES.variant().launch(
        codes=codes, order=order, columns=order.size, bits=bits, out=out, **_a_warp_a_row(out.count)
    )


@functools.cache
def _tile_op(format: Format) -> Op:
    return Op(
        _TILE_CODES.declaration(format),
        part_operands("weight", format),
        [Operand("tiled"), Operand("factors"), Operand("misfit", updated=True)],
        options={"spec": unchecked, "decoding": unchecked},
        check=_check_tile,
        plan=_plan_tile,
    )


@functools.cache
def _untile_op(format: Format) -> Op:
    return Op(
        _UNTILE.declaration(format),
        part_operands("weight", format),
        part_operands("new", format),
        options={"spec": unchecked, "decoding": unchecked},
        check=_check_untile,
        plan=lambda weight, new, spec, decoding: _untile(weight, new, spec, decoding),
    )


declare_struct(
    "TiledWeight", "Tiles tiles; i64 rows; u32 columns, header_bytes, header_columns, gate_rows"
)
_FILE, _THREADS = "linear/tiles.cu", 256  # kThreads
_weight_kernel = functools.partial(
    WeightKernel,
    _FILE,
    formats=[each for each in OWN if each.may_tile],
    only={"kShuffled": False},
    overlaps=False,
)
_TILE_CODES = _weight_kernel("tile_codes", "TiledWeight layout; u8* tiled; u8* misfit")
_TILE_TERMS = _weight_kernel(
    "tile_terms",
    "TiledWeight layout; u32 factor_mask; float top; u8* tiled; float* factors; u8* misfit",
)
_UNTILE = _weight_kernel(
    "untile",
    "TiledWeight layout; const u8* tiled; const u32* counts; u32 matrix_rows",
    optional=("counts",),
)
_PERMUTE_CODES = built_in(
    _FILE,
    "permute_codes",
    "Rows<const u8> codes; const u32* order; u32 columns, bits; Rows<u8> out",
    overlaps=False,
)
_PERMUTE = Op(
    _PERMUTE_CODES,
    [Operand("codes", row_axis=-1), Operand("order")],
    [Operand("out", row_axis=-1)],
    options={"bits": unchecked},
    check=lambda codes: [(codes.shape, codes.dtype)],
    plan=_plan_permute,
)
