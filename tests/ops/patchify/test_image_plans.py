"""How patchify addresses an image and plans its launches. This needs no GPU."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from cukern.ops.patchify import _OP, _key
from cukern.ops.patchify.image import MOST_SHARED_BYTES, Image
from cukern.runtime.layout import Layout
from cukern.values import UINT8
from tests.support import dtypes
from tests.support.plans import H100, plan_of


def plan(shape, size, side=14, depth=2, merge=2, dtype="bfloat16", pillow="13"):
    key = _key((side, depth, merge, 0.5, 0.5, "cthw", dtype, pillow))
    return plan_of(_OP, H100, [Layout.dense(shape, UINT8)], key, tuple(size))[0]


@given(st.tuples(*[st.integers(1, 4)] * 4), st.tuples(*[st.integers(-6, 6)] * 4))
def test_an_image_finds_every_byte_within_its_lines(shape, strides):
    layout = Layout(shape, strides, UINT8)
    assume(image := Image.of(layout, 0))
    steps = (image.frame_stride, image.plane_stride, image.line_stride)
    for index in np.ndindex(shape):
        frame, y, x, channel = index
        line = image.origin + np.dot((frame, channel * (image.planes > 1), y), steps)
        byte = x * image.step + image.first_channel + channel * image.channel_step
        assert line + byte == np.dot(index, strides)
        assert 0 <= byte < image.line_bytes
        assert layout.span[0] <= line <= layout.span[1] - image.line_bytes


def test_the_vertical_pass_is_fused_unless_it_comes_first():
    def kernels(*arguments, **options):
        return [launch.variant.kernel.name for launch in plan(*arguments, **options)]

    assert kernels((476, 644, 3), ()) == kernels((476, 644, 3), (476, 644)) == ["patchify"]
    assert kernels((480, 640, 3), (476, 644), pillow="12")[1:] == ["resize_across", "patchify"]
    assert kernels((480, 640, 3), (476, 644))[1:] == ["resize_down", "resize_across", "patchify"]


extents = st.floats(0, 14).map(lambda power: int(2**power))
small = st.integers(1, 4)


@given(
    st.tuples(small, extents, extents, st.integers(1, 64)),
    extents,
    extents,
    st.integers(1, 70),
    small,
    small,
    dtypes,
)
def test_any_call_has_a_plan_that_any_gpu_can_launch(
    shape, height, width, side, depth, merge, dtype
):
    size = [-(-each // (side * merge)) * side * merge for each in (height, width)]
    launches = plan(shape, size, side, depth, merge, dtype)
    assert launches[-1].variant.kernel.name.startswith("patchify")
    for launch in launches:
        assert launch.shared_bytes <= MOST_SHARED_BYTES
        assert np.prod(launch.block) <= (512 if launch is launches[-1] else 256)
