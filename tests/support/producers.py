"""Small layers as each tool stores them, packed one field at a time from the schemes' definitions.

Each function gives a layer's tensors, its `quantization_config` and the values that it stands for.
"""

import functools
import json
import math
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from cukern.values import BFLOAT16, E4M3, E8M0, FLOAT16, FLOAT32, INT32, UINT8

LAYER = "model.layers.0.mlp.up_proj"
WEIGHT = f"{LAYER}.weight"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], FLOAT32)


class Stored(NamedTuple):
    tensors: dict
    """By what their names add to the layer's."""
    settings: dict | None
    values: np.ndarray

    def changed(self, tensors=(), **settings):
        """A tensor of None is removed."""
        kept = {n: t for n, t in (self.tensors | dict(tensors)).items() if t is not None}
        return Stored(kept, self.settings and self.settings | settings, self.values)

    def write(self, folder, layer=LAYER, **config):
        folder.mkdir(parents=True, exist_ok=True)
        tensors = {layer + name: np.asarray(each, order="C") for name, each in self.tensors.items()}
        save_file(
            tensors | {"model.norm.weight": np.ones(8, BFLOAT16)}, folder / "model.safetensors"
        )
        config |= {"quantization_config": self.settings} if self.settings else {}
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
        return folder


def pack(fields, bits, order=None, less=0):
    """The last axis in words of 32 bits. Field j of a word is its element number order[j]."""
    order = order or range(32 // bits)
    words = np.zeros((len(fields), math.ceil(fields.shape[1] / len(order))), np.uint32)
    for row, column in np.ndindex(words.shape):
        elements = [*fields[row, column * len(order) :][: len(order)].tolist(), *[0] * 8]
        word = sum(elements[element] << bits * j for j, element in enumerate(order))
        words[row, column] = (word - less) % 2**32
    return words.view(INT32)


def integers(shape, bits, group, symmetric, shuffled, dtype):
    rng, (rows, columns) = np.random.default_rng(0), shape
    grid = rows, math.ceil(columns / group)
    codes, scales = rng.integers(0, 2**bits, shape), (rng.standard_normal(grid) / 99).astype(dtype)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    zeros[0, 0] *= symmetric  # in GPTQ v1, this borrows from its neighbour
    g_idx = ((rng.permutation(columns) if shuffled else np.arange(columns)) // group).astype(INT32)
    values = (codes - zeros[:, g_idx]).astype(FLOAT32) * scales[:, g_idx].astype(FLOAT32)
    return codes, scales, zeros, g_idx, values


def gptq(bits=4, group=32, version="gptq", shuffled=False, columns=80):
    codes, scales, zeros, g_idx, values = integers(
        (16, columns), bits, group, False, shuffled, FLOAT16
    )
    less = {4: 0x11111111, 8: 0x01010101}[bits] if version == "gptq" else 0
    tensors = {".qweight": pack(codes, bits).T, ".qzeros": pack(zeros.T, bits, less=less)}
    tensors |= {".scales": scales.T, ".g_idx": g_idx}
    settings = {"bits": bits, "group_size": -1 if group == columns else group, "desc_act": shuffled}
    return Stored(
        tensors, {"quant_method": "gptq", "checkpoint_format": version} | settings, values
    )


def awq():
    codes, scales, zeros, _, values = integers((24, 96), 4, 32, False, False, FLOAT16)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {".qweight": pack(codes.T, 4, order), ".qzeros": pack(zeros.T, 4, order)}
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    return Stored(tensors | {".scales": scales.T}, settings, values)


def compressed(*weights):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": w} for i, w in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "sparsity_config": {}}


def packed_integers(bits=4, group=32, symmetric=True, shuffled=False, columns=96, dtype=BFLOAT16):
    shape = (13, columns)
    codes, scales, zeros, g_idx, values = integers(shape, bits, group, symmetric, shuffled, dtype)
    tensors = {".weight_packed": pack(codes, bits), ".weight_scale": scales}
    tensors[".weight_shape"] = np.array(shape, np.int64)
    tensors |= {} if symmetric else {".weight_zero_point": pack(zeros.T, bits).T}
    tensors |= {".weight_g_idx": g_idx} if shuffled else {}
    grouping = (
        {"strategy": "channel"} if group == columns else {"strategy": "group", "group_size": group}
    )
    weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, **grouping}
    other = weights | {"num_bits": 12 - bits}  # for other layers of a mixed model
    return Stored(tensors, compressed(other, weights), values)


def fp8(block=(32, 64), suffix=".weight_scale_inv", dtype=FLOAT32, scales_shape=None):
    rng, shape = np.random.default_rng(0), (40, 144)
    codes = (64 * rng.standard_normal(shape)).astype(E4M3)
    grid = [math.ceil(size / side) for size, side in zip(shape, block, strict=True)]
    scales = (rng.uniform(0.1, 9, grid) / 999).astype(dtype)
    rows, columns = np.indices(shape)
    values = codes.astype(FLOAT32) * scales.astype(FLOAT32)[rows // block[0], columns // block[1]]
    tensors = {
        ".weight": codes,
        suffix: scales.reshape(grid if scales_shape is None else scales_shape),
    }
    return Stored(tensors, {"quant_method": "fp8", "weight_block_size": block}, values)


def compressed_fp8(block, scales_shape=None, **weights):
    stored = fp8(block, ".weight_scale", BFLOAT16, scales_shape)
    stored = stored.changed({".input_scale": np.ones(1, BFLOAT16)})
    return stored._replace(settings=compressed({"type": "float", "num_bits": 8, **weights}))


def e2m1(shape, scales):
    codes = np.random.default_rng(0).integers(0, 16, shape, UINT8)
    spread = scales.repeat(shape[-1] // scales.shape[-1], axis=-1)
    return codes[..., 0::2] + 16 * codes[..., 1::2], E2M1[codes] * spread


def nvfp4(method):
    scales = np.random.default_rng(1).uniform(0, 448, (5, 3)).astype(E4M3)
    if method == "modelopt":
        factor = np.array(3e-4, FLOAT32)
        codes, values = e2m1((5, 48), scales.astype(FLOAT32) * factor)
        tensors = {".weight": codes, ".weight_scale_2": factor, ".input_scale": factor}
        settings = {"quant_method": method, "quant_algo": "NVFP4"}
    else:
        divisor = np.array([2999], FLOAT32)
        codes, values = e2m1((5, 48), scales.astype(FLOAT32) / divisor)
        tensors, settings = {".weight_packed": codes, ".weight_global_scale": divisor}, compressed()
    return Stored(tensors | {".weight_scale": scales}, settings, values)


def mxfp4(*experts):
    exponents = np.random.default_rng(1).integers(118, 125, (*experts, 6, 3), UINT8)
    exponents[..., 0, 0] = 0  # a subnormal scale
    codes, values = e2m1((*experts, 6, 96), (2.0 ** (exponents - 127.0)).astype(FLOAT32))
    if not experts:
        return Stored({".weight_packed": codes, ".weight_scale": exponents}, compressed(), values)
    tensors = {"_blocks": codes.reshape(*exponents.shape, 16), "_scales": exponents}
    return Stored(tensors, {"quant_method": "mxfp4"}, values)


CASES = {
    "gptq v1": gptq,
    "gptq v1, 8 bits, shuffled": functools.partial(gptq, 8, shuffled=True),
    "gptq v2, shuffled": functools.partial(gptq, version="gptq_v2", shuffled=True),
    "gptq v2, 8 bits, by row": functools.partial(gptq, 8, 80, "gptq_v2"),
    "gptq with no g_idx": lambda: gptq().changed({".g_idx": None}),
    "gptq, overridden by dynamic": lambda: gptq(8).changed(bits=4, group_size=128),
    "awq": awq,
    "packed": packed_integers,
    "packed, zero points, shuffled": functools.partial(packed_integers, 4, 32, False, True),
    "packed, 8 bits, zero points": functools.partial(packed_integers, 8, 64, False, dtype=FLOAT16),
    "packed, ragged rows": functools.partial(packed_integers, 4, 203, columns=203, dtype=FLOAT32),
    "block fp8": fp8,
    "block fp8, E8M0": functools.partial(fp8, dtype=E8M0),
    "fp8, one scale, no config": lambda: fp8((40, 144), ".weight_scale", scales_shape=())._replace(
        settings=None
    ),
    "compressed fp8 by row": functools.partial(compressed_fp8, (1, 144), strategy="channel"),
    "compressed fp8 by block": lambda: compressed_fp8(
        (32, 128), strategy="block", block_structure=[32, 128]
    ),
    "compressed nvfp4": functools.partial(nvfp4, "compressed-tensors"),
    "modelopt nvfp4": functools.partial(nvfp4, "modelopt"),
    "compressed mxfp4": mxfp4,
    "gpt-oss": functools.partial(mxfp4, 3),
}


def write_gguf(path, tensors, architecture="llama", keys=(), **options):
    """By the gguf package. `keys` are pairs of a method of its writer and that one's arguments."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture, **options)
    for method, arguments in keys:
        getattr(writer, method)(*arguments)
    for name, value in tensors.items():
        if isinstance(value, tuple):  # its type's name, and its bytes, as rows
            writer.add_tensor(name, value[1], raw_dtype=gguf.GGMLQuantizationType[value[0]])
        elif isinstance(value, np.ndarray) and value.dtype == BFLOAT16:
            writer.add_tensor(name, value.view(UINT8), raw_dtype=gguf.GGMLQuantizationType.BF16)
        elif isinstance(value, np.ndarray):
            writer.add_tensor(name, value)
        else:
            kind = gguf.GGMLQuantizationType[value.format.removesuffix("_gguf").upper()]
            writer.add_tensor(name, value.codes.reshape(*value.shape[:-1], -1), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
