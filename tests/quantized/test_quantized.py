import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern import CukernError, dequantize
from cukern.quantized import parts_of
from cukern.testing.data import random_quantized
from cukern.values import BFLOAT16, FLOAT32, UINT8
from tests.support import KINDS, assert_same_array, assert_same_bits, get, put_quantized


def test_attributes():
    q = random_quantized((3, 101), "nf4", nested=True)
    assert (q.format, q.shape, q.dtype, q.block_size) == ("nf4", (3, 101), BFLOAT16, 64)
    assert q.nbytes == 152 + 5 + 4 * (16 + 1 + 256 + 1)
    assert repr(q) == (
        "QuantizedArray(format='nf4', shape=(3, 101), dtype=bfloat16, block_size=64, nested=True, "
        "nbytes=1_253, device='cpu')"
    )
    with pytest.raises(TypeError, match=r"cukern\.dequantize"):
        np.asarray(q)
    assert q.to_host().codes is q.codes
    with pytest.raises(dataclasses.FrozenInstanceError):
        q.shape = (4, 101)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("nf4", {"format": "nf3"}, "format: .*nf4, fp4, dynamic8, int8.*nf3"),
        ("nf4", {"format": "dynamic8"}, r"codes: .*\(256,\).*\(128,\)"),
        ("nf4", {"block_size": 48}, "block_size: .*power of two.*48"),
        ("nf4", {"block_size": 8192}, "block_size: .*8192"),
        ("nf4", {"block_size": 32}, r"scales: .*\(8,\).*\(4,\)"),
        ("nf4", {"block_size": 64.0}, "block_size: .*integer"),
        ("nf4", {"shape": (4, 65)}, "codes: "),
        ("nf4", {"shape": (-4, -64)}, "shape: .*-4"),
        ("nf4", {"shape": (2**40, 2**40)}, "product of"),
        ("nf4", {"shape": (0, 2**62)}, "product of"),
        ("nf4", {"shape": (256,) + (1,) * 64}, "shape: .*64 axes"),
        ("nf4", {"shape": 256}, "shape: .*tuple"),
        ("nf4", {"dtype": np.float64}, "dtype: .*float64"),
        ("nf4", {"table": None}, "table: .*NoneType"),
        ("nf4", {"table": np.zeros(15, FLOAT32)}, r"table: .*\(16,\)"),
        ("nf4", {"codes": np.zeros((64, 2), UINT8).T}, r"codes: .*\(2, 64\)"),
        ("nf4", {"scales": np.zeros(4, UINT8)}, "scales: .*float32.*uint8"),
        ("nf4", {"nested_offset": np.zeros(1, FLOAT32)}, "nested_offset: expected None"),
        ("int8", {"shape": (64, 4)}, "block_size: .*row length 4"),
        ("int8", {"shape": ()}, "shape: .*one axis"),
        ("int8", {"codes": np.zeros(256, UINT8)}, "codes: .*int8.*uint8"),
    ],
)
def test_parts_that_disagree_are_refused(format, change, message):
    with pytest.raises(CukernError, match=f"^{message}") as caught:
        dataclasses.replace(random_quantized((4, 64), format), **change)
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.gpu
def test_to_device_and_back(cupy):
    q = random_quantized((4, 64), "fp4", nested=True)
    on_gpu = q.to_device()
    assert isinstance(dequantize(on_gpu), cupy.ndarray)
    assert (on_gpu.nbytes, on_gpu.to_device().codes is on_gpu.codes) == (q.nbytes, True)
    assert "cuda:0" in repr(on_gpu)
    assert_same_bits(dequantize(on_gpu.to_host()), dequantize(q))
    with pytest.raises(ValueError, match=r"^scales: .*cuda:0.*cpu"):
        dataclasses.replace(on_gpu, scales=q.scales)
    with pytest.raises(ValueError, match=r"^device: .*99"):
        q.to_device(99)


@pytest.mark.parametrize(("format", "nested"), KINDS)
def test_it_pickles(xp, format, nested):
    q = put_quantized(xp, random_quantized((5, 37), format, nested=nested))
    again = pickle.loads(pickle.dumps(q))
    assert isinstance(again.codes, xp.ndarray)
    assert_same_array(again, q)


@st.composite
def shapes_and_indices(draw):
    batch = draw(st.lists(st.integers(1, 40), min_size=1, max_size=2))
    shape = (*batch, draw(st.one_of(st.integers(1, 70), st.sampled_from([96, 576, 1024, 4304]))))
    integers = [draw(st.integers(-n, n - 1)) for n in batch[: draw(st.integers(0, len(batch)))]]
    ends = st.one_of(st.none(), st.integers(-45, 45))
    sliced = len(integers) < len(batch) and draw(st.booleans())
    return shape, (*integers, *[slice(draw(ends), draw(ends))] * sliced)


@given(shapes_and_indices(), st.sampled_from(KINDS), st.sampled_from([32, 64, 128, 4096]))
def test_rows_decode_as_they_did_in_the_whole(xp, shape_and_index, kind, block_size):
    (shape, index), (format, nested) = shape_and_index, kind
    whole = random_quantized(shape, format, block_size=block_size, nested=nested, dtype=FLOAT32)
    rows = put_quantized(xp, whole)[index]
    assert isinstance(rows.codes, xp.ndarray)
    assert_same_bits(dequantize(rows), dequantize(whole)[index])


@pytest.mark.parametrize(("format", "nested"), KINDS)
def test_an_expert_on_a_block_boundary_is_a_view(xp, format, nested):
    q = put_quantized(xp, random_quantized((3, 64, 256), format, nested=nested))
    expert = q[np.int64(1)]
    assert (expert.shape, expert.block_size, expert.nested) == ((64, 256), q.block_size, nested)
    for name, part in parts_of(expert).items():
        assert part.base is not None or part is getattr(q, name)
    assert_same_bits(dequantize(q[1, 2:5, :][1]), get(dequantize(q))[1, 3])
    assert [each.shape for each in q] == [(64, 256)] * 3
    with pytest.raises(TypeError, match=r"^iteration: .*rows"):
        list(q[0, 0])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (3, "in range"),
        ((0, -5), "in range"),
        ((0, 0, 0), "whole rows"),
        (np.s_[:, :, :32], "whole rows"),
        (np.s_[0, 0, ::-1], "whole rows"),
        (np.s_[::2], "follow one another"),
        (np.s_[:, 1], "follow one another"),
        (np.s_[:, :2], "follow one another"),
        ((0, 0, 0, 0), "no more indices"),
        *[(key, "integers and slices") for key in ([0], True, None, ..., 1.0, np.s_[::0])],
    ],
    ids=str,
)
def test_other_indices_are_refused(index, message):
    with pytest.raises(IndexError, match=f"^index: .*{message}") as caught:
        random_quantized((3, 4, 64), "nf4")[index]
    assert isinstance(caught.value, CukernError)
