"""One small call of each op, for the tests of what all ops promise. A new op adds one here."""

import dataclasses
import functools
import sys
from collections.abc import Callable

import numpy as np
import pytest

import cukern
from cukern.quantized import parts_of
from cukern.testing.data import random_floats, random_quantized
from cukern.values import BFLOAT16, FLOAT32
from tests.support import put
from tests.support.experts import exact_layer, random_routing, small_tokens
from tests.support.images import CLIP, noise
from tests.support.linear import exact_weight, layer_in, whole_numbers


@dataclasses.dataclass
class Case:
    name: str
    function: Callable
    make: Callable
    """From a number of rows and a seed to the array arguments, on the host."""
    outputs: tuple = ("out",)
    prepare: Callable = lambda xp: None
    """What must come before a call, since it waits for the GPU."""
    ulps: int = 0
    """How far its kernel's results may lie from the reference's."""

    def inputs(self, xp, rows=6, seed=0):
        self.prepare(xp)
        return {name: put(xp, array) for name, array in self.make(rows, seed).items()}

    def __call__(self, **arguments):
        """The outputs, always as a list."""
        result = self.function(**arguments)
        return list(result) if isinstance(result, tuple) else [result]


def _norm_inputs(rows, seed):
    return {"x": random_floats((rows, 64), seed=seed), "weight": random_floats((64,), seed=seed)}


def _layer_norm_inputs(rows, seed):
    """The bias keeps results away from zero, where any error is many ulps."""
    return {"x": random_floats((rows, 64), seed=seed), "bias": np.full(64, 8 + seed, BFLOAT16)}


def _sample_inputs(rows, seed):
    top_p = np.random.default_rng(seed).random(rows, FLOAT32)
    logits = random_floats((rows, 64), seed=seed)
    return {"logits": logits, "seeds": np.arange(rows) + seed, "top_p": top_p}


def _embedding_inputs(rows, seed):
    ids = np.random.default_rng(seed).integers(0, 9, rows)
    return {"table": random_floats((9, 64), seed=seed), "ids": ids}


def _int8_array(codes, scales):
    return cukern.QuantizedArray(
        format="int8",
        shape=(len(scales), 64),
        dtype="bfloat16",
        block_size=64,
        codes=codes,
        scales=scales,
    )


def _dequantize(codes, scales, **options):
    return cukern.dequantize(_int8_array(codes, scales), **options)


def _int8_parts(rows, seed):
    q = random_quantized((rows, 64), "int8", seed=seed)
    return {"codes": q.codes, "scales": q.scales}


def _quantizer(format, **fixed):
    return lambda x, **options: tuple(
        parts_of(cukern.quantize(x, format, **fixed, **options)).values()
    )


def _weights(rows, seed):
    return {"x": random_floats((rows, 64), seed=seed)}


def _linear(name, shape):
    @functools.cache
    def layer(xp):
        return layer_in(xp, exact_weight(shape), whole_numbers(shape[:1]))

    def call(x, **options):
        return layer(np if isinstance(x, np.ndarray) else sys.modules["cupy"])(x, **options)

    def make(rows, seed):
        return {"x": whole_numbers((rows, shape[1]), BFLOAT16, seed)}

    return Case(name, call, make, prepare=layer)


def _experts():
    layer = functools.cache(lambda xp: exact_layer(xp, "table", (4, 64, 64))[0])

    def call(x, **arguments):
        return layer(np if isinstance(x, np.ndarray) else sys.modules["cupy"])(x, **arguments)

    def make(rows, seed):
        weights, experts = random_routing(rows, 2, 4, seed)
        return {"x": small_tokens((rows, 64), seed=seed), "weights": weights, "experts": experts}

    return Case("experts", call, make, prepare=layer)


def _patchifier(size=None, several=False):
    """A frame gives one row."""
    options = {"patch_size": 4, "temporal_patch_size": 1, "merge_size": 1, "size": size, **CLIP}

    def call(frames, **more):
        return cukern.patchify([frames[:2], frames[2:]] if several else frames, **options, **more)[
            0
        ]

    return call


def _frames(*sides):
    return lambda rows, seed: {"frames": noise(rows, *sides, 3, seed=seed)}


def _rotary_inputs(rows, seed):
    cos, sin = random_floats((2, 9, 8), FLOAT32, seed)
    positions = np.random.default_rng(seed).integers(0, 9, (rows, 2), np.int32)
    x = random_floats((rows, 2, 2, 16), seed=seed)
    return {"x": x, "cos": cos, "sin": sin, "positions": positions}


def _multi_axis_inputs(rows, seed):
    positions = np.random.default_rng(seed).integers(0, 9, (rows, 2, 3), np.int32)
    return _rotary_inputs(rows, seed) | {"positions": positions}


def _scale_add_inputs(rows, seed):
    return dict(
        zip(("x", "scale", "residual"), random_floats((3, rows, 64), seed=seed), strict=True)
    )


def _segment_inputs(rows, seed):
    """A sequence is a row. It has two tokens, so that its mean is exact."""
    return {"x": whole_numbers((2 * rows, 64), BFLOAT16, seed), "starts": 2 * np.arange(rows + 1)}


def _gated_inputs(rows, seed):
    return dict(zip(("gate", "up"), random_floats((2, rows, 64), seed=seed), strict=True))


