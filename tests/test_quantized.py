import dataclasses

import numpy as np
import pytest

from cukern import CukernError, dequantize
from cukern.testing.data import random_quantized
from cukern.values import BFLOAT16, FLOAT32, UINT8
from tests.support import assert_same_bits


def test_attributes():
    q = random_quantized((3, 101), "nf4", nested=True)
    assert (q.format, q.shape, q.dtype, q.block_size) == ("nf4", (3, 101), BFLOAT16, 64)
    assert q.nbytes == 152 + 5 + 4 * (16 + 1 + 256 + 1)
    assert "format='nf4', shape=(3, 101), dtype=bfloat16" in repr(q)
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
