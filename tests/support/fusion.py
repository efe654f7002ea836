"""Layers of each route, and their fused forms spelled out as separate ops."""

import functools

import numpy as np

import cukern
from tests.support import put
from tests.support.linear import exact_weight, whole_numbers
from tests.support.weights import TILED_KINDS

# From x's dtype to a weight whose sums with `whole_numbers` are exact. Half of N is odd.
WEIGHTS = {
    "plain": lambda dtype: whole_numbers((150, 520), dtype, seed=3) / dtype.type(8),
    "nf4": lambda dtype: exact_weight((318, 1088)),
    "ragged": lambda dtype: exact_weight((318, 1021)),
    "shuffled": lambda dtype: TILED_KINDS["gptq-shuffled"].exact((318, 1024)),
    "dynamic8": lambda dtype: exact_weight((70, 203), "dynamic8"),
}


def layer_of(xp, weight, bias=None, **forms):
    """`weight` is on the host, plain or quantized. `forms` are the activation and the gate."""
    if isinstance(weight, np.ndarray):
        return functools.partial(cukern.linear, weight=put(xp, weight), bias=bias, **forms)
    return cukern.QuantizedLinear(weight if xp is np else weight.to_device(), bias, **forms)


def lora_of(shape, rank, dtype):
    """With terms of -1, 0 and 1, which keep the sums exact."""
    a, b = (np.sign(whole_numbers(s, dtype, seed=5)) for s in [(rank, shape[1]), (shape[0], rank)])
    return cukern.LoRA(a, b, 0.25)


def fused_call(make, x, activation=None, gated=False, **forms):
    """`make` is `layer_of` with all but its forms."""
    return make(activation=activation, gated=gated)(x, **forms)


def separate_ops(make, x, activation=None, gated=False, residual=None):
    y = make()(x)
    if gated:
        half = y.shape[-1] // 2
        y = cukern.gated_activation(y[..., :half], y[..., half:], activation=activation)
    elif activation:
        y = cukern.activate(y, activation)
    return y if residual is None else cukern.add_rms_norm(y, residual)[1]
