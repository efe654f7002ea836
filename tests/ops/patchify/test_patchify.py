import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern
from cukern import reference, testing
from cukern.testing import Guarded
from cukern.testing.layouts import LAYOUTS, WRITABLE
from cukern.values import BFLOAT16, FLOAT32, FLOATS
from tests.support import assert_same_bits, dtypes, get, put
from tests.support.images import CLIP, QWEN2, QWEN3, by_pillow, noise

ORDERS = ("cthw", "thwc")
VIEWS = {
    "interleaved": lambda xp, clip: put(xp, clip),
    "channel_first": lambda xp, clip: put(xp, clip.transpose(0, 3, 1, 2).copy()).transpose(
        0, 2, 3, 1
    ),
    "channel_then_frame": lambda xp, clip: put(xp, clip.transpose(3, 0, 1, 2).copy()).transpose(
        1, 2, 3, 0
    ),
    "bgr": lambda xp, clip: put(xp, clip[..., ::-1].copy())[..., ::-1],
    "bgra": lambda xp, clip: put(xp, clip[..., [2, 1, 0, 0]].copy())[..., 2::-1],
    "argb": lambda xp, clip: put(xp, clip[..., [1, 0, 1, 2]].copy())[..., 1:],
    "crop": lambda xp, clip: put(xp, np.pad(clip, [(0, 0), (1, 2), (3, 2), (0, 0)]))[:, 1:-2, 3:-2],
    "upside_down": lambda xp, clip: put(xp, clip[:, ::-1].copy())[:, ::-1],
}


@pytest.mark.parametrize("order", ORDERS)
def test_reference_index_by_index(order):
    clip, p, m = noise(3, 12, 18, 3), 2, 3
    patches, grid = reference.patchify(
        clip, patch_size=p, merge_size=m, order=order, dtype=FLOAT32, **CLIP
    )
    assert grid == (2, 6, 9)
    rows = itertools.product(range(2), range(2), range(3), range(m), range(m))
    extents = {"c": 3, "t": 2, "h": p, "w": p}
    for patch, (t, down, across, below, beside) in zip(patches, rows, strict=True):
        for value, index in zip(patch, np.ndindex(*map(extents.get, order)), strict=True):
            at = dict(zip(order, index, strict=True))
            y, x = (down * m + below) * p + at["h"], (across * m + beside) * p + at["w"]
            byte = clip[min(2 * t + at["t"], 2), y, x, at["c"]]
            mean, std = (np.float32(CLIP[name][at["c"]]) for name in ("mean", "std"))
            assert value == (np.float32(byte / 255) - mean) / std


