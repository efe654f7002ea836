import contextlib

import numpy as np
import pytest
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import Guarded, Output, Sample
from cukern.testing.data import random_floats
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, dtypes, get, put, seeds
from tests.support.linear import whole_numbers

every_style = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def tables(positions, pairs, dtype=FLOAT32):
    angles = np.arange(positions)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


@every_style
def test_reference_multiplies_complex_numbers(interleaved):
    x, (cos, sin) = random_floats((2, 3, 2, 11), FLOAT32), tables(7, 4)
    positions = np.array([[6, 0, 3], [1, 1, 5]])
    result = reference.rotary(x, cos, sin, positions, interleaved=interleaved)
    for b, t, h, i in np.ndindex(2, 3, 2, 4):
        pair = [2 * i, 2 * i + 1] if interleaved else [i, i + 4]
        turn = complex(cos[positions[b, t], i], sin[positions[b, t], i])
        assert complex(*result[b, t, h, pair]) == pytest.approx(complex(*x[b, t, h, pair]) * turn)
    assert_same_bits(result[..., 8:], x[..., 8:])


@every_style
def test_each_pair_turns_by_its_own_axis(xp, interleaved):
    x, angles, axes = random_floats((2, 3, 2, 16), FLOAT32), tables(7, 8), [0, 0, 2, 1, 2, 1, 1, 0]
    positions = np.random.default_rng(0).integers(0, 7, (2, 3, 3))
    arrays = [put(xp, each) for each in (x, *angles, positions)]
    result = get(cukern.rotary(*arrays, axes=axes, interleaved=interleaved))
    for i, axis in enumerate(axes):
        pair = [2 * i, 2 * i + 1] if interleaved else [i, i + 8]
        alone = reference.rotary(x, *angles, positions[..., axis], interleaved=interleaved)
        assert_same_bits(result[..., pair], alone[..., pair])


def test_slots_apart_from_positions_make_a_ring_buffer(xp):
    (q, k, v), angles, positions = random_floats((3, 1, 3, 2, 32)), tables(9, 16), np.arange(6, 9)
    caches = put(xp, np.zeros((2, 1, 4, 2, 32), BFLOAT16))
    arrays = [put(xp, each) for each in (q, k, v, *angles, positions)]
    result = cukern.rotary_append(*arrays, *caches, slots=put(xp, positions % 4))
    assert_same_bits(result, reference.rotary(q, *angles, positions))
    assert_same_bits(get(caches)[0][:, [2, 3, 0]], reference.rotary(k, *angles, positions))
    assert_same_bits(get(caches)[1][:, [2, 3, 0]], v)


