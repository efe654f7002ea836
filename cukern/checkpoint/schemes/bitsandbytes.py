"""How bitsandbytes spreads a quantized weight over several tensors. See docs/files.md."""

import collections
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cukern.checkpoint.entry import Entries, Entry, Undecodable, Unsupported
from cukern.checkpoint.files import parse_object
from cukern.checkpoint.layers import Outlines, is_weight
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError, CukernError, wrong_value
from cukern.quantized import QuantizedArray, known_block_size
from cukern.quantized.formats.codebook import DYNAMIC8, FP4, NF4
from cukern.quantized.formats.format import NESTED_BLOCK_SIZE, Format
from cukern.quantized.formats.int8 import ROWWISE_INT8
from cukern.values import FLOAT32, FLOATS, INT8, UINT8, DType, finite, require_dtype

FORMATS = (NF4, FP4, DYNAMIC8, ROWWISE_INT8)
MAX_STATE_BYTES = 2**16

_STATES: dict[Format, str] = {
    NF4: "bitsandbytes__nf4",
    FP4: "bitsandbytes__fp4",
    DYNAMIC8: "cukern__dynamic8",
}
_STATE = re.compile(r"(.*)\.quant_state\.(\w+)", re.DOTALL)
_COMPANION = re.compile(r"\.((nested_)?(absmax|quant_map)|quant_state\..+|SCB|weight_format)\Z")


def take(rest: dict[str, Stored]) -> Entries:
    """Its layers, by their weights' names. Their tensors leave `rest`."""
    entries = Entries()
    for key, tensor in list(rest.items()):
        state = _STATE.fullmatch(key)
        name = state[1] if state else key
        try:
            if state:
                entries[name] = _take_blockwise(rest, name, key, kind=state[2])
            elif tensor.dtype == INT8 and is_weight(key):
                entries[name] = _take_int8(rest, name)
        except Unsupported as error:
            keys = [key, name, _scb(name), f"{name}_format"]
            keys += [f"{name}.{suffix}" for suffix in _suffixes(nested=True).values()]
            entries[name] = Undecodable.of([rest.pop(k) for k in keys if k in rest], error)
        except CukernError as error:
            raise CheckpointError(f"{tensor.file.path}: {name}: {error}") from error
    for key, tensor in rest.items():
        if _COMPANION.search(key):
            cause = "its weight or that weight's quant_state is missing"
            raise CheckpointError(f"{tensor.file.path}: {key}: {cause}")
    return entries


def scatter(name: str, q: QuantizedArray) -> dict[str, np.ndarray]:
    spelling = q._spelling or {}
    if q.spec.format is ROWWISE_INT8:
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
        f"{name}.quant_state.{_STATES[q.spec.format]}": np.frombuffer(text, UINT8),
    }


def stores_dtype(q: QuantizedArray) -> bool:
    """Whether its file says what it was quantized from."""
    return q.spec.format in _STATES


def bare_codes(config: dict[str, Any], outlines: Outlines) -> list[str]:
    """In a quantized model, the weights that are 4-bit codes whose other tensors are gone."""
    layers = any(isinstance(each, QuantizedArray) for each in outlines.values())
    if not layers and "quantization_config" not in config:
        return []
    packed = (n for n, each in outlines.items() if each.dtype == UINT8 and each.shape[1:] == (1,))
    return list(filter(is_weight, packed))


def configure(
    config: dict[str, Any],
    dtypes: Iterable[DType],
    skipped: list[str],
    format: Format,
    nested: bool,
) -> dict[str, Any]:
    """`config` with what BitsAndBytesConfig would have written, for layers of these dtypes."""
    counts = collections.Counter(sorted(dtype.name for dtype in dtypes))
    eight = format is ROWWISE_INT8
    settings = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": not eight,
        "load_in_8bit": eight,
        "bnb_4bit_quant_type": FP4.name if eight else format.name,
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_compute_dtype": counts.most_common(1)[0][0],
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_threshold": 6.0,
        "llm_int8_has_fp16_weight": False,
        "llm_int8_enable_fp32_cpu_offload": False,
        "llm_int8_skip_modules": skipped,  # despite its name, 4 bits use it too
    }
    return config | {"quantization_config": settings}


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
        raise Unsupported(f"its quant_state is {kind:.40}, which cukern does not decode")
    text, state = _read_state(_take(tensors, state_key))
    if state["quant_type"] != format.name:
        found = f"{state['quant_type']!r:.200}"
        raise wrong_value("quant_type", f"{format.name}, as in {state_key}", found)
    packed = _take(tensors, name)
    require_dtype("storage", packed.dtype, UINT8, *FLOATS)  # floats are only a container for bytes

    sources: dict[str, Stored | np.ndarray] = {"codes": packed.as_bytes()}
    nested = "nested_offset" in state or f"{name}.nested_absmax" in tensors
    for part, suffix in _suffixes(nested).items():
        sources[part] = _take(tensors, f"{name}.{suffix}")
    if nested:
        offset = finite("nested_offset", state.get("nested_offset"))
        sources["nested_offset"] = np.array([offset], FLOAT32)
    nested_block_size: Any = state.get("nested_blocksize") if nested else NESTED_BLOCK_SIZE
    spelling = {"state": text, "dtype": packed.dtype, "shape": packed.shape}
    outline = QuantizedArray(
        format=format.name,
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
    order = None
    if stored := tensors.get(f"{name}_format"):
        if stored.nbytes != stored.dtype.itemsize:
            raise wrong_value("weight_format", "one number", f"shape {stored.shape}")
        if (number := (order := stored.read()).item()) != 0:
            known = {1: " (col32)", 2: " (col_turing)", 3: " (col_ampere)"}
            raise Unsupported(f"its weight_format is {number}{known.get(number, '')}, not 0")
        del tensors[f"{name}_format"]
    codes = _take(tensors, name)
    sources = {"codes": codes._replace(shape=(codes.nbytes,)), "scales": _take(tensors, _scb(name))}
    outline = QuantizedArray(
        format=ROWWISE_INT8.name,
        shape=codes.shape,
        dtype=FLOAT32,  # the file does not say what the weight was, and bitsandbytes gives float32
        block_size=codes.shape[-1] if codes.shape else 0,
        _spelling={"weight_format": order},
        **_outlines(sources),
    )
    return Entry(outline, sources)
