"""What a Dask cluster needs to move CuPy arrays of bfloat16."""

import contextlib
import functools
from typing import Any

import numpy as np
from distributed import Client, WorkerPlugin
from distributed.protocol import cuda_serialize, dask_deserialize, dask_serialize

from cukern.devices import upload
from cukern.errors import MissingDependencyError, import_extra, type_name, wrong_type
from cukern.values import BFLOAT16, Array


def register(client: Client) -> Any:
    """Make this process and all workers of `client`, later ones too, keep CuPy arrays' dtypes.

    Dask sends a dtype as its array-interface code, which for bfloat16 says only "two bytes". With
    an asynchronous client, await the result.
    """
    if not isinstance(client, Client):
        raise wrong_type("client", "a distributed.Client", type_name(client))
    _replace_serializers()
    return client.register_plugin(_Plugin(), name="cukern")


class _Plugin(WorkerPlugin):  # type: ignore[misc]
    def setup(self, worker: Any) -> None:
        _replace_serializers()


@functools.cache
def _replace_serializers() -> None:
    try:
        ndarray = import_extra("cupy").ndarray
    except MissingDependencyError:  # then this process has no such arrays
        return
    # Dask would import its own on first use, in place of these. They need Numba or RMM.
    with contextlib.suppress(ImportError):
        from distributed.protocol.cupy import cuda_serialize_cupy_ndarray

        cuda_serialize.register(ndarray, functools.partial(_named, cuda_serialize_cupy_ndarray))
    dask_serialize.register(ndarray, _through_host)
    dask_deserialize.register(ndarray, _from_host)


def _named(serialize: Any, array: Array) -> Any:
    """For transports that go from GPU to GPU."""
    header, frames = serialize(array)
    return header | ({"typestr": BFLOAT16.name} if array.dtype == BFLOAT16 else {}), frames


def _through_host(array: Array) -> Any:
    return dask_serialize.dispatch(np.ndarray)(array.get(order="A"))


def _from_host(header: dict[str, Any], frames: list[Any]) -> Array:
    return upload(dask_deserialize.dispatch(np.ndarray)(header, frames), None)
