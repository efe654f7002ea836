"""The harness's strategies, the arrays that they stand for, and their guarded buffers."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import find, given
from hypothesis import strategies as st

import cukern
from cukern import testing
from cukern.testing import Guarded, Output, QuantizedSample, Sample
from cukern.testing.data import FLOAT_KINDS
from cukern.testing.layouts import LAYOUTS, VIEWS, WRITABLE
from cukern.testing.snippet import spell
from cukern.values import BFLOAT16, FLOATS
from tests.support import KINDS, assert_same_array, get


def draws(strategy, count=150):
    """As `check` draws them."""
    found = []

    def note(drawn):
        found.extend(drawn)
        return 0

    arguments = {"drawn": st.tuples(strategy)}
    testing.check(lambda drawn: 0, note, arguments, device="cpu", examples=count)
    return found


def test_sizes_reach_the_edges_and_what_lies_between():
    found = set(draws(testing.sizes(), 250))
    edges = {base << shift for base in (32, 48) for shift in range(7)}
    near = [{edge + nudge for edge in edges} for nudge in (0, 1, -1, 8, -8)]
    assert all(len(found & sizes) > len(edges) / 3 for sizes in near)
    assert len(found.difference(range(32), *near)) > 20
    assert found >= {1, 4200}


@given(st.integers(0, 5000), st.integers(0, 10**7), st.integers(1, 100), st.data())
def test_sizes_keep_their_bounds(low, extra, step, data):
    size = data.draw(testing.sizes(low, low + step + extra, multiple_of=step))
    assert low <= size <= low + step + extra
    assert size % step == 0


@pytest.mark.parametrize("limit", [0, 5, 32, 256, 1024])
def test_sizes_shrink_to_the_first_that_fails(limit):
    assert find(testing.sizes(), lambda size: size > limit) == limit + 1


def test_shapes_keep_their_bounds_and_are_long_in_each_axis():
    found = draws(testing.shapes(2, max_elements=5000))
    assert all(1 <= rows * columns <= 5000 for rows, columns in found)
    assert min(np.max(found, axis=0)) > 512
    assert {len(shape) for shape in draws(testing.shapes())} == {1, 2, 3}
    assert (0,) in draws(testing.shapes(1, empty=True))


def test_arrays_cover_dtypes_layouts_and_values_and_shrink_to_plain_ones():
    strategy = testing.arrays((3, testing.sizes()))
    found = draws(strategy)
    assert all(sum(each.dtype == dtype for each in found) > 25 for dtype in FLOATS)
    assert {each.layout for each in found} == set(VIEWS)
    assert {each.values for each in found} == {"normal", "positive", "special"}
    assert find(strategy, lambda sample: True) == Sample((3, 1), BFLOAT16)
    assert {(q.format, q.nested) for q in draws(testing.quantized((8,)))} == set(KINDS)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values_are_there(dtype):
    def seen(kind):
        samples = [Sample(9, dtype, values=kind, seed=seed).make() for seed in range(200)]
        return {str(float(value)) for sample in samples for value in sample}

    info = ml_dtypes.finfo(dtype)
    assert seen("special") >= {"0.0", "-0.0", "inf", "-inf", "nan"}
    extremes = (info.max, -info.max, info.smallest_normal, info.smallest_subnormal)
    assert seen("extreme") >= {str(float(value)) for value in extremes}
    for kind in ("normal", "positive", "integers", "wide", "extreme"):
        assert not seen(kind) & {"inf", "-inf", "nan"}


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_integers_saturate(dtype):
    values = Sample(99, dtype, values="positive", scale=1e30).make()
    assert (values > np.iinfo(dtype).max * 0.99).all()


any_shape = testing.shapes((0, 1, 2, 3), max_elements=300, empty=True)
samples = testing.arrays(any_shape, [*FLOATS, "float64"], values=FLOAT_KINDS, layouts=LAYOUTS)
recipes = samples | testing.arrays(any_shape, "uint8") | testing.quantized(testing.shapes(2))


@given(recipes)
def test_a_recipe_and_its_array_print_as_code(recipe):
    names = {"testing": testing, "np": np, "cukern": cukern}
    assert eval(spell(recipe), names) == recipe
    made = recipe.make()
    assert (made.shape, made.dtype) == (recipe.shape, recipe.dtype)
    assert_same_array(recipe.make(), made)
    if made.nbytes < 1000:
        assert spell(eval(spell(made), names)) == spell(made)


@given(samples, st.sampled_from([None, 0]))
def test_a_guarded_array_has_its_values(xp, sample, guard):
    guarded = Guarded(xp, sample.make(), sample.layout, guard)
    assert isinstance(guarded.array, xp.ndarray)
    assert guarded.array.shape == sample.shape
    assert_same_array(guarded.read(), sample.make())
    guarded.assert_unchanged()
    if sample.layout != "odd_byte":  # CuPy could not read it
        assert_same_array(get(guarded.array), sample.make())


@pytest.mark.parametrize("layout", WRITABLE)
def test_every_byte_around_an_array_is_watched(layout):
    guarded = Guarded.poisoned(np, Output((2, 3, 2), "float16"), layout, guard=1)
    caught = 0
    for place in range(guarded.buffer.size):
        guarded.buffer[place] ^= 1
        with pytest.raises(AssertionError) as error:
            guarded.assert_unchanged()
        caught += str(error.value).startswith("1 bytes changed: ")
        guarded.buffer[place] ^= 1
    assert caught == guarded.buffer.size - 24


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_kernel_that_ignores_the_layout_stays_in_the_buffer(layout):
    guarded = Guarded(np, Sample((300, 50), "float32", layout=layout).make(), layout)
    start = guarded.array.ctypes.data - guarded.buffer.ctypes.data
    assert start + guarded.array.nbytes <= guarded.buffer.size


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: Sample((-1,), "float32"), "shape"),
        (lambda: Sample(4, "U1"), "dtype"),
        (lambda: Sample(4, None), "dtype"),
        (lambda: Sample(4, "int8", values="special"), "values"),
        (lambda: Sample(4, "float32", layout="sideways"), "layout"),
        (lambda: Sample(4, "float32", layout="broadcast_rows", in_place=True), "layout"),
        (lambda: Sample(4, "float32", seed=-1), "seed"),
        (lambda: Output(4, "float32", layout="broadcast_rows"), "layout"),
        (lambda: QuantizedSample(4, "float32", format="int8", nested=True), "format"),
        (lambda: QuantizedSample(4, "float32", block_size=48), "block_size"),
        (lambda: Guarded(np, np.arange(2), "broadcast_rows"), "values"),
        (lambda: testing.sizes(9, 15, multiple_of=8), "high"),
        (lambda: testing.shapes(max_elements=0), "max_elements"),
        (lambda: testing.arrays((4,), []), "dtype"),
    ],
)
def test_bad_arguments(make, argument):
    with pytest.raises(cukern.CukernError, match=f"^{argument}: "):
        make()