@st.composite
def calls(draw):
    side = draw(st.sampled_from([14, 16, 1, 2, 3, 4, 8]))
    merge, depth = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([2, 1, 3, 4]))
    channels = draw(st.sampled_from([3, 3, 3, 1, 2, 4, 13]))
    count = draw(st.sampled_from([(), (1,), (2,), (3,), (6,)]))
    grid = merge * draw(st.integers(1, 2)), merge * draw(st.integers(1, 7))
    size = sides = tuple(side * n for n in grid)
    if draw(st.booleans()):
        sides = tuple(draw(st.just(n) | testing.sizes(1, 200)) for n in size)
    shape = (-(-(count or (1,))[0] // depth) * grid[0] * grid[1], channels * depth * side**2)
    dtype = draw(dtypes)
    return {
        "frames": draw(testing.arrays((*count, *sides, channels), np.uint8, layouts=LAYOUTS)),
        "patch_size": side,
        "mean": [0.1 * c for c in range(channels)],
        "std": [0.3 + 0.1 * c for c in range(channels)],
        "temporal_patch_size": depth,
        "merge_size": merge,
        "size": None if sides == size else size,
        "order": draw(st.sampled_from(ORDERS)),
        "dtype": dtype,
        "pillow": draw(st.sampled_from(["12.1", "13"])),
        "out": draw(testing.outputs(shape, dtype, layouts=WRITABLE)),
    }


@pytest.mark.against_reference
def test_matches_the_reference(check):
    check(cukern.patchify, lambda **arguments: reference.patchify(**arguments)[0], calls())


@pytest.mark.against_reference
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("sides", "size"),
    [((56, 1988), None), ((50, 1500), (56, 1036)), ((300, 80), (56, 84)), ((70, 112), (56, 112))],
    ids=["plain", "across_first", "down_first", "down_only"],
)
def test_views_of_frames(xp, view, sides, size):
    clip, options = noise(3, *sides, 3), {"size": size, "pillow": "13", **QWEN2}
    patches, grid = cukern.patchify(VIEWS[view](xp, clip), **options)
    expected = reference.patchify(clip, **options)
    assert grid == expected[1]
    assert_same_bits(patches, expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
def test_those_views_are_not_copied(cupy, view):
    frames, out = VIEWS[view](cupy, noise(2, 28, 56, 3)), cupy.empty((8, 1176), BFLOAT16)
    with cupy.cuda.using_allocator(lambda size: pytest.fail("it allocated")):
        cukern.patchify(frames, out=out, **QWEN2)


@pytest.mark.gpu
def test_a_resize_stores_only_its_weights_and_one_image_of_bytes(cupy):
    image, sizes = put(cupy, noise(1080, 1920, 3)), []
    with cupy.cuda.using_allocator(
        lambda size: sizes.append(size) or cupy.get_default_memory_pool().malloc(size)
    ):
        patches, _ = cukern.patchify(image, size=(728, 1316), **QWEN2)
    assert sizes == [patches.nbytes, (1316 + 728) * 7 * 4, 1088 * 3952]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5, 224, 1932, 3), QWEN2),
        ((4, 320, 1920, 3), QWEN3),
        ((540, 960, 3), {"size": (544, 960), **QWEN3}),
        ((8, 270, 480, 3), {"size": (196, 336), **QWEN2}),
        ((2, 224, 238, 3), {"temporal_patch_size": 1, "merge_size": 1, **QWEN2}),  # half vectors
        ((2, 200, 300, 3), {"size": (224, 224), "temporal_patch_size": 1, **QWEN2}),
        ((4, 128, 256, 3), {**QWEN3, "patch_size": 32, "temporal_patch_size": 4}),  # many turns
        ((3, 100, 90, 3), {**QWEN3, "patch_size": 128, "size": (256, 256)}),  # too large to stage
    ],
)
def test_many_blocks(cupy, shape, options, order, dtype):
    clip, options = noise(*shape), {"order": order, "dtype": dtype, **options}
    patches, _ = cukern.patchify(put(cupy, clip), **options)
    assert_same_bits(patches, reference.patchify(clip, **options)[0])


magnitudes = st.floats(0.01, 4) | st.floats(-12, 12).map(
    lambda power: min(max(10**power, 1e-12), 1e12)
)
means = magnitudes | magnitudes.map(lambda x: -x) | st.integers(0, 255).map(lambda u: u / 255)


@given(st.lists(st.tuples(means, magnitudes), min_size=1, max_size=64), dtypes)
def test_every_byte_has_the_bits_of_a_division(xp, constants, dtype):
    mean, std = np.array(constants).T
    image = np.tile(np.arange(256, dtype=np.uint8)[:, None], (1, 1, len(mean)))
    plain = {"patch_size": 1, "temporal_patch_size": 1, "merge_size": 1, "dtype": dtype}
    patches, _ = cukern.patchify(put(xp, image), mean=mean, std=std, **plain)
    with np.errstate(over="ignore"):
        levels = (image[0] * (1 / 255)).astype(FLOAT32)  # as transformers rescales
        expected = ((levels - mean.astype(FLOAT32)) / std.astype(FLOAT32)).astype(dtype)
    assert_same_bits(patches, expected)


@pytest.mark.parametrize(("count", "depth", "filled"), [(1, 2, 2), (3, 2, 4), (6, 4, 8)])
@pytest.mark.parametrize("size", [None, (64, 32)])
def test_the_last_frame_is_repeated(xp, count, depth, filled, size):
    clip, options = noise(count, 32, 64, 3), {"temporal_patch_size": depth, "size": size, **QWEN3}
    whole = clip[np.minimum(np.arange(filled), count - 1)]
    patches, grid = cukern.patchify(put(xp, clip), **options)
    assert grid[0] == filled // depth
    assert_same_bits(patches, cukern.patchify(put(xp, whole), **options)[0])


def test_thwc_is_the_order_of_patch_layout(xp):
    clip = put(xp, noise(2, 28, 56, 3))
    wide, _ = cukern.patchify(clip, dtype=FLOAT32, **QWEN2)
    laid_out = cukern.patch_layout(wide.reshape(-1, 3, 2, 14, 14)).reshape(len(wide), -1)
    assert_same_bits(cukern.patchify(clip, order="thwc", **QWEN2)[0], laid_out)


