"""A quantized array: codes, their scales, and what it takes to decode them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from cukern.errors import DeviceError, import_extra, type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, ceil_div, integer, product, require
from cukern.values import FLOAT32, INT8, UINT8, Array, DType, Shape, float_dtype, require_dtype

BITS = {"nf4": 4, "fp4": 4, "dynamic8": 8, "int8": 8}
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
PARTS = ("codes", "scales", "table", "nested_scales", "nested_table", "nested_offset")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedArray:
    """An array in one of bitsandbytes' formats, on the host or on one GPU.

    Its parts are flat arrays, all NumPy or all CuPy; docs/formats.md describes them. Their sizes
    are checked against `shape` here, so that no kernel can read past them.
    """

    format: str
    shape: Shape
    dtype: DType
    """What `dequantize` returns by default."""
    block_size: int
    """How many elements share a scale: for int8, a whole row."""
    codes: Array
    scales: Array
    table: Array = None
    nested_scales: Array = None
    nested_table: Array = None
    nested_offset: Array = None
    nested_block_size: int = 256
    """How many scales share a nested scale."""

    def __post_init__(self) -> None:
        if not isinstance(self.format, str) or self.format not in BITS:
            raise wrong_value("format", "one of " + ", ".join(BITS), repr(self.format))
        if not isinstance(self.shape, tuple | list):
            raise wrong_type("shape", "a tuple of integers", repr(self.shape))
        settled = {
            "shape": tuple(integer("shape", dim, 0, INT64_MAX) for dim in self.shape),
            "dtype": float_dtype("dtype", self.dtype),
            "block_size": integer("block_size", self.block_size, 0, INT64_MAX),
            "nested_block_size": _block_size("nested_block_size", self.nested_block_size),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        self._check_parts(self._int8_parts() if self.format == "int8" else self._blockwise_parts())

    @property
    def nested(self) -> bool:
        """Whether the scales are quantized too."""
        return self.nested_scales is not None

    @property
    def nbytes(self) -> int:
        """The bytes of all the parts."""
        return sum(part.nbytes for part in self._parts().values())

    def to_device(self, device: int | None = None) -> Self:
        """This array on GPU number `device` (default: the current one), ready for any stream."""
        return self._with_parts(lambda part: upload(part, device))

    def to_host(self) -> Self:
        """This array with NumPy parts."""
        return self._with_parts(lambda part: part if isinstance(part, np.ndarray) else part.get())

    def __repr__(self) -> str:
        return (
            f"QuantizedArray(format={self.format!r}, shape={self.shape}, dtype={self.dtype}, "
            f"block_size={self.block_size}, nested={self.nested}, device={_place(self.codes)!r})"
        )

    def _parts(self) -> dict[str, Array]:
        return {name: part for name in PARTS if (part := getattr(self, name)) is not None}

    def _with_parts(self, move: Callable[[Array], Array]) -> Self:
        return dataclasses.replace(self, **{n: move(part) for n, part in self._parts().items()})

    def _int8_parts(self) -> dict[str, tuple[DType, int]]:
        if not self.shape:
            raise wrong_value("shape", "at least one axis for int8", self.shape)
        if self.block_size != self.shape[-1]:
            raise wrong_value("block_size", f"the row length {self.shape[-1]}", self.block_size)
        return {
            "codes": (INT8, product(*self.shape)),
            "scales": (FLOAT32, product(*self.shape[:-1])),
        }

    def _blockwise_parts(self) -> dict[str, tuple[DType, int]]:
        size, bits = product(*self.shape), BITS[self.format]
        blocks = ceil_div(size, _block_size("block_size", self.block_size))
        parts = {
            "codes": (UINT8, ceil_div(size * bits, 8)),
            "scales": (UINT8 if self.nested else FLOAT32, blocks),
            "table": (FLOAT32, 2**bits),
        }
        if self.nested:
            parts["nested_scales"] = (FLOAT32, ceil_div(blocks, self.nested_block_size))
            parts["nested_table"] = (FLOAT32, 256)
            parts["nested_offset"] = (FLOAT32, 1)
        return parts

    def _check_parts(self, expected: dict[str, tuple[DType, int]]) -> None:
        for name in self._parts().keys() - expected.keys():
            raise wrong_value(name, f"None for this {self.format} array", "an array")
        for name, (dtype, size) in expected.items():
            part = getattr(self, name)
            if _place(part) is None:
                raise wrong_type(name, "a NumPy or CuPy array", type_name(part))
            if _place(part) != _place(self.codes):
                raise wrong_value(name, f"an array on {_place(self.codes)}", _place(part))
            require_dtype(name, part.dtype, dtype)
            require(name, (size,), part.shape)


def _block_size(name: str, value: object) -> int:
    size = integer(name, value, 0, INT64_MAX)
    if size not in BLOCK_SIZES:
        raise wrong_value(name, "a power of two from 32 to 4096", size)
    return size


def _place(part: Any) -> str | None:
    if isinstance(part, np.ndarray):
        return "cpu"
    number = getattr(getattr(part, "device", None), "id", None)
    return f"cuda:{number}" if number is not None and hasattr(part, "get") else None


def count_gpus() -> int:
    """How many GPUs CuPy can use. Raises, with the driver's reason, if there are none."""
    runtime = import_extra("cupy").cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(f"no usable GPU ({error})") from error


def upload(array: Array, device: int | None) -> Array:
    """`array` on a GPU. The copy is complete on return, so that any stream may read it."""
    cupy, count = import_extra("cupy"), count_gpus()
    if device is not None:
        device = integer("device", device, 0, count - 1)
    with cupy.cuda.Device(device):
        if not isinstance(array, np.ndarray):
            if array.device.id == cupy.cuda.runtime.getDevice():
                return array
            array = array.get()
        # Given no axes, asarray would compile a kernel, which a machine with a bundle cannot.
        return cupy.asarray(np.atleast_1d(array), blocking=True).reshape(array.shape)
