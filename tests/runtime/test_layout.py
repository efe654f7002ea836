"""The layout arithmetic, against a list of every element's offset."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern.runtime.layout import Layout, may_share_bytes
from cukern.testing.layouts import LAYOUTS, strides_of
from cukern.values import FLOAT16, UINT8

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=4).map(tuple)


@st.composite
def any_layouts(draw):
    shape = (*draw(shapes)[:3], draw(st.sampled_from([1, 3, 8, 16])))
    named = st.sampled_from(LAYOUTS).map(lambda name: strides_of(name, shape, UINT8))
    arbitrary = st.lists(st.integers(-20, 20), min_size=len(shape), max_size=len(shape))
    strides = tuple(2 * stride for stride in draw(st.one_of(named, arbitrary)))
    return Layout(shape, strides, FLOAT16, draw(st.sampled_from([0, 0, 1, 2])))


def offsets(layout):
    return [int(np.dot(index, layout.strides)) for index in np.ndindex(layout.shape)]


def bytes_of(layout, start=0):
    return {start + offset + byte for offset in offsets(layout) for byte in (0, 1)}


@given(any_layouts(), st.sampled_from([0, 1, -1]))
def test_rows_find_every_element(layout, axis):
    rows = layout.rows(axis, slot=0)
    if rows is None:
        assert layout != Layout.dense(layout.shape, layout.dtype)
        return
    starts = [r * rows.stride + r // rows.group * rows.jump for r in range(rows.count)]
    found = [2 * (start + column) for start in starts for column in range(rows.columns)]
    assert found == offsets(layout)
    assert layout.phase % 2 == 0
    for first in range(0, rows.vectored, 8):
        assert (layout.phase + found[first]) % 16 == 0
        assert found[first : first + 8] == list(range(found[first], found[first] + 16, 2))


@given(any_layouts(), st.sampled_from([2, 4, 8]))
def test_aligned_runs_are_whole_and_on_their_boundaries(layout, n):
    if (rows := layout.rows(-1, slot=0)) and rows.has_aligned_runs(n):
        assert rows.columns % n == 0
        assert all((layout.phase + first) % (2 * n) == 0 for first in offsets(layout)[::n])


@pytest.mark.parametrize(
    ("phase", "strides", "longest"),
    [(0, (64, 16, 2), 8), (8, (64, 16, 2), 4), (0, (80, 20, 2), 2), (0, (66, 16, 2), 1)],
)
def test_the_phase_and_each_stride_limit_the_aligned_runs(phase, strides, longest):
    rows = Layout((2, 3, 8), strides, FLOAT16, phase).rows(-1, slot=0)
    assert max(n for n in (1, 2, 4, 8) if rows.has_aligned_runs(n)) == longest
    assert rows.aligned == (longest == 8)


def test_the_heads_of_a_fused_projection_need_no_copy():
    q = np.empty((2, 7, 3, 32, 128), FLOAT16)[:, :, 0]
    rows = Layout(q.shape, q.strides, q.dtype).rows(-1, slot=0)
    assert (rows.count, rows.stride, rows.group, rows.jump) == (448, 128, 32, 2 * 32 * 128)
    assert rows.aligned


@given(any_layouts())
def test_span_and_self_overlap(layout):
    touched = bytes_of(layout)
    assert layout.span == (min(touched), max(touched) + 1)
    assert layout.may_overlap_itself() or len(touched) == 2 * layout.size


@given(any_layouts(), any_layouts(), st.integers(-60, 60))
def test_two_arrays_share_bytes(a, b, distance):
    assert may_share_bytes(a, b, distance) == bool(bytes_of(a) & bytes_of(b, distance))
