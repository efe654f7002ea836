"""How bitsandbytes spreads a quantized weight over several tensors. See docs/formats.md."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cukern.checkpoint.files import parse_object
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError, CukernError, wrong_value
from cukern.quantized import NESTED_BLOCK_SIZE, QuantizedArray, known_block_size
from cukern.values import FLOAT32, FLOATS, INT8, UINT8, Array, finite, require_dtype

MAX_STATE_BYTES = 2**16

_STATES = {"nf4": "bitsandbytes__nf4", "fp4": "bitsandbytes__fp4", "dynamic8": "cukern__dynamic8"}
_STATE = re.compile(r"(.*)\.quant_state\.(\w+)", re.DOTALL)
_COMPANION = re.compile(r"\.((nested_)?(absmax|quant_map)|quant_state\..+|SCB|weight_format)\Z")


class Entry(NamedTuple):
    """A value of a checkpoint, checked but not yet read."""

    outline: np.ndarray | QuantizedArray
    """Its sizes are real, but its elements take no memory."""
    sources: Mapping[str, Stored | np.ndarray]
    """Each part of a QuantizedArray, or the one "array"."""

    def filled(self, parts: dict[str, Array]) -> Any:
        """The value, from an array for each source."""
        if isinstance(self.outline, QuantizedArray):
            return dataclasses.replace(self.outline, **parts)
        return parts["array"]


def gather(stored: Mapping[str, Stored]) -> dict[str, Entry]:
    """`stored`, with the tensors of each quantized weight joined under the weight's name."""
    rest, entries = dict(stored), {}
    for key, tensor in stored.items():
        state = _STATE.fullmatch(key)
        name = state[1] if state else key
        try:
            if state:
                entries[name] = _take_blockwise(rest, name, key, kind=state[2])
            elif tensor.dtype == INT8 and is_weight(key):
                entries[name] = _take_int8(rest, name)
        except CukernError as error:
            raise CheckpointError(f"{tensor.file.path}: {name}: {error}") from error
    for key, tensor in rest.items():
        if _COMPANION.search(key):
            cause = "its weight or that weight's quant_state is missing"
            raise CheckpointError(f"{tensor.file.path}: {key}: {cause}")
        entries[key] = Entry(tensor.outline(), {"array": tensor})
    return dict(sorted(entries.items()))


def scatter(name: str, q: QuantizedArray) -> dict[str, np.ndarray]:
    """The tensors for a host array, whose parts must be dense."""
    spelling = q._spelling or {}
    if q.format == "int8":
        if not is_weight(name):
            raise wrong_value("name", 'one like "<layer>.weight" for int8', repr(name))
        tensors = {name: q.codes.reshape(q.shape), _scb(name): q.scales}
        if (order := spelling.get("weight_format", np.array(0, UINT8))) is not None:
            tensors[f"{name}_format"] = order
        return tensors

    known_block_size("block_size", q.block_size)
    state, codes = json.dumps(_state_of(q)), q.codes.reshape(-1, 1)
    text = state.encode()
    if spelling.get("meaning") == state:  # or else the array has been changed since it was read
        text, codes = spelling["state"], q.codes.view(spelling["dtype"]).reshape(spelling["shape"])
    return {
        name: codes,
        **{f"{name}.{suffix}": getattr(q, part) for part, suffix in _suffixes(q.nested).items()},
        f"{name}.quant_state.{_STATES[q.format]}": np.frombuffer(text, UINT8),
    }


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def _suffixes(nested: bool) -> dict[str, str]:
    more = {"nested_scales": "nested_absmax", "nested_table": "nested_quant_map"}
    return {"scales": "absmax", "table": "quant_map", **(more if nested else {})}


def _scb(name: str) -> str:
    return name.removesuffix("weight") + "SCB"


def _state_of(q: QuantizedArray) -> dict[str, Any]:
    state = {"quant_type": q.format, "blocksize": q.block_size, "dtype": q.dtype.name}
    nested = q.nested and {
        "nested_blocksize": q.nested_block_size,
        "nested_dtype": "float32",
        "nested_offset": float(q.nested_offset[0]),
    }
    return {**state, "shape": q.shape, **(nested or {})}