@st.composite
def calls(draw, append):
    """Half of them have the sizes and layouts that go in vectors."""
    dtype, friendly = draw(dtypes), draw(st.booleans())
    unit = 8 if friendly else 1
    pairs = unit * draw(st.integers(1, 9))
    width = 2 * pairs + unit * draw(st.sampled_from([0, 0, 1, 2, 3, 12]))
    batch, tokens, rows = (draw(st.integers(1, most)) for most in (3, 9, 12))
    kinds = ["dense", "heads", "spaced", "padded_rows", "reversed_rows"] if friendly else LAYOUTS
    written = st.sampled_from([kind for kind in kinds if kind in WRITABLE])

    def array(shape, dtype=dtype):
        return draw(testing.arrays(shape, dtype, values=("normal", "bits"), layouts=kinds))

    rng, table = np.random.default_rng(draw(seeds)), draw(st.sampled_from([FLOAT32, dtype]))
    positions = rng.permuted(np.tile(np.arange(-1, rows + 8), (batch, 1)), axis=1)[:, :tokens]
    positions = positions[0] if draw(st.booleans()) else positions
    shape = (batch, tokens, draw(st.integers(1, 5)), width)
    call = {
        "q" if append else "x": array(shape),
        "cos": array((rows + 6, pairs), table),
        "sin": array((rows + 6, pairs), table),
        "positions": positions.astype(draw(st.sampled_from([np.int32, np.int64]))),
        "interleaved": draw(st.booleans()),
        "out": Output(shape, dtype, layout=draw(written)),
    }
    if axes := draw(st.sampled_from([0, 0, 0, 1, 2, 3, 4])):
        in_order = draw(st.sampled_from([list, sorted]))  # interleaved, or in sections
        call["axes"] = in_order(rng.integers(0, axes, pairs).tolist())
    if append and (axes or draw(st.booleans())):
        call["slots"] = call["positions"]
    if axes or "slots" in call:
        outer = draw(st.sampled_from([(batch, tokens), (tokens,)]))
        call["positions"] = rng.integers(-1, rows + 7, (*outer, axes) if axes else outer)
    if append:
        kv_heads, slots = draw(st.integers(1, 3)), draw(st.integers(1, 20))
        outer, value_width = (batch, slots), width - unit * draw(st.integers(0, width // unit - 1))
        if draw(st.booleans()):  # two of the pages are out of range
            outer = (4 * batch - 2, slots // 3)
            call["pages"] = rng.permutation(4 * batch).reshape(batch, 4) - 1
        for name, each in (("k", width), ("v", value_width)):
            call[name], shape = array((batch, tokens, kv_heads, each)), (*outer, kv_heads, each)
            cache = Sample(shape, dtype, layout=draw(written), seed=draw(seeds), in_place=True)
            call[f"{name}_cache"] = cache
    return call


@every_style
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [2, 46, 80, 128, 1032])
def test_a_norm_of_each_head_has_the_bits_of_rms_norm(xp, interleaved, dtype, width):
    """On whole numbers, the sum of whose squares has no order."""
    q, k, v = (put(xp, whole_numbers((2, 5, n, width), dtype, n)) for n in (3, 2, 2))
    angles = [put(xp, each) for each in (*tables(6, max(width // 16 * 4, 1)), np.arange(-1, 4))]
    q_norm = cukern.RMSNorm(put(xp, random_floats((width,), dtype)), cast_before_weight=True)
    k_norm = cukern.RMSNorm(put(xp, random_floats((width,), FLOAT32)), 0.5, weight_shift=1)

    def results(q, k, **norms):
        caches = put(xp, np.zeros((2, 2, 6, 2, width), dtype))
        out = cukern.rotary_append(q, k, v, *angles, *caches, interleaved=interleaved, **norms)
        return get(out), get(caches)

    normed_q, normed_k = (cukern.rms_norm(x, **n._asdict()) for x, n in [(q, q_norm), (k, k_norm)])
    expected = results(normed_q, normed_k)
    for actual in (
        results(q, k, q_norm=q_norm, k_norm=k_norm),
        results(normed_q, k, k_norm=k_norm),
    ):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    cukern.rotary(q, *angles, interleaved=interleaved, norm=q_norm, out=q)
    assert_same_bits(get(q), expected[0])


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_a_normalised_head_of_any_size_in_any_layout(xp, size):
    x = (random_floats((1, 4, 3, 128), FLOAT32) * np.float32(size)).astype(BFLOAT16)
    angles, weight = (*tables(4, 64), np.arange(4)), random_floats((128,))
    expected = reference.rotary(x, *angles, norm=cukern.RMSNorm(weight, eps=0))

    def result(layout):
        heads, placed = (Guarded(xp, each, layout).array for each in (x, weight))
        there = (put(xp, each) for each in angles)
        return get(cukern.rotary(heads, *there, norm=cukern.RMSNorm(placed, eps=0)))

    testing.assert_close(result("dense"), expected, ulps=1, atol=0.03)  # a term may be 1 ulp off
    for layout in WRITABLE:
        assert_same_bits(result(layout), result("dense"))


@pytest.mark.against_reference
def test_matches_the_reference(check):
    check(cukern.rotary, reference.rotary, calls(append=False))


@pytest.mark.against_reference
def test_append_matches_the_reference(check):
    def with_the_caches(**call):
        return reference.rotary_append(**call), call["k_cache"], call["v_cache"]

    check(cukern.rotary_append, with_the_caches, calls(append=True))


@every_style
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("width", "pairs"), [(128, 64), (256, 32), (80, 10)])
def test_a_fused_projection_into_caches_with_the_heads_outside(
    xp, dtype, width, pairs, interleaved
):
    host, angles = random_floats((2, 150, 12, width), dtype), tables(400, pairs)
    positions = np.arange(150) + np.array([[0], [200]])
    expected = np.ones((2, 2, 360, 2, width), dtype)
    q, k, v = np.split(host, [8, 10], axis=2)
    turned = reference.rotary_append(
        q, k, v, *angles, positions, *expected, interleaved=interleaved
    )

    fused, stored = put(xp, host), put(xp, np.ones((2, 2, 2, 360, width), dtype))
    q, k, v = xp.split(fused, [8, 10], axis=2)
    others = [put(xp, each) for each in (*angles, positions)]
    caches = [each.transpose(0, 2, 1, 3) for each in stored]
    assert cukern.rotary_append(q, k, v, *others, *caches, interleaved=interleaved, out=q) is q
    assert_same_bits(get(fused), np.concatenate([turned, host[:, :, 8:]], axis=2))
    assert_same_bits(get(stored).transpose(0, 1, 3, 2, 4), expected)


@pytest.mark.parametrize("layout", ["dense", "odd_rows", "transposed"])
@pytest.mark.parametrize("position", [-1, 4, 6, 2**31, 2**32, 2**32 + 1, -(2**63), 2**63 - 1])
def test_a_position_outside_stores_nothing_and_gives_nan(xp, position, layout):
    x = put(xp, random_floats((1, 1, 2, 32)))
    caches = [Guarded(xp, random_floats((1, 4, 2, 32)), layout) for _ in range(2)]
    others = [put(xp, each) for each in (*tables(6, 8), np.array([position]))]
    result = cukern.rotary_append(x, x, x, *others, *(each.array for each in caches))
    assert np.isnan(get(result)).all()
    for cache in caches:
        cache.assert_unchanged()


@pytest.mark.parametrize("emulated", [False, True])
def test_pages_get_what_a_dense_cache_does(xp, emulated):
    q, k, v = random_floats((3, 2, 9, 2, 32))
    arrays = q, k, v[..., :24], *tables(12, 8), np.arange(2, 11)
    dense = [np.ones((2, 12, 2, width), BFLOAT16) for width in (32, 24)]
    expected = reference.rotary_append(*arrays, *dense)
    pages, paged = (
        np.array([[5, 0, 3], [2, 6, 4]]),
        [np.ones((6, 4, 2, n), BFLOAT16) for n in (32, 24)],
    )
    expected[1, 2:6] = np.nan  # in page 6, which the caches lack

    caches = [put(xp, each) for each in paged]
    with cukern.emulate() if emulated else contextlib.nullcontext():
        result = cukern.rotary_append(*(put(xp, x) for x in arrays), *caches, pages=put(xp, pages))
    assert_same_bits(result, expected)
    for cache, stored, whole in zip(caches, paged, dense, strict=True):
        stored[pages[pages < 6]] = whole.reshape(2, 3, 4, 2, -1)[pages < 6]
        assert_same_bits(cache, stored)


@pytest.mark.parametrize(("tokens", "slots"), [(0, 3), (2, 0)])
def test_no_tokens_or_no_slots(xp, tokens, slots):
    x = put(xp, random_floats((1, tokens, 2, 16)))
    caches = [put(xp, np.ones((1, slots, 2, 16), BFLOAT16)) for _ in range(2)]
    others = [put(xp, each) for each in (*tables(6, 8), np.arange(tokens))]
    result = get(cukern.rotary_append(x, x, x, *others, *caches))
    assert_same_bits(result, np.full(x.shape, np.nan, BFLOAT16))
    assert all((get(cache) == 1).all() for cache in caches)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "error", "message"),
    [
        ("q", (3, 4, 16), BFLOAT16, ValueError, r"\(batch, tokens, heads, width\)"),
        ("q", (2, 3, 4, 16), np.float64, TypeError, "float64"),
        ("k", (2, 4, 2, 16), BFLOAT16, ValueError, r"\(2, 3, 2, 16\)"),
        ("v", (2, 3, 1, 16), BFLOAT16, ValueError, r"\(2, 3, 2, 16\)"),
        ("v", (2, 3, 2, 16), FLOAT16, TypeError, "float16"),
        ("cos", (9, 16), FLOAT32, ValueError, "1 to 8 pairs"),
        ("cos", (9, 8), FLOAT16, TypeError, "float16"),
        ("sin", (8, 8), FLOAT32, ValueError, r"\(9, 8\)"),
        ("positions", (2,), np.int32, ValueError, r"\(2, 3\) or \(3,\)"),
        ("positions", (3,), FLOAT32, TypeError, "int32 or int64"),
        ("k_cache", (2, 2, 5, 16), BFLOAT16, ValueError, r"\(2, 2, 2, 16\)"),
        ("v_cache", (2, 6, 2, 16), BFLOAT16, ValueError, r"\(2, 5, 2, 16\)"),
        ("v_cache", (2, 5, 2, 16), FLOAT32, TypeError, "float32"),
        ("v_cache", None, None, TypeError, "an array"),
    ],
)
def test_bad_arguments(xp, name, shape, dtype, error, message):
    call = good_call(xp) | {name: shape and put(xp, np.ones(shape, dtype))}
    with pytest.raises(error, match=f"^{name}: .*{message}"):
        cukern.rotary_append(**call)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"axes": [0, 1]}, ValueError, "axes: .*each of the 8 pairs"),
        ({"axes": [0.0] * 8}, TypeError, "axes: .*integers"),
        ({"axes": 8}, TypeError, "axes: .*integers"),
        ({"axes": [-1] * 8}, ValueError, "axes: .*0 to 3"),
        ({"axes": [4] * 8}, ValueError, "axes: .*0 to 3"),
        ({"axes": [2] * 8}, ValueError, "positions: .*3 to 4 coordinates"),
        ({"positions": np.zeros((3, 5), int)}, ValueError, "positions: .*2 to 4 coordinates"),
        ({"positions": np.zeros(3, int)}, ValueError, r"positions: .*\(2, 3, 3\) or \(3, 3\)"),
        ({"slots": None}, TypeError, "slots: .*several axes"),
        ({"slots": np.arange(2)}, ValueError, r"slots: .*\(2, 3\) or \(3,\)"),
    ],
)
def test_bad_axes_and_slots(xp, change, error, message):
    more = {"axes": [0, 1] * 4, "positions": np.zeros((3, 2), int), "slots": np.arange(3)} | change
    more = {name: put(xp, a) if isinstance(a, np.ndarray) else a for name, a in more.items()}
    with pytest.raises(error, match=f"^{message}"):
        cukern.rotary_append(**good_call(xp) | more)


def good_call(xp, heads=4, slots=5):
    shapes = {"q": (3, heads), "k": (3, 2), "v": (3, 2), "k_cache": (slots, 2)}
    shapes["v_cache"] = shapes["k_cache"]
    call = {name: np.ones((2, *middle, 16), BFLOAT16) for name, middle in shapes.items()}
    call |= dict(zip(("cos", "sin", "positions"), (*tables(9, 8), np.arange(3)), strict=True))
    return {name: put(xp, array) for name, array in call.items()}


@pytest.mark.parametrize(
    ("name", "other"), [("v_cache", "k_cache"), ("k_cache", "q"), ("k_cache", "k"), ("out", "k")]
)
def test_only_q_may_be_overwritten(xp, name, other):
    call = good_call(xp, heads=2, slots=3)
    with pytest.raises(ValueError, match=f"^{name}: expected memory apart from {other}, got"):
        cukern.rotary_append(**call | {name: call[other]})
