import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern import CukernError
from cukern.geometry import narrow, product, require

NOT_INTEGERS = [2.0, np.float32(2), "2", None, True, np.True_, (2,), np.array([2])]


@given(st.lists(st.one_of(st.integers(0, 9), st.integers(0, 2**63 - 1)), max_size=5))
def test_product_is_exact_or_refuses(dims):
    for kind in (int, np.int64, np.uint64):
        if math.prod(dims) < 2**63:
            result = product(*map(kind, dims))
            assert (result, type(result)) == (math.prod(dims), int)
        else:
            with pytest.raises(ValueError, match="at most 9223372036854775807"):
                product(*map(kind, dims))


def test_product_at_the_edges():
    assert product() == 1
    assert product(2**63 - 1) == 2**63 - 1
    assert product(2**62, 4, 0) == 0
    assert product(np.int32(2**16), np.int32(2**16), np.uint8(255)) == 255 * 2**32
    for dims in [(-1,), (-2, -2), (0, -1), (2**63,), (0, 2**63), (2**62, 2)]:
        with pytest.raises(ValueError, match="expected"):
            product(*dims)


@pytest.mark.parametrize("value", NOT_INTEGERS, ids=repr)
@pytest.mark.parametrize("function", [product, narrow])
def test_non_integers_are_refused(function, value):
    with pytest.raises(TypeError, match="expected an integer") as caught:
        function(value)
    assert isinstance(caught.value, CukernError)


def test_narrow():
    for value in (0, np.int8(5), 2**32 - 1):
        assert (narrow(value), type(narrow(value))) == (value, np.uint32)
    for value in (-1, 2**32, np.int64(2**32 + 5)):
        with pytest.raises(ValueError, match=f"0 to 4294967295, got {value}"):
            narrow(value)


def test_require_names_the_operand_and_both_sizes():
    require("weight", 8, np.int64(8))
    require("weight", (2, 8), (2, 8))
    with pytest.raises(ValueError, match=r"^weight: expected size 8, got 7$"):
        require("weight", 8, 7)
    with pytest.raises(ValueError, match=r"^out: expected shape \(2, 8\), got \(8, 2\)$"):
        require("out", (2, 8), (8, 2))
