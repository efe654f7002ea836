"""Which weights go into tiles, how a product is scheduled, and that every schedule is right."""

import itertools
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern.ops.quantized_linear import tiled
from cukern.ops.quantized_linear.schedule import BLOCKS, Config, Schedule, choose
from cukern.ops.quantized_linear.tiles import DECODERS, MAX_EXTENT, Tiles, tiles_for
from cukern.testing import Guarded
from cukern.testing.data import random_quantized
from cukern.toolchain.source import Source
from cukern.values import BFLOAT16, FLOAT16
from tests.support import assert_same_bits, get, put
from tests.support.linear import assert_exact, exact_weight, layer_in, on_hopper, whole_numbers
from tests.support.plans import H100

ONE_SET, TWO_SETS, INT8 = DECODERS
MODELS = [(576, 576), (192, 576), (1536, 576), (576, 1536), (512, 3584), (1000, 4096)]


@pytest.mark.parametrize("shape", MODELS, ids=str)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("block_size", [32, 64, 128, 4096])
def test_the_layers_of_models_go_into_tiles(shape, nested, block_size):
    weight = random_quantized(shape, "nf4", nested=nested, block_size=block_size)
    assert tiles_for(weight) == Tiles(*shape, TWO_SETS if block_size == 32 else ONE_SET)
    assert tiles_for(random_quantized(shape, "int8")) == Tiles(*shape, INT8)


@pytest.mark.parametrize(
    ("shape", "format", "block_size"),
    [
        ((8, 4096), "nf4", 64),  # padding would double it
        ((64, 4304), "nf4", 64),  # a tile's row would lie in two blocks
        ((64, 4096), "nf4", 16),
        ((64, 4096), "dynamic8", 64),
        ((64, 4100), "int8", 64),
        ((0, 4096), "int8", 64),
    ],
    ids=str,
)
def test_others_stay_as_they_are(shape, format, block_size):
    assert tiles_for(random_quantized(shape, format, block_size=block_size)) is None


sizes = st.integers(0, 20).flatmap(lambda power: st.integers(1, 2**power))


@given(sizes, sizes, st.sampled_from(DECODERS), sizes | st.just(MAX_EXTENT), st.integers(1, 200))
def test_any_product_has_a_schedule_that_covers_it(rows, columns, decoder, tokens, processors):
    tiles = Tiles(min(rows, 2**36 // tokens), columns, decoder)  # an output that a GPU could hold
    schedule = choose(tiles, tokens, H100._replace(processors=processors))
    config = schedule.config
    for blocks, each, whole in [
        (schedule.row_blocks, 16 * config.strips, tiles.rows),
        (schedule.token_blocks, config.tokens, tokens),
        (schedule.k_blocks, 64 * config.warp_splits * config.steps, columns),
    ]:
        assert (blocks - 1) * each < whole <= blocks * each
    assert schedule.workers == schedule.jobs or config.block_splits == config.warp_splits == 1
    assert config.block_splits <= schedule.k_blocks
    assert schedule.jobs < 2**31
    assert (
        32768 * bool(decoder.scale_sets) + schedule.stages * schedule.stage_bytes
        <= schedule.shared_bytes
    )
    assert tiled.KERNEL.variant(
        T=BFLOAT16, Decoder=decoder.type_for(BFLOAT16), kTokens=config.tokens, kSteps=config.steps
    )


@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336), (28672, 4096)], ids=str)
def test_a_large_layer_decodes_with_two_blocks_on_most_multiprocessors(shape):
    schedule = choose(Tiles(*shape, ONE_SET), 1, H100)
    assert schedule.config.resident == 2
    assert schedule.workers * schedule.config.block_splits > 1.4 * H100.processors


@pytest.mark.parametrize("rows", range(2048, 40000, 1536))
@pytest.mark.parametrize("tokens", [1, 12, 48, 200, 1500])
def test_most_of_the_gpu_has_work_at_any_size(rows, tokens):
    schedule = choose(Tiles(rows, 4096, ONE_SET), tokens, H100)
    assert schedule.workers * schedule.config.block_splits >= 0.6 * H100.processors


def test_only_a_hopper_cubin_is_specialized(project):
    assert tiled.KERNEL.source.specialized
    kernel = SimpleNamespace(source=Source(project.write("k.cu"), specialized=True))
    project.build(kernel, arch="sm_80,sm_90,sm_90a,sm_100", ptx="compute_90")
    assert sorted(project.archs("k")) == ["compute_90", "sm_100", "sm_80", "sm_90a"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize(("format", "columns"), [("nf4", 4288), ("fp4", 4256), ("int8", 4264)])
@pytest.mark.parametrize("width", BLOCKS)
def test_every_configuration(cupy, monkeypatch, request, dtype, format, columns, width):
    """Each edge is ragged, each pipeline goes round, and a persistent block has several jobs."""
    if not on_hopper(cupy):
        pytest.skip("needs code for sm_90a")
    request.addfinalizer(forget := tiled.OP.forget_plans)
    weight, bias = exact_weight((397, columns), format), whole_numbers((397,))
    x = whole_numbers((5 * width + 3, columns), dtype)
    layer, placed = layer_in(cupy, weight, bias), put(cupy, x)
    expected = get(layer(placed))
    assert_exact(expected, weight, bias, x)

    blocks_run = set()
    for block, split, resident in itertools.product(BLOCKS[width], (1, 2, 3, 4, 6, 8), (1, 2)):
        config = Config(width, *block, split, resident)
        if (
            schedule := Schedule(config, tiles_for(weight), len(x), H100._replace(processors=2))
        ).fits:
            monkeypatch.setattr(tiled, "choose", lambda *_, schedule=schedule: schedule)
            forget()
            out = Guarded.poisoned(cupy, expected, "dense")
            layer(placed, out=out.array)
            assert_same_bits(out.read(), expected)
            blocks_run.add(block)
    assert blocks_run == set(BLOCKS[width])