@pytest.mark.parametrize("channels", [1, 4], ids=["grey", "rgba"])
def test_grey_and_rgba_keep_their_channels(xp, channels):
    """Three lines of three pixels could pass for channel-first, but are not taken so."""
    image, options = noise(3, 3, channels), {"patch_size": 16, "mean": 0.5, "std": 0.5}
    patches, grid = cukern.patchify(put(xp, image), size=(32, 64), **options)
    assert (patches.shape, grid) == ((8, channels * 512), (1, 2, 4))
    assert_same_bits(patches, reference.patchify(by_pillow(image, (32, 64)), **options)[0])


def test_grey_as_rgb_by_a_broadcast(xp):
    grey = noise(40, 50, 1)
    patches, _ = cukern.patchify(
        xp.broadcast_to(put(xp, grey), (40, 50, 3)), size=(28, 56), **QWEN2
    )
    assert_same_bits(patches, reference.patchify(grey.repeat(3, -1), size=(28, 56), **QWEN2)[0])


@pytest.mark.parametrize(
    ("shape", "size", "grid"),
    [
        ((0, 9, 9, 3), (28, 56), (0, 2, 4)),
        ((0, 28, 3), None, (1, 0, 2)),
        ((3, 28, 0, 3), None, (2, 2, 0)),
    ],
)
def test_no_pixels_give_no_patches(xp, shape, size, grid):
    patches, found = cukern.patchify(put(xp, np.ones(shape, np.uint8)), size=size, **QWEN2)
    assert (patches.shape, found) == ((0, 1176), grid)


def test_numpy_scalars_and_arrays_serve_as_arguments(xp):
    image = put(xp, noise(30, 50, 3))
    patches, grid = cukern.patchify(
        image,
        patch_size=np.uint8(14),
        temporal_patch_size=np.uint8(2),
        mean=np.array(CLIP["mean"], FLOAT32),
        std=list(CLIP["std"]),
        size=np.array([280, 56]),
    )
    assert repr(grid) == "(1, 20, 4)"
    assert_same_bits(patches, cukern.patchify(image, size=(280, 56), **QWEN2)[0])


SEVERAL = [noise(30, 50, 3), noise(3, 56, 28, 3), noise(0, 9, 9, 3), noise(200, 90, 3)]
SIZES = [(28, 56), None, [28, 28], np.array([84, 28])]


@pytest.mark.parametrize("layout", [None, *WRITABLE])
def test_several_images_in_one_output(xp, layout):
    alone = [
        reference.patchify(a, size=size, **QWEN2) for a, size in zip(SEVERAL, SIZES, strict=True)
    ]
    expected = np.concatenate([patches for patches, _ in alone])
    out = layout and Guarded.poisoned(xp, expected, layout)
    images = [put(xp, each) for each in SEVERAL]
    patches, grids = cukern.patchify(images, size=SIZES, out=out and out.array, **QWEN2)
    assert grids == [(1, 2, 4), (2, 4, 2), (0, 2, 2), (1, 6, 2)]
    assert patches is out.array if out else isinstance(patches, xp.ndarray)
    assert_same_bits(out.read() if out else patches, expected)
    assert_same_bits(reference.patchify(SEVERAL, size=SIZES, **QWEN2)[0], expected)


def test_one_size_serves_several_images(xp):
    images = (put(xp, SEVERAL[0]), put(xp, SEVERAL[3]))
    patches, grids = cukern.patchify(images, size=(28, 56), **QWEN2)
    assert grids == [(1, 2, 4)] * 2
    assert_same_bits(get(patches)[8:], cukern.patchify(images[1], size=(28, 56), **QWEN2)[0])


def test_several_images_are_all_checked_before_any_is_written(xp):
    good, out = put(xp, noise(28, 28, 3)), Guarded(xp, np.ones((8, 1176), BFLOAT16))
    inside = out.array.view(np.uint8)[0].reshape(28, 28, 3)
    for second, change, message in [
        (good[1:], {}, r"frames\[1\]: .*multiples"),
        (good.view(np.int8), {}, r"frames\[1\]: .*uint8"),
        (
            good[..., :2],
            {"mean": 0, "std": 1},
            r"frames\[1\]: .*3 channels, like frames\[0\], got 2",
        ),
        (good, {"size": [None, (28, 30)]}, "size: .*multiples"),
        (good, {"size": [None]}, "size: .*2 images, got 1"),
        (good, {"size": [None, (28, 56)]}, r"out: .*\(12, 1176\)"),
        (inside, {}, r"out: .*apart from frames\[1\]"),
        ("a.png", {}, r"frames\[1\]: .*got str"),
        (good, {"stream": 7}, "stream: "),
    ]:
        with pytest.raises(cukern.CukernError, match=f"^{message}"):
            cukern.patchify([good, second], out=out.array, **QWEN2 | change)
    out.assert_unchanged()
    with pytest.raises(ValueError, match=r"^frames: .*at least one"):
        cukern.patchify([], **QWEN2)


