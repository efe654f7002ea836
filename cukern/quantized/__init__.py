"""A quantized array: codes, their scales, and what it takes to decode them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from cukern import display
from cukern.devices import download, place_of, upload
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.geometry import INT64_MAX, array_shape, integer, product, require
from cukern.quantized.formats import known_format
from cukern.quantized.formats.format import NESTED_BLOCK_SIZE, Spec
from cukern.quantized.indexing import locate
from cukern.values import Array, DType, Shape, float_dtype, require_dtype

BLOCK_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_MEMBERS = ("codes", "scales", "table", "nested_scales", "nested_table", "nested_offset")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantizedArray:
    """An array in a quantized format, on the host or on one GPU.

    Its parts are flat arrays, all NumPy or all CuPy; docs/formats.md describes them. Their sizes
    are checked against `shape` here, so that no kernel can read past them.
    """

    format: str
    shape: Shape
    dtype: DType
    """What `dequantize` returns by default."""
    block_size: int
    """How many elements share a scale: for int8, a whole row; for GGUF, a block of its type."""
    codes: Array
    scales: Array = None
    table: Array = None
    nested_scales: Array = None
    nested_table: Array = None
    nested_offset: Array = None
    nested_block_size: int = NESTED_BLOCK_SIZE
    """How many scales share a nested scale."""
    other_parts: Mapping[str, Array] | None = None
    """Those of a format's parts that have no member above, such as zero points."""
    _spelling: dict[str, Any] | None = None
    """What its file had where a file has a choice, so that it saves back to the same bytes."""
    if TYPE_CHECKING:  # these follow from the fields
        spec: Spec = dataclasses.field(init=False)
        parts: MappingProxyType[str, Array] = dataclasses.field(init=False)
        """Every part that its format may have, in order, with None for those that it lacks."""

    def __post_init__(self) -> None:
        format, given = known_format("format", self.format), parts_of(self)
        vars(self).update(
            shape=array_shape("shape", self.shape),
            dtype=float_dtype("dtype", self.dtype),
            block_size=integer("block_size", self.block_size, 0, INT64_MAX),
            nested_block_size=known_block_size("nested_block_size", self.nested_block_size),
        )
        spec = Spec(format, self.shape, self.block_size, self.nested, self.nested_block_size)
        parts = MappingProxyType(dict.fromkeys(format.part_names) | given)
        vars(self).update(spec=spec, parts=parts)
        self._check_parts(given)

    @classmethod
    def assemble(cls, spec: Spec, dtype: DType, parts: Mapping[str, Array], **more: Any) -> Self:
        """The array that has this `spec` and these `parts`."""
        members = {**parts}
        others = {name: members.pop(name) for name in parts if name not in _MEMBERS}
        return cls(
            format=spec.format.name,
            shape=spec.shape,
            dtype=dtype,
            block_size=spec.block_size,
            nested_block_size=spec.nested_block_size,
            other_parts=others or None,
            **members,
            **more,
        )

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
        return self.with_parts({n: upload(part, device) for n, part in parts_of(self).items()})

    def to_host(self) -> Self:
        """This array with NumPy parts."""
        return self.with_parts({n: download(part) for n, part in parts_of(self).items()})

    def with_parts(self, parts: Mapping[str, Array]) -> Self:
        """This array, with `parts` in place of all its own."""
        return self.assemble(self.spec, self.dtype, parts, _spelling=self._spelling)

    def __getitem__(self, index: Any) -> "QuantizedArray":
        """Whole rows that follow one another, as in q[3], q[8:16] or q[expert, :8]."""
        return self.spec.format.rows(self, *locate(self.shape, index))

    def __iter__(self) -> Iterator["QuantizedArray"]:
        if len(self.shape) < 2:
            raise wrong_type("iteration", "an array of rows", f"shape {self.shape}")
        return (self[index] for index in range(self.shape[0]))

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise wrong_type("array", "values, such as cukern.dequantize gives", "a QuantizedArray")

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the checks again; and from a GPU, to the current one of the new process."""
        if place_of(self.codes) != "cpu":
            return type(self).to_device, (self.to_host(),)
        return functools.partial(type(self), **arguments_of(self)), ()

    def __repr__(self) -> str:
        return (
            f"QuantizedArray(format={self.format!r}, shape={self.shape}, dtype={self.dtype}, "
            f"block_size={self.block_size}, nested={self.nested}, nbytes={self.nbytes:_}, "
            f"device={place_of(self.codes)!r})"
        )

    def _repr_html_(self) -> str:
        bits = display.bits_text(self.nbytes, product(*self.shape))
        facts = [
            self.format + " nested" * self.nested,
            f"{self.shape} {self.dtype}",
            "a scale a row" if self.spec.format.per_row else f"blocks of {self.block_size}",
            display.size_text(self.nbytes),
            *[f"{bits} bits a weight"] * all(self.shape),
            f"on {place_of(self.codes)}",
        ]
        rows = [
            (display.code(name), part.dtype, f"{part.size:,}", display.size_text(part.nbytes))
            for name, part in parts_of(self).items()
        ]
        parts = display.table([("part", "dtype", "elements", "size"), *rows], left=2)
        return display.card("QuantizedArray", facts, parts)

    def _check_parts(self, given: Mapping[str, Array]) -> None:
        expected, home = self.spec.parts, place_of(self.codes)
        for name in given.keys() - expected.keys():
            raise wrong_value(name, f"None for this {self.format} array", "an array")
        for name, wanted in expected.items():
            if (part := given.get(name)) is None and wanted.optional:
                continue
            if part is None or (place := place_of(part)) is None:
                raise wrong_type(name, "a NumPy or CuPy array", type_name(part))
            if place != home:
                raise wrong_value(name, f"an array on {home}", place)
            require_dtype(name, part.dtype, *wanted.dtypes)
            if not (wanted.broadcasts and part.shape == (1,)):
                require(name, (wanted.size,), part.shape)


def arguments_of(q: QuantizedArray) -> dict[str, Any]:
    return {each.name: getattr(q, each.name) for each in dataclasses.fields(q)}


def parts_of(q: QuantizedArray) -> dict[str, Array]:
    """The parts that it has."""
    parts = {name: part for name in _MEMBERS if (part := getattr(q, name)) is not None}
    if q.other_parts:
        parts |= {name: part for name, part in q.other_parts.items() if part is not None}
    return parts


def known_block_size(name: str, value: object) -> int:
    size = integer(name, value, 0, INT64_MAX)
    if size not in BLOCK_SIZES:
        raise wrong_value(name, "a power of two from 32 to 4096", size)
    return size
