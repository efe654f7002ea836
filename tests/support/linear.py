"""Weights and comparisons for the tests of QuantizedLinear."""

import dataclasses

import numpy as np

import cukern
from cukern.ops.quantized_linear import mma
from cukern.runtime.loader import target_of
from cukern.testing import assert_close
from cukern.testing.data import random_quantized, random_values
from cukern.values import BFLOAT16, FLOAT16, FLOAT32
from tests.support import get, put

MOST_ERROR = {BFLOAT16: 4e-3, FLOAT16: 6e-4, FLOAT32: 2e-6}


def on_turing(cupy):
    """Whether the code is for tensor cores that have no bfloat16."""
    return not target_of(mma.OP.kernel, cupy.cuda.Device().id).has_mma


def layer_in(xp, weight, bias=None):
    if xp is np:
        return cukern.QuantizedLinear(weight, bias)
    return cukern.QuantizedLinear(weight.to_device(), None if bias is None else put(xp, bias))


def is_tiled(layer):
    return "tiled=True" in repr(layer)


def whole_numbers(shape, dtype=FLOAT32, seed=0):
    """From -8 to 8."""
    return random_values("integers", shape, dtype, seed)


def exact_weight(shape, format="nf4", seed=0, **options):
    """Weights of at most 8 bits, whose sums with `whole_numbers` float32 holds in any order.

    So one wrong term shows, where a tolerance would hide it.
    """
    q, rng = random_quantized(shape, format, seed=seed, **options), np.random.default_rng(seed)

    def among(values, like):
        return rng.choice(values, like.size).astype(FLOAT32)

    if format == "int8":
        return dataclasses.replace(q, scales=among([127 / 8, 127 / 4, -127 / 2], q.scales))
    parts = {"table": rng.permutation(np.resize(np.arange(-8, 8), q.table.size)).astype(FLOAT32)}
    if not q.nested:
        return dataclasses.replace(q, scales=among(np.arange(-7, 8) / 8, q.scales), **parts)
    parts["nested_table"] = among(np.arange(-3, 4) / 8, q.nested_table)
    parts["nested_scales"] = among([1, 2, -1], q.nested_scales)
    return dataclasses.replace(q, nested_offset=np.array([1 / 8], FLOAT32), **parts)


def slack(weight, x):
    """For `exact_weight`: none, but that int8's 1 / 127 is not exact."""
    if weight.format != "int8":
        return {}
    return {"ulps": 1, "atol": 2e-4 * weight.shape[1] ** 0.5 * (8 if x.dtype == FLOAT32 else 1)}


def assert_exact(actual, weight, bias, x):
    expected = cukern.reference.QuantizedLinear(weight, bias)(x)
    assert actual.dtype == x.dtype
    assert_close(get(actual) + x.dtype.type(0), expected + x.dtype.type(0), **slack(weight, x))


def relative_error(actual, weight, x, bias=0, rounded_to=FLOAT32):
    dense = cukern.dequantize(weight, dtype=rounded_to).astype(np.float64)
    exact = x.astype(np.float64) @ dense.T + np.asarray(bias, np.float64)
    return np.linalg.norm(get(actual).astype(np.float64) - exact) / np.linalg.norm(exact)
