"""The ways in which safetensors files store a quantized layer. docs/files.md lists them.

A scheme is a module. Its `take` makes an Entry of a Layer that is its own, and its `scatter` the
tensors for a weight that it can store. Each gives None for any other. bitsandbytes, whose files
need no config and whose tensors have names of more parts, takes what the others leave.
"""

import functools
import json
import re
from collections.abc import Mapping

import numpy as np

from cukern.checkpoint import foreign
from cukern.checkpoint.entry import Entries, Entry, Undecodable, Unsupported
from cukern.checkpoint.files import parse_object
from cukern.checkpoint.layers import layer_of
from cukern.checkpoint.schemes import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
)
from cukern.checkpoint.schemes.layer import Layer
from cukern.checkpoint.settings import METADATA_PREFIX, Settings
from cukern.checkpoint.shard import Stored
from cukern.errors import CheckpointError, CukernError, wrong_value
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.gguf import Blocks
from cukern.quantized.formats.grouped import Grouped
from cukern.quantized.formats.minifloats import MXFP4
from cukern.values import E4M3

SCHEMES = (gptq, awq, gpt_oss, modelopt, fp8, compressed_tensors)
"""compressed-tensors is last, since it stores any integers that no other scheme claims."""
FOR_ACTIVATIONS = re.compile(r"(input|output|[qkv]|kv|prob)_(global_)?(scale|zero_point)(_ub)?")
"""The last parts of the names of tensors that quantize activations. cukern does not apply them."""

_METHODS = {"bitsandbytes", *fp8.METHODS, *(scheme.METHOD for scheme in SCHEMES)}
_OBSTACLES = {each.METHOD: each.obstacle for each in (gptq, awq, compressed_tensors)}
_CODES = {"weight", "qweight", "weight_packed", "_blocks"}
_TELLTALE = re.compile(r"(qweight|weight_packed|weight_scale|_blocks)\Z")


def need_settings(stored: Mapping[str, Stored]) -> bool:
    """Whether any of them may be of a scheme that depends on its model's settings."""
    return any(each.dtype == E4M3 or _TELLTALE.search(key) for key, each in stored.items())


def obstacle(settings: Settings) -> str | None:
    """Why no layer that has these settings can be decoded."""
    if settings.method not in _METHODS:
        return _refusal(f"it is quantized by {settings.method}")
    if (check := _OBSTACLES.get(str(settings.method))) and (cause := settings.once(check)):
        return _refusal(cause)
    return None


def gather(
    stored: Mapping[str, Stored], metadata: Mapping[str, str], settings: Settings
) -> Entries:
    """`stored`, with the tensors of each quantized weight joined under the weight's name."""
    rest, entries = {key: each for key, each in stored.items() if not each.packed_dtype}, Entries()
    parsed = functools.cache(lambda text: Settings.of(parse_object(text, "its settings")))
    for prefix, keys in _layers(rest).items():
        name, tensors = f"{prefix}weight", [rest[key] for key in keys.values()]
        try:
            own = metadata.get(METADATA_PREFIX + name)
            layer = Layer(dict(zip(keys, tensors, strict=True)), parsed(own) if own else settings)
            if not (entry := _take(layer)):
                continue
            entries[name] = entry
        except Unsupported as cause:
            if keys.keys() & _CODES:
                entries[name] = Undecodable.of(tensors, cause)
            else:
                entries |= {key: Undecodable.of([rest[key]], cause) for key in keys.values()}
        except CukernError as error:
            raise CheckpointError(f"{tensors[0].file.path}: {name}: {error}") from error
        for key in keys.values():
            del rest[key]
    if not obstacle(settings):
        entries |= bitsandbytes.take(rest)
    for key, tensor in stored.items():
        if tensor.packed_dtype:
            refusal = _refusal(f"it has the dtype {tensor.packed_dtype}")
            entries[key] = Undecodable.of([tensor], refusal)
    return entries | {name: Entry.plain(tensor) for name, tensor in rest.items()}


def scatter(name: str, q: QuantizedArray) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The tensors for a host array, whose parts must be dense; and metadata to read them by."""
    if q.spec.format in bitsandbytes.FORMATS:
        return bitsandbytes.scatter(name, q), {}
    if not isinstance(q.spec.format, Grouped):
        cure = " (cukern does not write GGUF's types)" * isinstance(q.spec.format, Blocks)
        raise wrong_value("format", "one that a checkpoint can store", q.format + cure)
    if not name.endswith(".weight"):
        raise wrong_value("name", f'one like "<layer>.weight" for {q.format}', repr(name))
    if not all(q.shape) or (len(q.shape) != 2 and q.spec.format is not MXFP4):
        raise wrong_value("shape", f"a matrix that is not empty for {q.format}", q.shape)
    if not (written := next(filter(None, (scheme.scatter(q) for scheme in SCHEMES)), None)):
        raise wrong_value("parts", f"those that a file has for {q.format}", "others")
    tensors = {layer_of(name) + end: np.asarray(t, order="C") for end, t in written.tensors.items()}
    return tensors, {METADATA_PREFIX + name: json.dumps(written.settings)}


def _refusal(what: str) -> str:
    return f"{what}, which cukern does not decode"


def _layers(stored: Mapping[str, Stored]) -> dict[str, dict[str, str]]:
    """For each layer's name, with its dot: the names of the tensors that may be of its weight, by
    their last parts.
    """
    layers: dict[str, dict[str, str]] = {}
    for key in stored:
        suffix = key.rpartition(".")[2]
        prefix = key.removesuffix(suffix)
        stem, _, last = key.rpartition("_")
        if f"_{last}" in gpt_oss.SUFFIXES and f"{stem}_blocks" in stored:
            prefix, suffix = f"{stem}.", f"_{last}"
        if suffix != "bias" and not FOR_ACTIVATIONS.fullmatch(suffix):
            layers.setdefault(prefix, {})[suffix] = key
    return layers


def _take(layer: Layer) -> Entry | None:
    """None if it is plain, or bitsandbytes'."""
    if (cause := obstacle(layer.settings)) and any(map(foreign.is_narrow, layer.tensors.values())):
        raise Unsupported(cause)
    entry = next(filter(None, (scheme.take(layer) for scheme in SCHEMES)), None)
    if entry and layer.tensors:
        raise Unsupported(f"it has the tensor {min(layer.tensors)}, which cukern does not apply")
    if not entry and (cause := foreign.by_tensors(layer.tensors, layer.settings)):
        raise Unsupported(cause)
    return entry
