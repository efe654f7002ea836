"""patchify against transformers' own image processor, on photographs. Run with --interop."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import cukern
from cukern.values import BFLOAT16, FLOAT32
from tests.support import ROOT, assert_same_bits, put
from tests.support.images import QWEN2, QWEN3, noise

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def images():
    """scikit-image's photographs, a tall and a thin crop of them, and noise."""
    from skimage import data

    photographs = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket(), data.retina()]
    crops = [photographs[-1][:, 400:900], photographs[3][:31, :639], photographs[0][:20, :30]]
    return [*photographs, *crops, noise(1080, 1920, 3)]


@pytest.mark.parametrize("model", [QWEN2, QWEN3], ids=["qwen2", "qwen3"])
@pytest.mark.parametrize("most", [3136, 200_000, 12_845_056])
def test_the_bits_of_the_pil_backend(xp, images, model, most):
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        size={"shortest_edge": 3136, "longest_edge": most},
        patch_size=model["patch_size"],
        image_mean=model["mean"],
        image_std=model["std"],
    )
    expected = processor([Image.fromarray(each) for each in images], return_tensors="np")

    budget = {"patch_size": model["patch_size"], "min_pixels": 3136, "max_pixels": most}
    sizes = [cukern.fit_size(*each.shape[:2], **budget) for each in images]
    for dtype in (BFLOAT16, FLOAT32):
        placed = [put(xp, each) for each in images]
        patches, grids = cukern.patchify(placed, size=sizes, dtype=dtype, **model)
        assert np.array_equal(grids, expected["image_grid_thw"])
        assert_same_bits(patches, expected["pixel_values"].astype(dtype))


sides = st.integers(40, 8000)  # transformers refuses one that is 200 times the other


@given(sides, sides, st.sampled_from([14, 16]), st.integers(1, 2**20), st.integers(0, 2**24))
def test_the_size_that_transformers_picks(height, width, patch_size, least, more):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    budget = {"min_pixels": least, "max_pixels": least + more}
    size = cukern.fit_size(height, width, patch_size=patch_size, **budget)
    assert size == smart_resize(height, width, 2 * patch_size, **budget)


def test_the_manuals_way_with_alpha_gives_transformers_bytes():
    from transformers import Qwen2VLImageProcessorPil

    value, alpha = np.mgrid[:256, :256].astype(np.uint8)
    names = {"rgba": np.stack([value, value, value, alpha], axis=-1)}
    expected = Qwen2VLImageProcessorPil().convert_to_rgb(Image.fromarray(names["rgba"]))
    lines = (ROOT / "docs" / "images.md").read_text("utf-8").splitlines()
    exec("\n".join(line for line in lines if line.startswith(("alpha = ", "rgb = "))), names)
    assert np.array_equal(names["rgb"], expected)
