"""The checks of a layer's weights as the caller gives them: in one array, or in a list."""

from typing import Any, NamedTuple

import numpy as np

from cukern import reference
from cukern.devices import download
from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.geometry import require
from cukern.ops.join_rows import check_joinable
from cukern.ops.repack import copy
from cukern.quantized import QuantizedArray
from cukern.reference.experts import Matrices
from cukern.runtime.grouping import MAX_EXPERTS
from cukern.runtime.placement import common_device, with_native
from cukern.values import FLOATS, Array, DType, Shape, require_dtype

_MAX_SIDE = 2**20  # of a matrix's axes, so that the rows of all the experts are within 2^30


class LayerSpec(NamedTuple):
    """What a call is checked against."""

    experts: int
    hidden: int
    inner: int
    dtypes: tuple[DType, ...]
    """Those that x may have. A plain weight leaves only its own."""
    formats: tuple[str, str]


def native(name: str, given: Any) -> Any:
    """With CuPy's views in place of other libraries' arrays, and a list for any sequence."""
    if isinstance(given, list | tuple):
        return [native(f"{name}[{i}]", each) for i, each in enumerate(given)]
    if isinstance(given, QuantizedArray):
        return given
    return with_native(name, given, None, lambda view: view)


def native_bias(name: str, given: Array | None) -> Array | None:
    return None if given is None else with_native(name, given, None, lambda view: view)


def first_array(matrices: Matrices) -> Array:
    first = first_matrix(matrices)
    return first.codes if isinstance(first, QuantizedArray) else first


def shape_of(matrices: Any) -> Shape:
    return (len(matrices), *matrices[0].shape) if isinstance(matrices, list) else matrices.shape


def check_layer(given: reference.Experts) -> tuple[LayerSpec, int | None]:
    """Also gives the number of the arrays' GPU, or None for the host."""
    weights = {"gate_up": given.gate_up, "down": given.down}
    for name, matrices in weights.items():
        _check_matrices(name, matrices)
    experts, hidden, inner = shape_of(given.down)
    require("gate_up", (experts, 2 * inner, hidden), shape_of(given.gate_up))

    arrays = {name: first_array(matrices) for name, matrices in weights.items()}
    for name, bias in [("gate_up", given.gate_up_bias), ("down", given.down_bias)]:
        if bias is not None:
            arrays[f"{name}_bias"] = bias
            require_dtype(f"{name}_bias", bias.dtype, *FLOATS)
            require(f"{name}_bias", shape_of(weights[name])[:2], bias.shape)

    dtypes: tuple[DType, ...] = FLOATS
    formats = []
    for name, first in zip(weights, map(first_matrix, weights.values()), strict=True):
        if isinstance(first, QuantizedArray):
            formats.append(first.format)
        else:
            require_dtype(name, first.dtype, *dtypes)
            dtypes = (first.dtype,)
            formats.append(first.dtype.name)
    spec = LayerSpec(experts, hidden, inner, dtypes, (formats[0], formats[1]))
    return spec, common_device(arrays)


def new_beside(neighbour: Array, shape: Shape, dtype: DType) -> Array:
    """An empty array on the host, or else on the current GPU."""
    return (np if isinstance(neighbour, np.ndarray) else import_extra("cupy")).empty(shape, dtype)


def stacked(arrays: list[Array]) -> Array:
    """On a new first axis."""
    stack = new_beside(arrays[0], (len(arrays), *arrays[0].shape), arrays[0].dtype)
    for each, place in zip(arrays, stack, strict=True):
        copy(each, out=place)
    return stack


def require_same_part(name: str, part: str, experts: list[QuantizedArray]) -> None:
    """For a small part that all of them have. This waits for the GPU, once."""
    values = download(stacked([each.parts[part] for each in experts]))
    for i, own in enumerate(values):
        if own.tobytes() != values[0].tobytes():
            raise wrong_value(f"{name}[{i}]", f"the {part} of {name}[0]", "another")


def without_groups(q: QuantizedArray) -> QuantizedArray:
    """Each expert may have shuffled its groups in its own way, or not at all."""
    return q if q.parts.get("groups") is None else q.with_parts({**q.parts, "groups": None})


def first_matrix(matrices: Any) -> Any:
    return matrices[0] if isinstance(matrices, list) else matrices


def _check_matrices(name: str, matrices: Any) -> None:
    if isinstance(matrices, list):
        if not matrices:
            raise wrong_value(name, "at least one expert", "an empty list")
        first, named = matrices[0], {f"{name}[{i}]": each for i, each in enumerate(matrices)}
        for label, each in named.items():
            if type(each) is not type(first) or isinstance(each, list):
                kind = "an array" if isinstance(first, list) else f"a {type_name(first)}"
                raise wrong_type(label, kind, type_name(each))
            require(label, first.shape, each.shape)
            require_dtype(label, each.dtype, first.dtype)
        if isinstance(first, QuantizedArray):
            check_joinable(name, [*map(without_groups, matrices)])
        else:
            common_device(named)
    if len(shape := shape_of(matrices)) != 3:
        raise wrong_value(name, "three axes, or a list of matrices", f"shape {shape}")
    if not 1 <= shape[0] <= MAX_EXPERTS:
        raise wrong_value(name, f"1 to {MAX_EXPERTS} experts", f"shape {shape}")
    if not 1 <= min(shape[1:]) <= max(shape[1:]) <= _MAX_SIDE:
        raise wrong_value(name, f"1 to {_MAX_SIDE} rows and columns", f"shape {shape}")
