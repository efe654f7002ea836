import math

import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.ops.gated_activation import ACTIVATIONS, GATED_ACTIVATIONS
from cukern.testing import assert_close
from cukern.testing.data import random_bits, random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, get, put

every_activation = pytest.mark.parametrize("activation", GATED_ACTIVATIONS)
FLUSHED = 1e-35  # where the activation is smaller than this, it may be zero


@pytest.mark.parametrize("x", [-3.0, -0.5, 0.0, 0.25, 1.0, 4.0])
def test_reference_against_the_usual_formulas(x):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    usual = {
        "silu": x / (1 + math.exp(-x)),
        "gelu": x * (1 + math.erf(x / math.sqrt(2))) / 2,
        "gelu_tanh": x * (1 + math.tanh(inner)) / 2,
        "quick_gelu": x / (1 + math.exp(-1.702 * x)),
        "relu": max(x, 0),
    }
    for name, value in usual.items():
        assert reference.activate(np.array([x]), name)[0] == pytest.approx(value, rel=1e-12)
        result = reference.gated_activation(np.array([x]), np.array([-3.0]), activation=name)
        assert result[0] == pytest.approx(-3 * value, rel=1e-12)


def test_clamped_swiglu_limits_the_gate_from_above_and_up_from_both_sides(xp):
    gate, up = np.array([[9, 9, -9, 1, np.nan, 1], [9, -9, 2, -1, 1, np.nan]], FLOAT32)
    quick_gelu = {x: x / (1 + math.exp(-1.702 * x)) for x in (7, -9)}
    expected = [8 * quick_gelu[7], -6 * quick_gelu[7], 3 * quick_gelu[-9], 0, np.nan, np.nan]
    result = cukern.gated_activation(put(xp, gate), put(xp, up), activation="clamped_swiglu")
    np.testing.assert_allclose(get(result), expected, rtol=2e-5)


@pytest.mark.against_reference
def test_activate_matches_the_reference(check):
    def float32_error(x, activation):
        return 2e-5 * abs(reference.activate(x, activation)) if x.dtype == FLOAT32 else 0

    arguments = {
        "x": testing.arrays(testing.shapes((0, 1, 2, 3), max_elements=2**15), layouts=LAYOUTS),
        "activation": st.sampled_from(list(ACTIVATIONS)),
        "out": lambda x: testing.outputs(x.shape, x.dtype, layouts=WRITABLE),
    }
    check(cukern.activate, reference.activate, arguments, ulps=1, atol=float32_error)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activate_in_place_is_the_gated_form_with_ones(xp, activation, dtype):
    x = put(xp, random_bits((3, 40_001), dtype, 0))
    ones = put(xp, np.ones(x.shape, dtype))
    expected = cukern.gated_activation(x, ones, activation=activation)
    assert_same_bits(cukern.activate(x, activation, out=x), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_relu_is_exact(xp, dtype):
    x = random_bits((2**17,), dtype, 0)
    assert_same_bits(cukern.activate(put(xp, x), "relu"), reference.activate(x, "relu"))


def test_clamped_swiglu_needs_a_gate(xp):
    with pytest.raises(ValueError, match=r"^activation: .*relu, got 'clamped_swiglu'"):
        cukern.activate(put(xp, np.ones(4, FLOAT16)), "clamped_swiglu")


@pytest.mark.against_reference
def test_matches_the_reference(check):
    def float32_error(**call):
        exact = reference.gated_activation(**call)
        return 2e-5 * abs(exact) if exact.dtype == FLOAT32 else 0

    arguments = {
        "gate": testing.arrays(testing.shapes((0, 1, 2, 3), max_elements=2**15), layouts=LAYOUTS),
        "up": lambda gate: testing.arrays(gate.shape, gate.dtype, layouts=LAYOUTS),
        "activation": st.sampled_from(list(GATED_ACTIVATIONS)),
        "out": lambda gate: testing.outputs(gate.shape, gate.dtype, layouts=WRITABLE),
    }
    check(
        cukern.gated_activation, reference.gated_activation, arguments, ulps=1, atol=float32_error
    )


@every_activation
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
def test_every_16_bit_gate(xp, activation, dtype):
    gate = np.arange(2**16, dtype=np.uint16).view(dtype)
    up = np.full_like(gate, 1.25)
    result = cukern.gated_activation(put(xp, gate), put(xp, up), activation=activation)
    expected = reference.gated_activation(gate, up, activation=activation)
    with np.errstate(invalid="ignore"):
        assert_close(result, expected, ulps=1, atol=FLUSHED * (gate < -1))


@every_activation
def test_float32_keeps_its_relative_accuracy_in_the_tail(xp, activation):
    gate = np.linspace(-100, 20, 200_001, dtype=FLOAT32)
    up = np.ones_like(gate)
    result = cukern.gated_activation(put(xp, gate), put(xp, up), activation=activation)
    exact = reference.gated_activation(gate.astype(float), up, activation=activation)
    assert_close(
        result, exact, atol=np.maximum(abs(exact) * np.where(gate > -2, 1e-6, 2e-5), FLUSHED)
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1536, 769])
@pytest.mark.parametrize("half", [0, 1])
def test_the_halves_of_a_fused_projection_in_place(xp, dtype, width, half):
    host = np.split(random_floats((3, 5, 2 * width), dtype), 2, axis=-1)
    fused = put(xp, np.concatenate(host, axis=-1))
    halves = xp.split(fused, 2, axis=-1)
    cukern.gated_activation(*halves, out=halves[half])
    host[half] = get(cukern.gated_activation(*(put(xp, each) for each in host)))
    assert_same_bits(fused, np.concatenate(host, axis=-1))


@pytest.mark.parametrize(
    ("gate", "up", "options", "error", "message"),
    [
        (np.ones(4), np.ones(4), {}, TypeError, "gate: .*float64"),
        (np.ones(4, FLOAT16), np.ones(4, FLOAT32), {}, TypeError, "up: .*float16, got float32"),
        (np.ones((2, 4), FLOAT16), np.ones(4, FLOAT16), {}, ValueError, r"up: .*\(2, 4\)"),
        (*np.ones((2, 4), FLOAT16), {"activation": "tanh"}, ValueError, "activation: .*gelu_tanh"),
        (*np.ones((2, 4), FLOAT16), {"activation": []}, ValueError, "activation: "),
    ],
)
def test_bad_arguments(xp, gate, up, options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        cukern.gated_activation(put(xp, gate), put(xp, up), **options)
