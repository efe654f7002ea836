"""What a Dask cluster needs to move CuPy arrays of bfloat16."""

import contextlib
import functools
from typing import Any

import numpy as np

from cukern.devices import upload
from cukern.errors import MissingDependencyError, import_extra, type_name, wrong_type
from cukern.ops.experts import Experts
from cukern.ops.quantized_linear import QuantizedLinear
from cukern.quantized import QuantizedArray
from cukern.values import BFLOAT16, Array

_distributed = import_extra("distributed")
_protocol = import_extra("distributed.protocol")


def register(client: Any) -> Any:
    """Make this process and all workers of `client`, later ones too, keep CuPy arrays' dtypes.

    Dask sends a dtype as its array-interface code, which for bfloat16 says only "two bytes". The
    scheduler also learns the sizes of quantized arrays and layers.
    With an asynchronous client, await this.
    """
    if not isinstance(client, _distributed.Client):
        raise wrong_type("client", "a distributed.Client", type_name(client))
    _teach_dask()
    return client.register_plugin(_Plugin(), name="cukern")


class _Plugin(_distributed.WorkerPlugin):  # type: ignore[misc, name-defined]
    def setup(self, worker: Any) -> None:
        _teach_dask()


@functools.cache
def _teach_dask() -> None:
    sizeof = import_extra("dask.sizeof").sizeof
    sizeof.register((QuantizedArray, QuantizedLinear, Experts), lambda each: each.nbytes)
    try:
        ndarray = import_extra("cupy").ndarray
    except MissingDependencyError:  # then this process has no such arrays
        return
    # Dask would import its own on first use, in place of these. They need Numba or RMM.
    with contextlib.suppress(ImportError):
        from distributed.protocol.cupy import cuda_serialize_cupy_ndarray

        named = functools.partial(_named, cuda_serialize_cupy_ndarray)
        _protocol.cuda_serialize.register(ndarray, named)
    _protocol.dask_serialize.register(ndarray, _through_host)
    _protocol.dask_deserialize.register(ndarray, _from_host)


def _named(serialize: Any, array: Array) -> Any:
    """For transports that go from GPU to GPU."""
    header, frames = serialize(array)
    return header | ({"typestr": BFLOAT16.name} if array.dtype == BFLOAT16 else {}), frames


def _through_host(array: Array) -> Any:
    return _protocol.dask_serialize.dispatch(np.ndarray)(array.get(order="A"))


def _from_host(header: dict[str, Any], frames: list[Any]) -> Array:
    return upload(_protocol.dask_deserialize.dispatch(np.ndarray)(header, frames), None)
