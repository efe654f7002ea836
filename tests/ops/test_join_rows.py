import dataclasses

import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing.data import random_floats, random_quantized
from cukern.testing.layouts import WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32
from tests.support import KINDS, assert_same_bits, get, put, put_quantized
from tests.support.linear import assert_exact, exact_weight, whole_numbers


def decoded(q):
    return get(cukern.dequantize(q, dtype=FLOAT32))


@pytest.mark.against_reference
def test_matches_the_reference(check):
    rows, columns = st.integers(0, 40), testing.sizes(1, 600) | st.sampled_from([64, 576])
    options = {"values": "normal", "layouts": WRITABLE}

    def like(a):
        return testing.quantized((rows, a.shape[1]), a.dtype, format=a.format, **options)

    check(
        lambda a, b, c, stream=None: cukern.join_rows([a, b, c], stream=stream),
        lambda a, b, c: reference.join_rows([a, b, c]),
        {"a": testing.quantized((rows, columns), **options), "b": like, "c": like},
    )


@pytest.mark.parametrize(("format", "nested"), KINDS)
@pytest.mark.parametrize("row", [(576,), (33,), (3, 100)], ids=str)
def test_every_row_decodes_to_the_bits_that_it_had(xp, format, nested, row):
    arrays = [
        cukern.quantize(random_floats((n, *row), seed=n), format, nested=nested, block_size=block)
        for n, block in [(301, 64), (0, 64), (7, 128), (1, 64), (64, 256)]
    ]
    joined = cukern.join_rows([put_quantized(xp, q) for q in arrays])
    assert (joined.shape, joined.dtype, joined.nested) == ((373, *row), BFLOAT16, False)
    assert_same_bits(decoded(joined), np.concatenate([decoded(q) for q in arrays]))


def test_a_joined_weight_makes_a_layer(xp):
    whole, x = exact_weight((960, 576), nested=True), whole_numbers((3, 576), BFLOAT16)
    joined = cukern.join_rows([put_quantized(xp, q) for q in (whole[:576], whole[576:])])
    assert joined.block_size == 64
    assert_exact(cukern.QuantizedLinear(joined)(put(xp, x)), whole, None, x)


def test_another_table_is_refused_or_on_a_gpu_gives_nan(xp):
    q = cukern.quantize(random_floats((300, 640)), "dynamic8")
    other = dataclasses.replace(q, table=np.append(q.table[:-1], FLOAT32.type(2)))
    arrays = [put_quantized(xp, each) for each in (q, other, q)]
    if xp is np:
        with pytest.raises(ValueError, match=r"^arrays\[1\]: .*table"):
            cukern.join_rows(arrays)
    else:
        expected = np.concatenate([decoded(q), np.full(q.shape, np.nan, FLOAT32), decoded(q)])
        assert_same_bits(decoded(cukern.join_rows(arrays)), expected)


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (np.ones((4, 64), FLOAT32), TypeError, "a QuantizedArray"),
        (random_quantized((64,), "nf4"), ValueError, "an array of rows"),
        (random_quantized((4, 128), "nf4"), ValueError, r"rows of shape \(64,\)"),
        (random_quantized((4, 64), "fp4"), ValueError, "format nf4"),
        (random_quantized((4, 64), "nf4", dtype=FLOAT16), TypeError, "dtype bfloat16"),
    ],
)
def test_arrays_that_do_not_agree(second, error, message):
    with pytest.raises(error, match=rf"^arrays\[1\]: expected {message}"):
        cukern.join_rows([random_quantized((4, 64), "nf4"), second])


def test_it_takes_a_list_of_at_least_one():
    with pytest.raises(TypeError, match=r"^arrays: .*list"):
        cukern.join_rows(random_quantized((4, 64), "nf4"))
    with pytest.raises(ValueError, match=r"^arrays: .*at least one"):
        cukern.join_rows([])
