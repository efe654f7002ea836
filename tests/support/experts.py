"""Weights, routings and comparisons for the tests of Experts."""

import numpy as np

import cukern
from cukern.quantized.formats.codebook import DYNAMIC8, NF4
from cukern.quantized.formats.integers import INT4_GROUPED
from cukern.testing.data import random_floats
from cukern.values import BFLOAT16, FLOAT32, INT32, UINT8
from tests.support import get, linear, put

MOST_ERROR = {dtype: 3 * error for dtype, error in linear.MOST_ERROR.items()}
"""A result has the errors of three products: the gate's, the up rows' and down's."""


def moved(xp, value):
    """A weight, a list of them or a bias, where `xp` has its arrays."""
    if isinstance(value, list):
        return [moved(xp, each) for each in value]
    if isinstance(value, cukern.QuantizedArray):
        return value if xp is np else value.to_device()
    return put(xp, value) if isinstance(value, np.ndarray) else value


def experts_in(xp, gate_up, down, **options):
    options = {name: moved(xp, value) for name, value in options.items()}
    return cukern.Experts(moved(xp, gate_up), moved(xp, down), **options)


def plain_weights(experts, hidden, inner, dtype=BFLOAT16, seed=0):
    """They keep a token of about size 1."""
    shapes = [(experts, 2 * inner, hidden), (experts, hidden, inner)]
    unit = [random_floats(shape, FLOAT32, seed + i) for i, shape in enumerate(shapes)]
    return [(each / each.shape[-1] ** 0.5).astype(dtype) for each in unit]


def sparse_weights(experts, hidden, inner, dtype=BFLOAT16, seed=0):
    """About four weights of a row are 1 or -1, and the others 0.

    With `small_tokens`, "relu" and `random_routing`, every sum is a small multiple of 1/8, which
    float32 holds in any order. So one wrong term shows, where a tolerance would hide it.
    """
    rng = np.random.default_rng(seed)
    shapes = [(experts, 2 * inner, hidden), (experts, hidden, inner)]
    return [(rng.choice([1, -1], s) * (rng.random(s) < 4 / s[-1])).astype(dtype) for s in shapes]


def exact_layer(xp, kind, shape, dtype=BFLOAT16):
    """A layer of `sparse_weights` with whole biases, and its reference."""
    weights, rng = sparse_weights(*shape, dtype), np.random.default_rng(0)
    biases = [rng.integers(-1, 2, each.shape[:2]).astype(dtype) for each in weights]
    options = {"activation": "relu", "gate_up_bias": biases[0], "down_bias": biases[1]}
    stored = weights if kind == "plain" else [_exactly_quantized(each, kind) for each in weights]
    return experts_in(xp, *stored, **options), cukern.reference.Experts(*weights, **options)


def _exactly_quantized(weight, kind):
    """As "int4"; or with a table of whole numbers: of 4 bits as "table", and else of 8."""
    format = {"int4": INT4_GROUPED, "table": NF4, "untiled": DYNAMIC8}[kind]
    codes = (weight.ravel().astype(INT32) + 8).astype(UINT8)
    spec = format.spec(weight.shape, weight.shape[-1] if kind == "int4" else 64)
    parts = {"codes": codes, "scales": np.ones(spec.parts["scales"].size, FLOAT32)}
    if kind == "int4":
        parts["codes"] = codes[::2] | codes[1::2] << 4
    else:
        parts["codes"] = codes[::2] << 4 | codes[1::2] if kind == "table" else codes
        parts["table"] = np.arange(2**format.bits, dtype=FLOAT32) - 8
    return cukern.QuantizedArray.assemble(spec, weight.dtype, parts)


def small_tokens(shape, dtype=BFLOAT16, seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def random_routing(tokens, k, experts, seed=0):
    """Weights that are multiples of 1/8, and experts of which a token may have one twice."""
    rng, shape = np.random.default_rng(seed), (*np.array(tokens, int, ndmin=1), k)
    return rng.integers(1, 9, shape).astype(FLOAT32) / 8, rng.integers(
        experts, size=shape, dtype=INT32
    )


def call(xp, layer, *arrays):
    return get(layer(*(put(xp, each) for each in arrays)))


def relative_error(actual, expected):
    """Over all outputs, as for a layer."""
    actual, expected = (each.astype(np.float64) for each in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
