"""patchify's resize against the real Pillow, and the choice of a size."""

import sys

import numpy as np
import PIL
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import cukern
from cukern.reference.resize import release_of
from tests.support import put, seeds
from tests.support.images import QWEN2, by_pillow, noise, resized

sides = st.integers(1, 12) | st.integers(1, 300)


@given(sides, sides, sides, sides, st.sampled_from([3, 3, 1, 2, 4]), seeds)
def test_the_bytes_of_pillow(xp, height, width, new_height, new_width, channels, seed):
    image, size = noise(height, width, channels, seed=seed), (new_height, new_width)
    assert_array_equal(resized(put(xp, image), size), by_pillow(image, size))


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ((1080, 1920), (1092, 1932)),
        ((1080, 1920), (364, 644)),
        ((480, 640), (476, 644)),  # one side up, and one down
        ((1266, 585), (588, 280)),
        ((480, 640), (480, 320)),
        ((480, 640), (200, 640)),
        ((101, 333), (50, 333)),
        ((1, 1), (56, 56)),
        ((3, 40_000), (3, 7)),  # a block's pixels do not fit shared memory
        ((40_000, 3), (7, 5)),
        ((2, 5), (3, 70_001)),
        ((120, 90), (100, 80)),  # where Pillow 13 changes its order, and either side of it
        ((121, 90), (100, 80)),
        ((300, 3), (100, 7)),  # the same for Pillow 12.2
        ((301, 3), (100, 7)),
    ],
    ids=str,
)
@pytest.mark.parametrize("planar", [False, True], ids=["interleaved", "planar"])
def test_sizes_that_matter(xp, source, size, planar):
    image = noise(*source, 3)
    placed = (
        put(xp, image.transpose(2, 0, 1).copy()).transpose(1, 2, 0) if planar else put(xp, image)
    )
    assert_array_equal(resized(placed, size), by_pillow(image, size))


def test_every_enlargement_of_a_short_line(xp):
    """At some of them, rounding makes a window five pixels wide."""
    for width in (2, 6, 10, 14, 18, 22):
        image = noise(4, width, 3, seed=width)
        placed = put(xp, image)
        for new in range(width, 100):
            assert_array_equal(resized(placed, (4, new)), by_pillow(image, (4, new)))


@pytest.mark.parametrize(
    ("source", "size", "height_first"),
    [
        ((60, 80), (30, 40), []),
        ((120, 40), (60, 20), ["13", "13.1.0.dev0"]),
        ((404, 4), (400, 2), ["12.2", "12.3.0"]),
        ((404, 4), (40, 8), ["12.2", "12.3.0", "13", "13.1.0.dev0"]),
    ],
)
def test_a_release_of_pillow_sets_the_order_of_the_passes(xp, source, size, height_first):
    image = noise(*source, 3)
    across_first = by_pillow(by_pillow(image, (source[0], size[1])), size)
    down_first = by_pillow(by_pillow(image, (size[0], source[1])), size)
    assert (across_first != down_first).any()
    for release in ("9.5", "12", "12.1.1", "12.2", "12.3.0", "13", "13.1.0.dev0"):
        expected = down_first if release in height_first else across_first
        assert_array_equal(resized(put(xp, image), size, pillow=release), expected)


def test_the_default_release(monkeypatch):
    default = release_of.__wrapped__
    assert default(None) == release_of(PIL.__version__)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert default(None) == (13, 0)


@pytest.mark.parametrize(
    ("source", "patch_size", "budget", "size"),
    [
        ((1080, 1920), 14, (3136, 1003520), (728, 1316)),
        ((1080, 1920), 14, (3136, 12845056), (1092, 1932)),
        ((1080, 1920), 16, (65536, 16777216), (1088, 1920)),
        ((70, 98), 14, (3136, 1003520), (56, 112)),  # ties go to even
        ((20, 30), 14, (3136, 1003520), (56, 84)),
        ((10, 639), 14, (0, 1003520), (28, 644)),
    ],
)
def test_fit_size(source, patch_size, budget, size):
    least, most = budget
    assert (
        cukern.fit_size(*source, patch_size=patch_size, min_pixels=least, max_pixels=most) == size
    )


def test_no_side_of_a_thin_image_rounds_to_zero(xp):
    size = cukern.fit_size(31, 639, patch_size=14, min_pixels=3136, max_pixels=3136)
    assert size == (28, 252)
    patches, grid = cukern.patchify(put(xp, noise(31, 639, 3)), size=size, **QWEN2)
    assert (patches.shape, grid) == ((36, 1176), (1, 2, 18))


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 32), st.integers(1, 2**24))
def test_a_size_divides_and_keeps_to_its_budget(height, width, patch_size, most):
    size = cukern.fit_size(
        np.int32(height), width, patch_size=patch_size, min_pixels=0, max_pixels=most
    )
    unit = 2 * patch_size
    assert all(type(side) is int and side >= unit and side % unit == 0 for side in size)
    assert size[0] * size[1] <= most or unit in size


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"height": 0}, ValueError, "height: .*got 0"),
        ({"width": 2.5}, TypeError, "width: .*2.5"),
        ({"merge_size": 0}, ValueError, "merge_size: "),
        ({"min_pixels": 5000}, ValueError, "min_pixels: .*max_pixels, 4000, got 5000"),
    ],
)
def test_bad_arguments_of_fit_size(change, error, message):
    good = {"height": 9, "width": 9, "patch_size": 14, "min_pixels": 0, "max_pixels": 4000}
    with pytest.raises(error, match=f"^{message}"):
        cukern.fit_size(**good | change)
