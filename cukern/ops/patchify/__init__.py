"""From pixels to a vision transformer's patches."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import ArrayLike, DTypeLike

from cukern import reference
from cukern.errors import import_extra, wrong_type, wrong_value
from cukern.geometry import ceil_div, integer
from cukern.ops.patchify import patches
from cukern.ops.patchify.image import MAX_CHANNELS, Image
from cukern.ops.patchify.patches import Grid, Patches, channels_of
from cukern.ops.patchify.resize import Resize
from cukern.reference.patchify import each_size
from cukern.reference.resize import release_of
from cukern.runtime.declaration import Launch
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, Scratch, types_of, unchecked
from cukern.runtime.operands import Operand, Overlaps, address_of, require_output
from cukern.runtime.placement import common_device, with_native, with_views
from cukern.runtime.target import Target
from cukern.sizes import MAX_SIDE
from cukern.values import UINT8, Array, DType, Shape, finite, float_dtype, real, require_dtype

Size = Sequence[int] | np.ndarray
Key = tuple[tuple[Any, ...], tuple[Any, ...]]

_MAX_COLUMNS = 2**30
_LEAST, _MOST = 1e-12, 1e12  # so that nothing in Channel::normalise overflows or underflows


def patchify(
    frames: Array | Sequence[Array],
    *,
    patch_size: int,
    mean: ArrayLike,
    std: ArrayLike,
    temporal_patch_size: int = 2,
    merge_size: int = 2,
    size: Size | Sequence[Size | None] | None = None,
    order: str = "cthw",
    dtype: DTypeLike = bfloat16,
    pillow: str | None = None,
    out: Array | None = None,
    stream: Any = None,
) -> tuple[Array, Any]:
    """(frames / 255 - mean) / std, as a row for each patch in merge-group order; and (t, h, w).

    `frames` is uint8, (H, W, C) or (frames, H, W, C). It is first resized to `size`, a (height,
    width), with the bytes of Pillow's bicubic: of the release `pillow`, or else the one installed.
    The last frame is repeated to fill a temporal patch.

    A list of such arrays gives all their rows in one array, and a list of grids. `size` may then be
    a list too.
    """
    mean, std = _hashable(mean), _hashable(std)
    key = _key((patch_size, temporal_patch_size, merge_size, mean, std, order, dtype, pillow))
    if isinstance(frames, list | tuple):
        return _several(frames, each_size(size, len(frames)), key, out, stream)
    sides = _sides(size)

    def run(view: Array) -> tuple[Array, Grid]:
        result = _OP.run([view, out], (key, sides), stream)[0]
        return result, _grid(view.shape, sides, int(patch_size), int(temporal_patch_size))

    return with_native("frames", frames, stream, run)


def _several(
    images: Sequence[Array], sizes: list[Any], key: Key, out: Array, stream: Any
) -> tuple[Array, list[Grid]]:
    """Checks them all, and then runs each as a call of its own, whose plan any list can reuse."""
    if not images:
        raise wrong_value("frames", "at least one image", "an empty list")
    if len(sizes) != len(images):
        raise wrong_value("size", f"one for each of {len(images)} images", len(sizes))
    names = [f"frames[{i}]" for i in range(len(images))]
    arrays = dict(zip(names, images, strict=True)) | ({} if out is None else {"out": out})
    device, sizes, options = common_device(arrays), [*map(_sides, sizes)], _options("options", key)

    def run(views: Mapping[str, Array]) -> tuple[Array, list[Grid]]:
        frames, dtype = [views[name] for name in names], options.dtype
        each = zip(names, map(Layout.of, frames), sizes, strict=True)
        shapes = [_result_shape(name, layout, options, size) for name, layout, size in each]
        for name, image in zip(names, frames, strict=True):
            if image.shape[-1] != (channels := frames[0].shape[-1]):
                raise wrong_value(name, f"{channels} channels, like frames[0]", image.shape[-1])
        shape = (sum(rows for rows, _ in shapes), shapes[0][1])
        if out is None:
            result = (np if device is None else import_extra("cupy")).empty(shape, dtype)
        else:
            require_output("out", Layout.of(result := views["out"]), shape, dtype)
            layouts = [Layout.of(view) for view in views.values()]
            overlaps = Overlaps.of(list(map(Operand, views)), len(frames), layouts)
            overlaps.refuse([address_of(view) for view in views.values()])
        grids, row = [], 0
        for image, size in zip(frames, sizes, strict=True):
            grids.append(options.grid(image.shape, size))
            first, row = row, row + math.prod(grids[-1])
            _OP.run([image, result[first:row]], (key, size), stream)
        return result if out is None else out, grids

    return run(arrays) if device is None else with_views(arrays, device, stream, run, ["out"])


def _hashable(values: Any) -> Any:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return tuple(values) if isinstance(values, list) else values


def _sides(size: Any) -> Shape:
    """The checked (height, width) to resize to, or () if there is no resize."""
    if size is None:
        return ()
    if not isinstance(sides := _hashable(size), tuple) or len(sides) != 2:
        raise wrong_type("size", "(height, width) or None", repr(size))
    return integer("size", sides[0], 1, MAX_SIDE), integer("size", sides[1], 1, MAX_SIDE)


def _key(values: tuple[Any, ...]) -> Key:
    """With their types, or 28.0 would find the plan that was checked for 28."""
    return values, types_of(values)


def _grid(shape: Shape, size: Shape, side: int, depth: int) -> Grid:
    height, width = size or shape[-3:-1]
    return ceil_div((1, *shape)[-4], depth), height // side, width // side


class Options(NamedTuple):
    patch_size: int
    temporal_patch_size: int
    merge_size: int
    mean: float | tuple[float, ...]
    std: float | tuple[float, ...]
    order: str
    dtype: DType
    pillow: str | None

    def grid(self, shape: Shape, size: Shape) -> Grid:
        return _grid(shape, size, self.patch_size, self.temporal_patch_size)


def _options(_: str, given: Key) -> Options:
    (side, depth, merge, mean, std, order, dtype, pillow), _types = given
    if not isinstance(order, str) or order not in ("cthw", "thwc"):
        raise wrong_value("order", '"cthw" or "thwc"', repr(order))
    is_release = isinstance(pillow, str) and re.match(r"[0-9]{1,4}(\.|$)", pillow)
    if pillow is not None and not is_release:
        raise wrong_value("pillow", 'a release such as "12.3", or None', repr(pillow))
    return Options(
        integer("patch_size", side, 1, MAX_SIDE),
        integer("temporal_patch_size", depth, 1, MAX_SIDE),
        integer("merge_size", merge, 1, MAX_SIDE),
        tuple(map(_mean, mean)) if isinstance(mean, tuple) else _mean(mean),
        tuple(map(_std, std)) if isinstance(std, tuple) else _std(std),
        order,
        float_dtype("dtype", dtype),
        pillow,
    )


def _mean(value: Any) -> float:
    if (value := real("mean", value)) and not _LEAST <= abs(value) <= _MOST:
        raise wrong_value("mean", f"0, or a magnitude from {_LEAST:g} to {_MOST:g}", value)
    return finite("mean", value)


def _std(value: Any) -> float:
    if not _LEAST <= (value := real("std", value)) <= _MOST:
        raise wrong_value("std", f"a number from {_LEAST:g} to {_MOST:g}", value)
    return float(value)


def _result_shape(name: str, frames: Layout, options: Options, size: Shape) -> Shape:
    require_dtype(name, frames.dtype, UINT8)
    shape, side = frames.shape, options.patch_size
    if len(shape) not in (3, 4):
        cure = "; grey[..., None] has one channel" * (len(shape) == 2)
        raise wrong_value(name, "shape (H, W, C) or (frames, H, W, C)", f"{shape}{cure}")
    channels = shape[-1]
    for label, values in (("mean", options.mean), ("std", options.std)):
        if isinstance(values, tuple) and len(values) != channels:
            where = f"the last axis of {name}, whose shape is {shape}"
            expected = f"a value for each of the {channels} channels on {where}"
            raise wrong_value(label, expected, len(values))
    if not 1 <= channels <= MAX_CHANNELS:
        raise wrong_value(name, f"1 to {MAX_CHANNELS} channels on the last axis", f"shape {shape}")
    if max(shape) > MAX_SIDE:
        raise wrong_value(name, f"no axis longer than {MAX_SIDE}", f"shape {shape}")
    if size and not all(shape[-3:]):
        raise wrong_value(name, "some pixels to resize", f"shape {shape}")

    unit, sides = side * options.merge_size, size or shape[-3:-1]
    if any(each % unit for each in sides):
        expected = f"a height and a width that are multiples of patch_size * merge_size, {unit}"
        raise wrong_value("size" if size else name, expected, f"{sides}; see fit_size")
    if (columns := channels * options.temporal_patch_size * side**2) > _MAX_COLUMNS:
        raise wrong_value("patch_size", f"a patch of at most {_MAX_COLUMNS} values", columns)
    t, h, w = options.grid(shape, size)
    return t * h * w, columns


def _plan(
    target: Target, frames: Image, out: Rows, options: Options, size: Shape, scratch: Scratch
) -> list[Launch]:
    side, depth, merge, mean, std, order, _dtype, pillow = options
    count = frames.planes * frames.channels
    t, h, w = options.grid((frames.frames, frames.height, frames.width, count), size)
    form = Patches(side, merge, depth, count, order == "thwc", t, h, w)
    channels = channels_of(*(v if isinstance(v, tuple) else (v,) * count for v in (mean, std)))
    resize = Resize(frames, (h * side, w * side), release_of(pillow), scratch)
    return patches.plan(target, resize, form, channels, out)


def _check(frames: Layout, options: Options, size: Shape) -> Outputs:
    return [(_result_shape("frames", frames, options, size), options.dtype)]


def _reference(frames: Array, options: Options, size: Shape) -> Array:
    return reference.patchify(frames, **options._asdict(), size=size or None)[0]


_OP = Op(
    patches.ELEMENTS,
    [Operand("frames", view=Image.of)],
    [Operand("out", row_axis=1)],
    options={"options": _options, "size": unchecked},
    sizes=["size"],
    check=_check,
    plan=_plan,
    reference=_reference,
)
