"""`testing.check`, on faulty NumPy functions. test_planted.py does the same with kernels."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import cukern
from cukern import testing
from cukern.errors import CompileError
from cukern.testing import CheckFailure, Output, Sample
from tests.support import run_python

check = functools.partial(testing.check, device="cpu")
check_case = functools.partial(testing.check_case, device="cpu")


def like_x(x):
    return testing.outputs(x.shape, x.dtype)


MATRICES = {"x": testing.arrays(testing.shapes(2)), "out": like_x}
VECTORS = {"x": testing.arrays(testing.shapes(1), layouts="dense"), "out": like_x}


def same(x):
    return x


def copy(x, out):
    out[...] = x


def longer(array):
    return as_strided(array, (array.size + 1,), (array.itemsize,))


def drops_the_tail_of_long_rows(x, out):
    end = x.shape[1] - x.shape[1] % 8 * (x.shape[1] > 256)
    out[:, :end] = x[:, :end]


def ignores_strides(x, out):
    out[...] = as_strided(x, x.shape, out.strides)


def copies_one_more(x, out):
    longer(out)[...] = longer(x)


def writes_after_its_input(x, out):
    out[...] = x
    longer(x)[-1] = 0


def clears_its_input(x, out):
    out[...] = x
    x[-1] = 0


def adds_to_its_output(x, out):
    with np.errstate(all="ignore"):
        out[...] = x + 0 * out


def skips_nans(x, out):
    np.copyto(out, x, where=x == x)


def refuses_long_rows(x, out):
    if x.size > 64:
        raise ValueError("too long")
    out[...] = x


@pytest.mark.parametrize(
    ("function", "arguments", "fault", "pattern"),
    [
        (drops_the_tail_of_long_rows, MATRICES, "unwritten", r"the last 1 of axis 1.*\(1, 257\)"),
        (ignores_strides, MATRICES, "poison", r"ignored stride.*Sample\(\(., .\), .* layout="),
        (copies_one_more, VECTORS, "bounds", r"outside out: 2 bytes changed: up to 2 past its"),
        (writes_after_its_input, VECTORS, "bounds", r"outside x: "),
        (clears_its_input, VECTORS, "input", r"changed its input x: 1 of 1 "),
        (adds_to_its_output, VECTORS, "poison", r"reads an output"),
        (skips_nans, VECTORS, "unwritten", r"values='special'"),
        (refuses_long_rows, VECTORS, "raised", r"it raised ValueError: too long.*\(\(65,\)"),
    ],
)
def test_a_fault_is_named_shrunk_and_reproduced(function, arguments, fault, pattern):
    with pytest.raises(CheckFailure, match=f"(?s){pattern}") as caught:
        check(function, same, arguments)
    assert caught.value.fault == fault
    assert isinstance(caught.value, cukern.CukernError)
    with pytest.raises(CheckFailure) as again:
        exec(caught.value.snippet, {"function": function, "same": same})
    assert str(caught.value).startswith(f"{again.value}\n\nTo reproduce it:")


def test_the_first_failure_shows_the_pattern_that_the_shrunk_one_lacks():
    def truncated(x):
        return (x.view(np.uint32) >> 16).astype(np.uint16).view("bfloat16")

    x = testing.arrays(testing.shapes(2), "float32", values="normal", layouts="dense")
    with pytest.raises(CheckFailure) as caught:
        check(truncated, lambda x: x.astype("bfloat16"), {"x": x})
    shrunk, _, first = str(caught.value).partition("\n\nBefore shrinking, with x (")
    assert ("truncates" in shrunk, "truncates" in first) == (False, True)


def test_the_simplest_case_is_always_tried():
    for examples in (1, 2, 30):
        with pytest.raises(CheckFailure, match=r"Sample\(\(1, 1\)"):
            check(lambda x: -x if x.size == 1 else x, same, {"x": MATRICES["x"]}, examples=examples)
    assert check(same, same, {"x": Sample(1, "int8")}).cases == 1


def test_a_right_function_passes():
    passed = check(copy, same, MATRICES, examples=70)
    assert repr(passed) == "<70 cases passed: values, bounds, input, unwritten, repeat>"


def test_the_snippet_has_the_lambdas_and_options_of_the_call():
    arguments = {"x": testing.arrays((2,), "float16"), "a": np.float32(3), "b": np.array([np.inf])}
    with pytest.raises(CheckFailure) as caught:
        check(lambda x, a, b: x, lambda x, **_: -x, arguments, ulps=2, atol=lambda **_: 1e-9)
    assert caught.value.snippet.splitlines() == [
        "import numpy as np",
        "from cukern import testing",
        "",
        "testing.check_case(",
        "    lambda x, a, b: x,",
        "    lambda x, **_: -x,",
        "    {",
        "        'x': testing.Sample((2,), 'float16'),",
        "        'a': np.dtype('float32').type(3.0),",
        "        'b': np.array([float('inf')], 'float64').reshape((1,)),",
        "    },",
        "    ulps=2,",
        "    atol=lambda **_: 1e-09,",
        "    device='cpu',",
        ")",
    ]
    with pytest.raises(CheckFailure, match="disagrees with the reference"):
        exec(caught.value.snippet, {})


def test_a_fault_that_shows_only_once_is_reported():
    calls = itertools.count()

    def racy(x, out):
        out[...] = 7 if next(calls) == 62 else x

    with pytest.raises(CheckFailure, match="a race") as caught:
        check(racy, same, VECTORS, examples=100)  # enough to reach that call in any profile
    assert caught.value.fault == "repeat"


def test_without_the_repeat_check_every_run_must_still_be_close():
    calls = itertools.count()

    def jittery(x):
        return (x.view(np.uint16) + np.uint16(next(calls) % 2)).view(x.dtype)

    arguments = {"x": Sample(9, "float16")}
    check_case(jittery, same, arguments, ulps=1, skip="repeat")
    for options in ({"ulps": 1}, {"skip": "repeat"}):
        with pytest.raises(CheckFailure):
            check_case(jittery, same, arguments, **options)


def test_an_argument_in_place():
    def double(x):
        x *= 2

    arguments = {"x": testing.arrays(testing.shapes(), in_place=True)}
    assert check(double, lambda x: x + x, arguments).cases
    with pytest.raises(CheckFailure, match="x: 1 of 1"):
        check(double, same, arguments)


def test_results_must_agree_in_number_shape_and_kind():
    arguments = {"x": Sample((2, 64), "float32")}
    for function, reference, message in [
        (lambda x: None, same, "got no result, and no Output"),
        (lambda x: (x, x), same, r"expected \['result'\], got \['result\[0\]'"),
        (lambda x: x.T, same, r"expected float32\(2, 64\), got float32\(64, 2\)"),
        (lambda x: x.astype("float16"), same, "expected float32.*got float16"),
        (cukern.quantize, lambda x: cukern.quantize(x.reshape(-1)), r"float32\(128,\)"),
    ]:
        with pytest.raises(CheckFailure, match=message):
            check_case(function, reference, arguments)


def test_the_reference_cannot_disturb_the_inputs():
    def in_place(x):
        x *= -1
        return x

    assert check(lambda x: -x, in_place, {"x": VECTORS["x"]}).cases


def test_a_strategy_for_all_arguments_a_seed_and_assume():
    def seen(seed):
        sizes = []

        def reference(x):
            assume(x.size % 2)
            sizes.append(x.size)
            return x

        check(same, reference, st.fixed_dictionaries({"x": VECTORS["x"]}), examples=20, seed=seed)
        return sizes

    assert seen(1) == seen(1) != seen(2)
    assert len(seen(1)) == 20


def test_errors_that_are_not_the_functions_stop_the_search():
    calls = []

    def broken(**arguments):
        calls.append(arguments)
        raise CompileError("no")

    for function, reference in ((broken, same), (copy, broken)):
        with pytest.raises(CompileError, match="In this case:"):
            check(function, reference, VECTORS)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"function": None}, "function: "),
        ({"reference": None}, "reference: "),
        ({"reference": lambda x: None}, "reference: .*nothing to compare"),
        ({"reference": lambda x: (x, x)}, r"reference: .*each of \['out'\], got 2"),
        ({"arguments": [Output(1, "float32")]}, "arguments: "),
        ({"arguments": {"out": like_x, "x": VECTORS["x"]}}, "out: .*earlier arguments"),
        ({"arguments": {"x": type("Tensor", (), {"__dlpack__": None})()}}, "x: .*Tensor"),
        ({"skip": "values"}, "skip: "),
        ({"skip": None}, "skip: "),
        ({"device": "tpu"}, "device: "),
        ({"guard": -1}, "guard: "),
        ({"examples": 0}, "examples: "),
        ({"ulps": -1}, "ulps: "),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        check(**{"function": copy, "reference": same, "arguments": VECTORS} | change)


def test_with_no_gpu_nothing_passes_and_only_the_search_needs_hypothesis():
    code = """
import os, sys
os.environ["CUDA_VISIBLE_DEVICES"], sys.modules["hypothesis"] = "", None
import cukern
case = lambda x: x, lambda x: x, {"x": cukern.testing.Sample(4, "float32")}
cukern.testing.check_case(*case, device="cpu")
for name in ("check_case", "check"):
    try:
        getattr(cukern.testing, name)(*case)
    except cukern.CukernError as error:
        print(error)
"""
    no_gpu, no_hypothesis = run_python(code).splitlines()
    assert no_gpu.startswith("no usable GPU")
    assert no_hypothesis.endswith("pip install '.[test]'")


def test_every_name_loads():
    assert all(getattr(testing, name).__name__ == name for name in testing.__all__)
    assert not hasattr(testing, "checked")
