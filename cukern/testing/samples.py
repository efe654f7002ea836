"""Recipes for a call's arrays. They are small, so they shrink quickly and print as code."""

import dataclasses
from typing import Any

import numpy as np

from cukern import reference
from cukern.errors import wrong_type, wrong_value
from cukern.geometry import array_shape, integer
from cukern.quantized import QuantizedArray, known_block_size
from cukern.quantized.formats import ABSMAX, known_format
from cukern.testing.data import FLOAT_KINDS, INTEGER_KINDS, random_quantized, random_values
from cukern.testing.layouts import distinct_shape, known_layout
from cukern.values import (
    FLOAT8S,
    FLOATS,
    DType,
    Shape,
    dtype_or_none,
    finite,
    flag,
    float_dtype,
    one_of,
)

MAX_SEED = 2**32 - 1


def numeric_dtype(value: Any) -> DType:
    dtype = dtype_or_none(value)
    if dtype is None or not (
        dtype.kind in "iuc" or dtype in (*FLOATS, *FLOAT8S.values(), np.float64)
    ):
        raise wrong_type("dtype", "one of floats, integers or complex numbers", repr(value))
    return dtype


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    shape: Shape
    dtype: Any
    _: dataclasses.KW_ONLY
    layout: str = "dense"

    def __post_init__(self) -> None:
        shape = (self.shape,) if isinstance(self.shape, int) else self.shape
        self._settle(shape=array_shape("shape", shape), dtype=numeric_dtype(self.dtype))

    def __repr__(self) -> str:
        """With only what differs from the defaults."""
        fields = [(f, getattr(self, f.name)) for f in dataclasses.fields(self) if f.kw_only]
        rest = "".join(f", {f.name}={value!r}" for f, value in fields if value != f.default)
        return f"{type(self).__name__}({self.shape}, {self.dtype.name!r}{rest})"

    def _settle(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True, repr=False)
class Output(Recipe):
    """An array for the function to fill. It comes poisoned."""

    def __post_init__(self) -> None:
        super().__post_init__()
        known_layout(self.layout, written=True)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Sample(Recipe):
    """An input: random `values` of one kind, times `scale`. With `in_place`, an output too."""

    values: str = "normal"
    scale: float = 1.0
    seed: int = 0
    in_place: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(
            scale=finite("scale", self.scale),
            seed=integer("seed", self.seed, 0, MAX_SEED),
            in_place=flag("in_place", self.in_place),
        )
        known_layout(self.layout, written=self.in_place)
        one_of("values", self.values, INTEGER_KINDS if self.dtype.kind in "iu" else FLOAT_KINDS)

    def make(self) -> np.ndarray:
        """The values, as a new dense NumPy array."""
        distinct = distinct_shape(self.layout, self.shape)
        values = random_values(self.values, distinct, self.dtype, self.seed, self.scale)
        return values if distinct == self.shape else np.broadcast_to(values, self.shape).copy()


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class QuantizedSample(Recipe):
    """A quantized input, with each part in `layout`.

    It is what `quantize` makes of such `values`; or with "codes", random codes, scales and tables.
    A format that `quantize` does not make always has those.
    """

    format: str = "nf4"
    block_size: int = 64
    nested: bool = False
    values: str = "normal"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle(
            dtype=float_dtype("dtype", self.dtype),
            block_size=known_block_size("block_size", self.block_size),
            nested=flag("nested", self.nested),
            seed=integer("seed", self.seed, 0, MAX_SEED),
        )
        known_layout(self.layout, written=True)
        one_of("values", self.values, (*FLOAT_KINDS, "codes"))
        format = known_format("format", self.format)
        spec = format.spec(self.shape, self.block_size, self.nested)
        if spec.nested != self.nested or (format.per_row and not self.shape):
            expected = f"another than {self.format}, if nested or with no axes"
            raise wrong_value("format", expected, self.format)
        format.parts(spec)  # refuses a shape that the format cannot have

    def make(self) -> QuantizedArray:
        """The array, on the host."""
        options: dict[str, Any] = {"block_size": self.block_size, "nested": self.nested}
        if self.values == "codes" or known_format("format", self.format) not in ABSMAX:
            options |= {"dtype": self.dtype, "seed": self.seed}
            return random_quantized(self.shape, self.format, **options)
        values = random_values(self.values, self.shape, self.dtype, self.seed)
        return reference.quantize(values, self.format, **options)
