"""QuantizedLinear.warm_up."""

import numpy as np
import pytest

from cukern.ops.quantized_linear import router
from cukern.ops.quantized_linear.jobs import rounded
from tests.support import run_python
from tests.support.linear import exact_weight, layer_in


def test_it_plans_both_ends_of_each_run_of_token_counts():
    for most in (0, 1, 8, 9, 300):
        counts = np.arange(1, most + 1)
        runs = [counts[[rounded(n) == last for n in counts]] for last in {*map(rounded, counts)}]
        assert {*router._edges(most)} == {run[end] for run in runs for end in (0, -1)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight", "dtype"),
    [
        ("exact_weight((2048, 512))", "bfloat16"),
        ("exact_weight((64, 500))", "float16"),
        ("exact_weight((64, 512), 'dynamic8')", "bfloat16"),
        ("TILED_KINDS['gptq-shuffled'].exact((64, 512))", "float32"),
    ],
)
def test_nothing_compiles_afterwards(weight, dtype):
    code = f"""
import cupy
from tests.support import forbid_compiling
from tests.support.linear import *
from tests.support.weights import TILED_KINDS
weight = {weight}
bias = whole_numbers(weight.shape[:1])
x = whole_numbers((600, weight.shape[1]), np.dtype({dtype!r}))
layer, placed = layer_in(cupy, weight, bias), put(cupy, x)
layer.warm_up(len(x), x.dtype)
forbid_compiling()
rows = [get(layer(placed[: n + 1])[n]) for n in range(len(x))]
assert_exact(np.stack(rows), weight, bias, x)
"""
    run_python(code)


@pytest.mark.gpu
def test_bad_arguments(cupy):
    layer = layer_in(cupy, exact_weight((32, 256)))
    with pytest.raises(ValueError, match=r"^max_tokens: "):
        layer.warm_up(-1, "float16")
    with pytest.raises(TypeError, match=r"^dtype: "):
        layer.warm_up(8, "int8")
