"""A tensor that is computed when it is read, and refuses to be written."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_any_only, tree_map_only

from cukern.errors import wrong_type
from cukern.runtime.tensors import Tensor


class ReadOnlyTensor(torch.Tensor):  # type: ignore[misc]
    """For `Linear.weight`. Models often ask a weight for its dtype, which must cost nothing; and a
    write to a dequantized copy, as in merging an adapter, would be lost without a word.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, shape: Sequence[int], dtype: Any, device: Any, compute: Callable[[], Tensor]
    ) -> Any:
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._compute = compute
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = (each.name for each in op._schema.arguments)
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        written = [given.get(each.name) for each in op._schema.arguments if each.is_write]
        if tree_any_only(cls, lambda _: True, written):
            _refuse()
        args, kwargs = tree_map_only(cls, lambda each: each._compute(), (args, kwargs or {}))
        result = op(*args, **kwargs)
        if not op.is_view:
            return result
        return tree_map_only(
            torch.Tensor, lambda t: cls(t.shape, t.dtype, t.device, lambda: t), result
        )

    @property
    def data(self) -> "ReadOnlyTensor":
        return self

    @data.setter
    def data(self, value: object) -> None:
        _refuse()

    def __repr__(self) -> str:
        return f"ReadOnlyTensor({self._compute()!r})"


def _refuse() -> NoReturn:
    cure = "Change a clone(), and make a new layer from that"
    raise wrong_type("weight", "to be read only, since it is quantized", f"a write. {cure}")