def _attention(name, tokens, dtype):
    """A sequence is a row. Its weights are equal, so that the result is exact."""

    def make(rows, seed):
        q, k = (random_floats((rows, n, 1, 8), dtype, seed) for n in (tokens, 2))
        v = whole_numbers(k.shape, dtype, seed)
        return {"q": 0 * q, "k": k, "v": v, "lengths": (np.arange(rows) + seed) % 3}

    return Case(name, cukern.attention, make)


def _paged_inputs(rows, seed):
    """A sequence is a row. It sees at most two keys, with equal weights."""
    rng, (k, v) = np.random.default_rng(seed), whole_numbers((2, 5, 1, 1, 8), FLOAT32, seed)
    pages, mask = rng.integers(0, 5, (rows, 2)), rng.random((rows, 1, 2, 2)) < 0.7
    return {"q": np.zeros((rows, 2, 1, 8), FLOAT32), "k": k, "v": v, "pages": pages, "mask": mask}


def _dense_inputs(rows, seed):
    shapes = {"x": (rows, 40), "weight": (24, 40), "bias": (24,)}
    return {name: whole_numbers(shape, BFLOAT16, seed) for name, shape in shapes.items()}


def _fused_linear(x, weight, norm_weight, a, b, residual, **options):
    norm, lora = cukern.RMSNorm(norm_weight, cast_before_weight=True), cukern.LoRA(a, b)
    forms = {"norm": norm, "lora": lora, "activation": "relu", "gated": True, "residual": residual}
    return cukern.linear(x, weight, **forms, **options)


def _fused_inputs(rows, seed):
    """x is 4 or -4 throughout, so that its norm leaves the sums exact."""
    shapes = {"x": (rows, 40), "weight": (24, 40), "norm_weight": (40,), "residual": (rows, 12)}
    shapes |= {"a": (4, 40), "b": (24, 4)}
    arrays = {name: whole_numbers(shape, BFLOAT16, seed) for name, shape in shapes.items()}
    return arrays | {"x": np.where(arrays["x"] < 0, -4, 4).astype(BFLOAT16)}


def _join(codes, scales, **options):
    q = _int8_array(codes, scales)
    joined = cukern.join_rows([q, q[:2]], **options)
    return joined.codes, joined.scales


CASES = [
    Case("rms_norm", cukern.rms_norm, _norm_inputs, ulps=1),
    Case(
        "add_rms_norm",
        cukern.add_rms_norm,
        lambda rows, seed: _norm_inputs(rows, seed) | {"residual": random_floats((rows, 64))},
        ("out", "residual_out"),
        ulps=1,
    ),
    Case("layer_norm", cukern.layer_norm, _layer_norm_inputs, ulps=1),
    Case(
        "add_layer_norm",
        cukern.add_layer_norm,
        lambda rows, seed: _layer_norm_inputs(rows, seed) | {"residual": random_floats((rows, 64))},
        ("out", "residual_out"),
        ulps=1,
    ),
    Case("softmax", cukern.softmax, _weights, ulps=1),
    Case("activate", functools.partial(cukern.activate, activation="gelu"), _weights, ulps=1),
    Case("top_k", functools.partial(cukern.top_k, k=5), _weights, ()),
    Case("sample", cukern.sample, _sample_inputs),
    Case("embedding", cukern.embedding, _embedding_inputs),
    Case(
        "patch_layout",
        cukern.patch_layout,
        lambda rows, seed: {"x": random_floats((rows, 3, 2, 8), FLOAT32, seed)},
    ),
    Case("patchify", _patchifier(), _frames(4, 4)),
    Case("patchify_several", _patchifier(several=True), _frames(4, 4)),
    Case("patchify_resized", _patchifier((4, 4)), _frames(3, 5)),
    Case("dequantize", _dequantize, _int8_parts),
    Case("quantize", _quantizer("nf4"), _weights, ()),
    Case("quantize_nested", _quantizer("dynamic8", nested=True), _weights, ()),
    Case("quantize_int8", _quantizer("int8"), _weights, ()),
    _linear("linear_tiled", (32, 256)),
    _linear("linear_general", (21, 40)),
    _experts(),
    Case("route", lambda x, **options: cukern.route(x, 3, **options), _weights, (), ulps=16),
    Case("linear", cukern.linear, _dense_inputs),
    Case("linear_fused", _fused_linear, _fused_inputs),
    Case("join_rows", _join, _int8_parts, ()),
    Case("rotary", cukern.rotary, _rotary_inputs),
    Case(
        "rotary_axes", functools.partial(cukern.rotary, axes=[0, 1, 2, 1] * 2), _multi_axis_inputs
    ),
    Case("scale_add", cukern.scale_add, _scale_add_inputs),
    Case("segment_mean", cukern.segment_mean, _segment_inputs),
    Case("gated_activation", cukern.gated_activation, _gated_inputs, ulps=1),
    _attention("attention_decode", 1, BFLOAT16),
    _attention("attention_prefill", 40, BFLOAT16),
    _attention("attention_general", 2, FLOAT32),
    Case("attention_paged", cukern.attention, _paged_inputs),
]
every_op = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_op_with_out = pytest.mark.parametrize(
    "case", [case for case in CASES if case.outputs], ids=lambda case: case.name
)
