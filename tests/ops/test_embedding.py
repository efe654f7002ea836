import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import Guarded
from cukern.testing.data import random_floats, random_quantized
from cukern.values import FLOAT16, FLOAT32, FLOATS
from tests.quantized.test_formats import integers
from tests.support import KINDS, READ_ONLY, assert_same_bits, dtypes, layouts, put, put_quantized

TABLES = {
    **{
        f"{name}-{nested}-{width}": lambda n=name, m=nested, w=width: random_quantized(
            (37, w), n, nested=m
        )
        for name, nested in KINDS
        for width in (203, 576)
    },
    **{name: lambda name=name: random_quantized((37, 2304), name) for name in READ_ONLY},
    "shuffled": lambda: integers((37, 512), shuffled=True),
}


def test_reference_on_a_table_worked_by_hand():
    table, ids = np.array([[1, 2], [3, 4]], FLOAT16), np.array([[1, -1], [2, 0]])
    expected = np.array([[[3, 4], [np.nan] * 2], [[np.nan] * 2, [1, 2]]], FLOAT32)
    assert_same_bits(reference.embedding(table, ids, dtype=FLOAT32), expected)


@given(
    st.tuples(dtypes, dtypes, st.sampled_from([np.int32, np.int64])),
    st.tuples(st.integers(0, 9), testing.sizes(0, 3000) | testing.sizes(8, 3000, multiple_of=8)),
    st.sampled_from([(), (1,), (13,), (3, 5), (0, 2)]),
    st.tuples(layouts, layouts, layouts),
)
def test_plain_tables(xp, kinds, shape, batch, where):
    table = random_floats(shape, kinds[0])
    ids = np.asarray(np.random.default_rng(0).integers(-1, shape[0] + 1, batch, kinds[2]))
    expected = reference.embedding(table, ids, dtype=kinds[1])
    out = Guarded.poisoned(xp, expected, where[2])
    arrays = Guarded(xp, table, where[0]).array, Guarded(xp, ids, where[1], guard=0).array
    assert cukern.embedding(*arrays, out=out.array) is out.array
    assert_same_bits(out.read(), expected)


@pytest.mark.against_reference
@pytest.mark.parametrize("name", TABLES)
def test_quantized_tables_give_the_rows_that_dequantize_does(xp, name):
    q = TABLES[name]()
    ids, outside = np.array([[36, 0, 5, 5], [37, 17, -1, 2**40]]), np.s_[1, [0, 2, 3]]
    for dtype, layout in zip([None, *FLOATS], ["offset", *["dense"] * 3], strict=True):
        expected = reference.dequantize(q, dtype=dtype)[ids % 37]
        expected[outside] = np.nan
        result = cukern.embedding(put_quantized(xp, q, layout), put(xp, ids), dtype=dtype)
        assert_same_bits(result, expected)


def test_a_quantized_table_without_rows(xp):
    table = put_quantized(xp, random_quantized((0, 64), "nf4"))
    result = cukern.embedding(table, put(xp, np.arange(2)), dtype=FLOAT32)
    assert_same_bits(result, np.full((2, 64), np.nan, FLOAT32))


@pytest.mark.parametrize(
    ("table", "ids", "options", "error", "message"),
    [
        (np.ones(8, FLOAT16), np.arange(2), {}, ValueError, r"table: .*\(rows, width\)"),
        (np.ones((2, 8)), np.arange(2), {}, TypeError, "table: .*float64"),
        (np.ones((2, 8), FLOAT16), np.ones(2), {}, TypeError, "ids: .*int32 or int64"),
        (np.ones((2, 8), FLOAT16), np.arange(2), {"dtype": int}, TypeError, "dtype: .*int64"),
    ],
)
def test_bad_arguments(xp, table, ids, options, error, message):
    with pytest.raises(error, match=f"^{message}"):
        cukern.embedding(put(xp, table), put(xp, ids), **options)
