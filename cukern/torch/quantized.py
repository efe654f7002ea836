"""A quantized array whose parts are tensors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from cukern.devices import place_of
from cukern.errors import type_name, wrong_type
from cukern.ops.repack import copy
from cukern.quantized import QuantizedArray, parts_of
from cukern.quantized.formats import known_format
from cukern.quantized.formats.format import NESTED_BLOCK_SIZE, Spec
from cukern.runtime import placement, tensors
from cukern.runtime.tensors import Tensor
from cukern.torch.views import as_tensor, common_device, torch_dtype, with_arrays
from cukern.values import UINT8, Array, Shape


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """A QuantizedArray for PyTorch. Each op checks the parts against the shape."""

    format: str
    shape: Shape
    dtype: Any
    """What `dequantize` returns by default."""
    block_size: int
    parts: dict[str, Tensor]
    """Its codes, scales and any other parts, by their names in docs/formats.md."""
    nested_block_size: int = NESTED_BLOCK_SIZE

    @classmethod
    def from_array(cls, q: QuantizedArray) -> "QuantizedTensor":
        """It shares a GPU array's memory."""
        if not isinstance(q, QuantizedArray):
            raise wrong_type("q", "a QuantizedArray", type_name(q))
        return cls.like(q, {name: tensor_of(part) for name, part in parts_of(q).items()})

    @classmethod
    def like(cls, q: QuantizedArray, parts: dict[str, Tensor]) -> "QuantizedTensor":
        return cls(
            q.format, q.shape, torch_dtype(q.dtype), q.block_size, parts, q.nested_block_size
        )

    def to_array(self) -> QuantizedArray:
        """With the same memory. On a GPU it is ready for CuPy's current stream."""
        if (device := common_device(self.parts)).type == "cuda":
            return placement.with_views(self.parts, device.index, None, self.assemble)
        return with_arrays(self.parts, self.assemble)

    def assemble(self, parts: Mapping[str, Array]) -> QuantizedArray:
        """The array that is like this one, and has NumPy or CuPy `parts`."""
        format, nested = known_format("format", self.format), "nested_scales" in parts
        spec = Spec(format, self.shape, self.block_size, nested, self.nested_block_size)
        return QuantizedArray.assemble(spec, tensors.numpy_dtype("dtype", self.dtype), parts)

    def to(self, device: Any) -> "QuantizedTensor":
        place = torch.device(device)  # and so never a dtype, which would spoil the parts
        return dataclasses.replace(self, parts={n: t.to(place) for n, t in self.parts.items()})

    @property
    def device(self) -> Any:
        return self.parts["codes"].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(format={self.format!r}, shape={self.shape}, dtype={self.dtype}, "
            f"block_size={self.block_size}, nbytes={self.nbytes:_}, device='{self.device}')"
        )


def tensor_of(vector: Array) -> Tensor:
    """A NumPy or CuPy vector, with the same memory if it is dense."""
    if place_of(vector) == "cpu":
        return as_tensor(vector)
    dense = vector if vector.flags.c_contiguous else copy(vector)
    return torch.from_dlpack(dense.view(UINT8)).view(torch_dtype(vector.dtype))  # for any dtype
