"""What the schemes of E2M1 codes in a matrix share: they differ only in their tensors' names."""

import numpy as np

from cukern.checkpoint.entry import Entry
from cukern.checkpoint.schemes.layer import Layer, outline_of, spelling_of
from cukern.errors import wrong_value
from cukern.quantized import QuantizedArray
from cukern.quantized.formats.minifloats import MXFP4, NVFP4
from cukern.values import BFLOAT16, E4M3, FLOAT32, UINT8


def take(layer: Layer, scheme: str, codes_name: str, global_scale: dict[str, str]) -> Entry:
    """NVFP4 if `global_scale` gives the name of that part and of its tensor, and else MXFP4."""
    format, scale_dtype = (NVFP4, E4M3) if global_scale else (MXFP4, UINT8)
    codes = layer.take_matrix(codes_name, [UINT8])
    rows, columns = codes.shape[0], 2 * codes.shape[1]
    spec = format.spec((rows, columns), 0)
    scales = layer.take("weight_scale", [scale_dtype], (rows, format.whole_blocks(spec) // rows))
    sources, shapes = {"codes": codes.as_bytes(), "scales": scales.as_bytes()}, {}
    for part, name in global_scale.items():
        tensor = layer.take(name, [FLOAT32])
        if tensor.nbytes != FLOAT32.itemsize:
            raise wrong_value(name, "one number", f"shape {tensor.shape}")
        sources[part], shapes[part] = tensor._replace(shape=(1,)), tensor.shape
    parts = {part: tensor.dtype for part, tensor in sources.items()}
    return Entry(outline_of(spec, BFLOAT16, parts, scheme, **shapes), sources)


def scatter(
    q: QuantizedArray, scheme: str, codes_name: str, global_scale: dict[str, str]
) -> dict[str, np.ndarray]:
    scales = q.scales.view(E4M3 if global_scale else UINT8).reshape(q.shape[0], -1)
    tensors = {f".{codes_name}": q.codes.reshape(q.shape[0], -1), ".weight_scale": scales}
    for part, name in global_scale.items():
        if (count := np.unique(q.parts[part]).size) != 1:
            raise wrong_value(part, "one for all rows, as a file has", f"{count} different ones")
        tensors[f".{name}"] = q.parts[part][:1].reshape(spelling_of(q, scheme).get(part, (1,)))
    return tensors


def has_only(q: QuantizedArray, global_scale: dict[str, str]) -> bool:
    """Whether it is NVFP4 with just that global scale; or for none, MXFP4."""
    parts = {name for name, part in q.parts.items() if part is not None} - {"codes", "scales"}
    return q.spec.format is (NVFP4 if global_scale else MXFP4) and parts == global_scale.keys()
