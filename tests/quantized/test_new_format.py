"""One .py, one .cuh and one registration make a format."""

import pickle

import numpy as np
import pytest

import cukern
from cukern.quantized.formats import FORMATS
from cukern.runtime.op import Op
from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvrtc import compile_program
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS, UINT8
from tests.quantized.zero_point import ZeroPoint
from tests.support import assert_same_array, assert_same_bits, get, put, put_quantized
from tests.support.linear import assert_exact, layer_in, whole_numbers
from tests.support.plans import TARGETS, Planner

FORMAT = ZeroPoint()
every_weight = pytest.mark.parametrize(
    ("columns", "group", "scale_dtype", "symmetric"),
    [(256, 64, FLOAT16, False), (200, 48, FLOAT32, True), (70, 32, FLOAT16, False)],
)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(FORMATS, FORMAT.name, FORMAT)


def weight_of(shape, group, scale_dtype=FLOAT16, symmetric=False):
    """Its values have few bits, so that sums with whole numbers are exact."""
    spec, rng = FORMAT.spec(shape, group), np.random.default_rng(0)
    groups = spec.parts["scales"].size
    parts = {
        "codes": rng.integers(0, 256, spec.parts["codes"].size, UINT8),
        "scales": (rng.integers(-7, 8, groups) / 8).astype(scale_dtype),
        "zeros": None if symmetric else rng.integers(0, 16, groups, UINT8),
    }
    return cukern.QuantizedArray.assemble(spec, BFLOAT16, parts)


def test_by_hand(xp):
    q = cukern.QuantizedArray(
        format="zero_point",
        shape=(2, 6),
        dtype=FLOAT32,
        block_size=4,
        codes=np.array([0x21, 0x43, 0x65, 0x87, 0xA9, 0xCB], UINT8),
        scales=np.array([1, 10, 100, -1], FLOAT16),
        other_parts={"zeros": np.array([0, 7, 8, 1], UINT8)},
    )
    values = [[1, 2, 3, 4, -20, -10], [-100, 0, 100, 200, -10, -11]]
    assert get(cukern.dequantize(put_quantized(xp, q))).tolist() == values
    assert get(cukern.dequantize(put_quantized(xp, q)[1])).tolist() == values[1]
    assert_same_array(pickle.loads(pickle.dumps(put_quantized(xp, q))), q)


@every_weight
@pytest.mark.parametrize("layout", ["dense", "offset", "every_other"])
def test_it_dequantizes_and_slices(xp, layout, columns, group, scale_dtype, symmetric):
    q = weight_of((3, 40, columns), group, scale_dtype, symmetric)
    placed = put_quantized(xp, q, layout)
    for dtype in FLOATS:
        whole = cukern.reference.dequantize(q, dtype=dtype)
        for index in (np.s_[:], 1, np.s_[2, 7:30]):
            assert_same_bits(cukern.dequantize(placed[index], dtype=dtype), whole[index])
    assert_same_bits(
        cukern.dequantize(cukern.join_rows([placed[:1], placed[1:]])), whole.astype(BFLOAT16)
    )


@pytest.mark.against_reference
@every_weight
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_it_makes_a_layer(xp, dtype, columns, group, scale_dtype, symmetric):
    weight, bias = weight_of((37, columns), group, scale_dtype, symmetric), whole_numbers((37,))
    layer = layer_in(xp, weight, bias)
    assert_same_array(layer.weight, weight)
    for tokens in (1, 40, 100):
        x = whole_numbers((tokens, columns), dtype)
        assert_exact(layer(put(xp, x)), weight, bias, x)


def test_its_kernels_plan_and_compile_without_a_gpu(monkeypatch):
    planner, weight = Planner(TARGETS[86]), weight_of((37, 256), 64)
    monkeypatch.setattr(Op, "run", lambda op, *arguments: planner.run(op, *arguments))
    cukern.QuantizedLinear(weight)(cukern.dequantize(weight))
    assert [str(launch.variant) for launch in planner.launches] == [
        "dequantize<bf16, ZeroPoint<f16>>",
        "quantized_linear_general<bf16, ZeroPoint<f16>>",
    ]
    for launch in planner.launches:
        assert not compile_program(launch.variant.program(), Arch(86)).warnings


def test_what_it_does_not_have_is_refused_by_name(tmp_path):
    q = weight_of((4, 64), 32)
    for refused in (
        lambda: cukern.quantize(cukern.dequantize(q), q.format),
        lambda: cukern.save_checkpoint(tmp_path, {"layer.weight": q}),
    ):
        with pytest.raises(ValueError, match=r"expected one .*, got '?zero_point"):
            refused()
    with pytest.raises(ValueError, match=r"^zeros: .*\(8,\), got \(7,\)"):
        q.with_parts(q.parts | {"zeros": q.parts["zeros"][1:]})