def _take(tensors: dict[str, Stored], key: str) -> Stored:
    if key not in tensors:
        raise CheckpointError(f"the tensor {key} is missing")
    return tensors.pop(key)


def _outlines(sources: Mapping[str, Stored | np.ndarray]) -> dict[str, Any]:
    return {part: s.outline() if isinstance(s, Stored) else s for part, s in sources.items()}


def _take_blockwise(tensors: dict[str, Stored], name: str, state_key: str, kind: str) -> Entry:
    format = next((format for format, each in _STATES.items() if each == kind), None)
    if format is None:
        raise wrong_value("quant_state", " or ".join(_STATES.values()), kind)
    text, state = _read_state(_take(tensors, state_key))
    if state["quant_type"] != format:
        found = f"{state['quant_type']!r:.200}"
        raise wrong_value("quant_type", f"{format}, as in {state_key}", found)
    packed = _take(tensors, name)
    require_dtype("storage", packed.dtype, UINT8, *FLOATS)  # floats are only a container for bytes

    sources: dict[str, Stored | np.ndarray] = {
        "codes": packed._replace(shape=(packed.nbytes,), dtype=UINT8)
    }
    nested = "nested_offset" in state or f"{name}.nested_absmax" in tensors
    for part, suffix in _suffixes(nested).items():
        sources[part] = _take(tensors, f"{name}.{suffix}")
    if nested:
        offset = finite("nested_offset", state.get("nested_offset"))
        sources["nested_offset"] = np.array([offset], FLOAT32)
    nested_block_size: Any = state.get("nested_blocksize") if nested else NESTED_BLOCK_SIZE
    spelling = {"state": text, "dtype": packed.dtype, "shape": packed.shape}
    outline = QuantizedArray(
        format=format,
        shape=state["shape"],
        dtype=state["dtype"],
        block_size=known_block_size("block_size", state["blocksize"]),
        _spelling=spelling,
        nested_block_size=nested_block_size,
        **_outlines(sources),
    )
    spelling["meaning"] = json.dumps(_state_of(outline))
    return Entry(outline, sources)


def _read_state(stored: Stored) -> tuple[bytes, dict[str, Any]]:
    require_dtype("quant_state", stored.dtype, UINT8)
    if len(stored.shape) != 1 or stored.nbytes > MAX_STATE_BYTES:
        raise wrong_value("quant_state", f"a row of up to {MAX_STATE_BYTES} bytes", stored.shape)
    text = stored.read().tobytes()
    state = parse_object(text, "quant_state")
    fields = ("quant_type", "blocksize", "dtype", "shape")
    if not all(field in state for field in fields):
        raise wrong_value("quant_state", f"an object with {', '.join(fields)}", f"{state!r:.200}")
    if state["dtype"] not in (names := [dtype.name for dtype in FLOATS]):
        raise wrong_value("dtype", " or ".join(names), f"{state['dtype']!r:.200}")
    return text, state


def _take_int8(tensors: dict[str, Stored], name: str) -> Entry:
    codes, order = _take(tensors, name), None
    if stored := tensors.pop(f"{name}_format", None):
        if stored.nbytes != stored.dtype.itemsize:
            raise wrong_value("weight_format", "one number", f"shape {stored.shape}")
        if (number := (order := stored.read()).item()) != 0:
            known = {1: " (col32)", 2: " (col_turing)", 3: " (col_ampere)"}
            raise wrong_value("weight_format", "0 (row-major)", f"{number}{known.get(number, '')}")
    sources = {"codes": codes._replace(shape=(codes.nbytes,)), "scales": _take(tensors, _scb(name))}
    outline = QuantizedArray(
        format="int8",
        shape=codes.shape,
        dtype=FLOAT32,  # the file does not say what the weight was, and bitsandbytes gives float32
        block_size=codes.shape[-1] if codes.shape else 0,
        _spelling={"weight_format": order},
        **_outlines(sources),
    )
    return Entry(outline, sources)