@pytest.mark.parametrize(
    ("shape", "change", "error", "message"),
    [
        ((28, 30, 3), {}, ValueError, r"frames: .*multiples of .*28, got \(28, 30\).*fit_size"),
        ((9, 9, 3), {"size": (28, 42)}, ValueError, r"size: .*multiples of .*28, got \(28, 42\)"),
        ((9, 9, 3), {"size": (0, 28)}, ValueError, "size: .*got 0"),
        ((9, 9, 3), {"size": (28.0, 28)}, TypeError, "size: .*28.0"),
        ((9, 9, 3), {"size": 28}, TypeError, r"size: .*\(height, width\)"),
        ((9, 9, 3), {"size": {"height": 28, "width": 28}}, TypeError, "size: "),
        ((9, 9, 3), {"size": [[28, 28], [28, 28]]}, TypeError, "size: "),
        ((0, 9, 3), {"size": (28, 28)}, ValueError, "frames: .*some pixels"),
        ((28, 28), {}, ValueError, r"frames: .*\(H, W, C\).*\[\.\.\., None\]"),
        ((1, 1, 28, 28, 3), {}, ValueError, r"frames: .*\(frames, H, W, C\)"),
        ((28, 28, 4), {}, ValueError, "mean: .*4 channels.*got 3"),
        ((28, 28, 1), {}, ValueError, "mean: .*got 3"),
        ((3, 28, 28), {"size": (28, 28)}, ValueError, r"mean: .*28 channels.*last.*\(3, 28, 28\)"),
        ((3, 28, 84), {"mean": 0, "std": 1}, ValueError, "frames: .*1 to 64 channels"),
        ((28, 28, 3), {"std": [1]}, ValueError, "std: .*3 channels.*got 1"),
        ((28, 28, 3), {"std": (1, 0, 1)}, ValueError, "std: .*got 0"),
        ((28, 28, 3), {"std": -1.0}, ValueError, "std: .*got -1"),
        ((28, 28, 3), {"mean": np.nan}, ValueError, "mean: .*nan"),
        ((28, 28, 3), {"mean": 1e-20}, ValueError, "mean: .*1e-20"),
        ((28, 28, 3), {"mean": None}, TypeError, "mean: .*None"),
        ((28, 28, 3), {"mean": np.ones((3, 1, 1))}, TypeError, "mean: .*a number"),
        ((28, 28, 3), {"order": "chw"}, ValueError, "order: .*'chw'"),
        ((28, 28, 3), {"dtype": np.uint8}, TypeError, "dtype: .*uint8"),
        ((28, 28, 3), {"patch_size": (14, 14)}, TypeError, "patch_size: "),
        ((28, 28, 3), {"temporal_patch_size": 2**24}, ValueError, "patch_size: .*at most"),
        ((28, 28, 3), {"merge_size": 0}, ValueError, "merge_size: "),
        ((28, 28, 3), {"pillow": 12.2}, ValueError, "pillow: .*12.2"),
        ((28, 28, 3), {"pillow": "latest"}, ValueError, "pillow: .*latest"),
    ],
)
def test_bad_arguments(xp, shape, change, error, message):
    with pytest.raises(error, match=f"^{message}") as raised:
        cukern.patchify(put(xp, np.ones(shape, np.uint8)), **QWEN2 | change)
    assert isinstance(raised.value, cukern.CukernError)


def test_frames_must_be_an_array_of_bytes_of_a_possible_size(xp):
    with pytest.raises(TypeError, match=r"^frames: .*uint8.*float32"):
        cukern.patchify(put(xp, np.ones((28, 28, 3), FLOAT32)), **QWEN2)
    with pytest.raises(TypeError, match=r"^frames: .*got NoneType"):
        cukern.patchify(None, **QWEN2)
    endless = xp.broadcast_to(put(xp, noise(1, 1, 3)), (2**24 + 1, 1, 3))
    with pytest.raises(ValueError, match=r"^frames: .*no axis longer"):
        cukern.patchify(endless, size=(28, 28), **QWEN2)


def test_what_a_first_call_refuses_a_later_one_does_too(xp):
    image, options = put(xp, noise(28, 28, 3)), {"patch_size": 14, "std": 1}
    cukern.patchify(image, mean=(1, 0, 0), **options)
    with pytest.raises(TypeError, match=r"^mean: .*True"):
        cukern.patchify(image, mean=(True, 0, 0), **options)
