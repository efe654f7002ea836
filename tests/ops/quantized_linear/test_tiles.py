"""Which weights go into tiles, and that the tiles keep all of them."""

import dataclasses

import numpy as np
import pytest

from cukern.ops.quantized_linear.tiling import plan_tiles
from cukern.testing.data import random_quantized
from cukern.values import BFLOAT16, FLOAT16, FLOATS
from tests.support import assert_same_array, get, put
from tests.support.linear import assert_exact, exact_weight, is_tiled, layer_in, whole_numbers

MODELS = [(576, 576), (192, 576), (1536, 576), (576, 1536), (512, 3584), (1000, 4096)]
RAGGED = [(1152, 4304), (1280, 3420), (63, 1022), (63, 1021), (64, 1023)]


def decoder_of(weight):
    decoding = plan_tiles(weight)
    return decoding and decoding.tiles.decoder.name


@pytest.mark.parametrize("shape", MODELS, ids=str)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("block_size", [32, 64, 128, 4096])
def test_the_layers_of_models_go_into_tiles(shape, nested, block_size):
    weight = random_quantized(shape, "nf4", nested=nested, block_size=block_size)
    assert decoder_of(weight) == ("Table32" if block_size == 32 else "Table64")
    assert decoder_of(random_quantized(shape, "int8")) == "Int8"


@pytest.mark.parametrize("shape", RAGGED, ids=str)
def test_so_do_those_whose_rows_end_anywhere(shape):
    assert decoder_of(random_quantized(shape, "nf4")) == "Straddling"
    assert decoder_of(random_quantized(shape, "int8")) == "Int8"


@pytest.mark.parametrize("shape", RAGGED[:2], ids=str)
def test_those_of_vision_towers_do_with_nested_scales_too(shape):
    assert decoder_of(random_quantized(shape, "nf4", nested=True)) == "Straddling"


@pytest.mark.parametrize(
    ("shape", "format", "block_size"),
    [
        ((8, 4096), "nf4", 64),  # padding would double it
        ((64, 4304), "nf4", 32),  # a tile's row could lie in three blocks
        ((64, 4096), "nf4", 16),
        ((64, 4096), "dynamic8", 64),
        ((0, 4096), "int8", 64),
    ],
    ids=str,
)
def test_others_stay_as_they_are(shape, format, block_size):
    assert decoder_of(random_quantized(shape, format, block_size=block_size)) is None


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [4304, 3420, 4094, 4093, 4095])
@pytest.mark.parametrize(("format", "block_size"), [("nf4", 64), ("fp4", 256), ("int8", 64)])
def test_rows_that_end_anywhere(cupy, kernel, columns, format, block_size):
    """With an odd K, the 127 rows start at every place in a block of 64, and end in half a byte."""
    weight = exact_weight((127, columns), format, block_size=block_size)
    layer = layer_in(cupy, weight)
    assert is_tiled(layer)
    assert_same_array(layer.weight, weight)
    for dtype in FLOATS:
        for tokens in (1, 20, 70):
            x = whole_numbers((tokens, columns), dtype)
            assert_exact(layer(put(cupy, x)), weight, None, x)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize("tokens", [1, 3])
def test_what_follows_a_row_of_x_has_no_effect(cupy, kernel, dtype, tokens):
    weight, wider = exact_weight((64, 1021)), np.full((tokens, 1024), np.nan, dtype)
    wider[:, :1021] = x = whole_numbers((tokens, 1021), dtype)
    assert_exact(layer_in(cupy, weight)(put(cupy, wider)[:, :1021]), weight, None, x)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [1020, 1021])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_bad_scale_spoils_only_the_rows_that_have_it(cupy, kernel, columns, dtype):
    clean, x = exact_weight((64, columns)), whole_numbers((2, columns), dtype)
    scales = clean.scales.copy()
    scales[[15, 31, 32, 255]] = np.nan  # the last block of row 15 ends with it, if K is 1020
    y = get(layer_in(cupy, dataclasses.replace(clean, scales=scales))(put(cupy, x)))
    each = np.repeat(scales, 64)[: 64 * columns].reshape(64, columns)
    assert (np.isnan(y) == np.isnan(each).any(axis=1)).all()
