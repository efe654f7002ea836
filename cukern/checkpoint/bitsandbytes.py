"""How bitsandbytes spreads a quantized weight over several tensors. See docs/formats.md."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cukern.errors import CheckpointError, CukernError, wrong_value
from cukern.quantized import QuantizedArray
from cukern.values import FLOAT32, FLOATS, INT8, UINT8, finite, require_dtype

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(\w+)")
_COMPANION = re.compile(r".+\.((nested_)?(absmax|quant_map)|quant_state\..+|SCB|weight_format)")

Tensors = dict[str, np.ndarray]


def assemble(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray | QuantizedArray]:
    """`stored`, with the tensors of each quantized weight joined under the weight's name."""
    rest = dict(stored)
    weights: dict[str, np.ndarray | QuantizedArray] = {}
    for key, tensor in stored.items():
        state = _STATE.fullmatch(key)
        name = state[1] if state else key
        try:
            if state:
                weights[name] = _take_4bit(rest, name, key, format=state[2])
            elif tensor.dtype == INT8 and key.rpartition(".")[2] == "weight":
                weights[name] = _take_int8(rest, name)
        except CukernError as error:
            raise CheckpointError(f"{name}: {error}") from error
    for key in filter(_COMPANION.fullmatch, rest):
        raise CheckpointError(f"{key}: its weight or that weight's quant_state is missing")
    return dict(sorted((rest | weights).items()))


def _take(tensors: Tensors, key: str) -> np.ndarray:
    if key not in tensors:
        raise CheckpointError(f"the tensor {key} is missing")
    return tensors.pop(key)


def _take_4bit(tensors: Tensors, name: str, state_key: str, format: str) -> QuantizedArray:
    if format not in ("nf4", "fp4"):
        raise wrong_value("quant_state", "nf4 or fp4", format)
    state = _parse_state(_take(tensors, state_key))
    if state["quant_type"] != format:
        raise wrong_value("quant_type", f"{format}, as in {state_key}", repr(state["quant_type"]))
    packed = _take(tensors, name)
    require_dtype("storage", packed.dtype, UINT8, *FLOATS)
    nested: dict[str, Any] = {}
    if "nested_offset" in state or f"{name}.nested_absmax" in tensors:
        offset = finite("nested_offset", state.get("nested_offset"))
        nested = {
            "nested_scales": _take(tensors, f"{name}.nested_absmax"),
            "nested_table": _take(tensors, f"{name}.nested_quant_map"),
            "nested_offset": np.array([offset], FLOAT32),
            "nested_block_size": state.get("nested_blocksize"),
        }
    return QuantizedArray(
        format=format,
        shape=state["shape"],
        dtype=state["dtype"],
        block_size=state["blocksize"],
        codes=packed.reshape(-1).view(UINT8),  # floats here are only a container for bytes
        scales=_take(tensors, f"{name}.absmax"),
        table=_take(tensors, f"{name}.quant_map"),
        **nested,
    )


def _parse_state(tensor: np.ndarray) -> dict[str, Any]:
    try:
        state = json.loads(tensor.tobytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"its quant_state is not JSON ({error})") from error
    fields = ("quant_type", "blocksize", "dtype", "shape")
    if not isinstance(state, dict) or not all(field in state for field in fields):
        raise wrong_value("quant_state", f"an object with {', '.join(fields)}", f"{state!r:.200}")
    return state


def _take_int8(tensors: Tensors, name: str) -> QuantizedArray:
    codes = _take(tensors, name)
    order = tensors.pop(f"{name}_format", np.uint8(0))
    if order.size != 1 or order.item() != 0:
        known = {"1": " (col32)", "2": " (col_turing)", "3": " (col_ampere)"}
        raise wrong_value("weight_format", "0 (row-major)", f"{order}{known.get(str(order), '')}")
    return QuantizedArray(
        format="int8",
        shape=codes.shape,
        dtype=FLOAT32,  # the file does not say what the weight was, and bitsandbytes gives float32
        block_size=codes.shape[-1] if codes.ndim else 0,
        codes=codes.reshape(-1),
        scales=_take(tensors, name.removesuffix("weight") + "SCB"),
    )
