"""A quantized array: codes, their scales, and what it takes to decode them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from cukern import display, indexing
from cukern.devices import download, place_of, upload
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, array_shape, ceil_div, integer, product, require
from cukern.tables import BITS
from cukern.text import bits_text, size_text
from cukern.values import FLOAT32, INT8, UINT8, Array, DType, Shape, float_dtype, require_dtype

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
NESTED_BLOCK_SIZE = 256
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
    nested_block_size: int = NESTED_BLOCK_SIZE
    """How many scales share a nested scale."""
    _spelling: dict[str, Any] | None = None
    """What its file had where a file has a choice, so that it saves back to the same bytes."""

    def __post_init__(self) -> None:
        settled = {
            "format": known_format(self.format),
            "shape": array_shape("shape", self.shape),
            "dtype": float_dtype("dtype", self.dtype),
            "block_size": integer("block_size", self.block_size, 0, INT64_MAX),
            "nested_block_size": known_block_size("nested_block_size", self.nested_block_size),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        self._check_block_size()
        self._check_parts()

    @property
    def nested(self) -> bool:
        """Whether the scales are quantized too."""
        return self.nested_scales is not None

    @property
    def nbytes(self) -> int:
        """The bytes of all the parts."""
        return sum(part.nbytes for part in parts_of(self).values())

    def to_device(self, device: int | None = None) -> Self:
        """This array on GPU number `device` (default: the current one), ready for any stream."""
        return self._with_parts(lambda part: upload(part, device))

    def to_host(self) -> Self:
        """This array with NumPy parts."""
        return self._with_parts(download)

    def __getitem__(self, index: Any) -> Self:
        """Whole rows that follow one another, as in q[3], q[8:16] or q[expert, :8]."""
        return dataclasses.replace(self, _spelling=None, **indexing.select(self, index))

    def __iter__(self) -> Iterator[Self]:
        if len(self.shape) < 2:
            raise wrong_type("iteration", "an array of rows", f"shape {self.shape}")
        return (self[index] for index in range(self.shape[0]))

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise wrong_type("array", "values, such as cukern.dequantize gives", "a QuantizedArray")

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the checks again; and from a GPU, to the current one of the new process."""
        if place_of(self.codes) != "cpu":
            return type(self).to_device, (self.to_host(),)
        return functools.partial(type(self), **vars(self)), ()

    def __repr__(self) -> str:
        return (
            f"QuantizedArray(format={self.format!r}, shape={self.shape}, dtype={self.dtype}, "
            f"block_size={self.block_size}, nested={self.nested}, nbytes={self.nbytes:_}, "
            f"device={place_of(self.codes)!r})"
        )

    def _repr_html_(self) -> str:
        facts = [
            self.format + " nested" * self.nested,
            f"{self.shape} {self.dtype}",
            "a scale a row" if self.format == "int8" else f"blocks of {self.block_size}",
            size_text(self.nbytes),
            *[f"{bits_text(self.nbytes, product(*self.shape))} bits a weight"] * all(self.shape),
            f"on {place_of(self.codes)}",
        ]
        rows = [
            (display.code(name), part.dtype, f"{part.size:,}", size_text(part.nbytes))
            for name, part in parts_of(self).items()
        ]
        parts = display.table([("part", "dtype", "elements", "size"), *rows], left=2)
        return display.card("QuantizedArray", facts, parts)

    def _with_parts(self, move: Callable[[Array], Array]) -> Self:
        return dataclasses.replace(self, **{n: move(part) for n, part in parts_of(self).items()})

    def _check_block_size(self) -> None:
        if self.format != "int8":
            # Rows that start inside a block can need smaller ones than any that a file has.
            if self.block_size.bit_count() != 1 or self.block_size > BLOCK_SIZES[-1]:
                raise wrong_value("block_size", "a power of two up to 4096", self.block_size)
        elif not self.shape:
            raise wrong_value("shape", "at least one axis for int8", self.shape)
        elif self.block_size != self.shape[-1]:
            raise wrong_value("block_size", f"the row length {self.shape[-1]}", self.block_size)

    def _check_parts(self) -> None:
        nesting = self.nested_block_size if self.nested else None
        expected = parts_for(self.format, self.shape, self.block_size, nesting)
        for name in parts_of(self).keys() - expected.keys():
            raise wrong_value(name, f"None for this {self.format} array", "an array")
        home = place_of(self.codes)
        for name, (shape, dtype) in expected.items():
            part = getattr(self, name)
            if (place := place_of(part)) is None:
                raise wrong_type(name, "a NumPy or CuPy array", type_name(part))
            if place != home:
                raise wrong_value(name, f"an array on {home}", place)
            require_dtype(name, part.dtype, dtype)
            require(name, shape, part.shape)


def parts_of(q: QuantizedArray) -> dict[str, Array]:
    return {name: part for name in PARTS if (part := getattr(q, name)) is not None}


def parts_for(
    format: str, shape: Shape, block_size: int, nested_block_size: int | None
) -> dict[str, tuple[Shape, DType]]:
    """The shape and dtype of each part of such an array."""
    size, bits = product(*shape), BITS[format]
    if format == "int8":
        return {"codes": ((size,), INT8), "scales": ((product(*shape[:-1]),), FLOAT32)}
    blocks = ceil_div(size, block_size)
    parts: dict[str, tuple[Shape, DType]] = {
        "codes": ((ceil_div(size * bits, 8),), UINT8),
        "scales": ((blocks,), UINT8 if nested_block_size else FLOAT32),
        "table": ((2**bits,), FLOAT32),
    }
    if nested_block_size:
        parts["nested_scales"] = ((ceil_div(blocks, nested_block_size),), FLOAT32)
        parts["nested_table"] = ((256,), FLOAT32)
        parts["nested_offset"] = ((1,), FLOAT32)
    return parts


def known_format(value: object) -> str:
    if not isinstance(value, str) or value not in BITS:
        raise wrong_value("format", "one of " + ", ".join(BITS), repr(value))
    return value


def known_block_size(name: str, value: object) -> int:
    size = integer(name, value, 0, INT64_MAX)
    if size not in BLOCK_SIZES:
        raise wrong_value(name, "a power of two from 32 to 4096", size)
    return size
