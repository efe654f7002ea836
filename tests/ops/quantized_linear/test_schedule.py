"""How the tiled kernels schedule a product, and that every schedule is right."""

import itertools
import math
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern.ops.quantized_linear import crossover, hopper, hopper_schedule, mma_schedule
from cukern.ops.quantized_linear.decoders import DECODERS
from cukern.ops.quantized_linear.jobs import FusedWork
from cukern.ops.quantized_linear.tiles import MAX_EXTENT, Tiles
from cukern.ops.quantized_linear.tiling import plan_tiles
from cukern.runtime.loader import target_of
from cukern.testing import Guarded
from cukern.toolchain.source import Source
from cukern.values import BFLOAT16, FLOAT16
from tests.support import assert_same_bits, get, put
from tests.support.linear import assert_exact, exact_weight, layer_in, whole_numbers
from tests.support.plans import H100, TARGETS
from tests.support.weights import TILED_KINDS

OTHER_GPUS = [target for target in TARGETS.values() if not target.has_wgmma]
NORMED = FusedWork(in_a_model=True, normalizes=True, norm_weight_bytes=8192)
WITH_RESIDUAL = FusedWork(in_a_model=True, adds_residual=True)

sizes = st.integers(0, 20).flatmap(lambda power: st.integers(1, 2**power))
batches, counts = sizes | st.just(MAX_EXTENT), st.integers(1, 200)
decoders = st.sampled_from([*DECODERS.values()])


def nf4_tiles(rows, columns):
    return Tiles.of(rows, columns, DECODERS["Table64"], {"scale": 64})


def largest_tiles(rows, columns, decoder):
    sets = {term: getattr(decoder, term) for term in ("scale", "minimum", "zero", "sub_scale")}
    return Tiles.of(rows, columns, decoder, {term: min(n) for term, n in sets.items() if n})


def assert_covered(jobs, width, tiles, tokens):
    assert (jobs.row_blocks - 1) * jobs.strips < tiles.strips <= jobs.row_blocks * jobs.strips
    assert (jobs.token_blocks - 1) * width < tokens <= jobs.token_blocks * width
    assert jobs.total < 2**31


@given(sizes, sizes, decoders, batches, counts)
def test_any_product_has_a_schedule_on_hopper(rows, columns, decoder, tokens, processors):
    tiles = largest_tiles(min(rows, 2**36 // tokens), columns, decoder)  # whose output fits a GPU
    schedule = hopper_schedule.choose(tiles, tokens, H100._replace(processors=processors))
    config, k_blocks = schedule.config, schedule.k_blocks
    assert_covered(schedule.jobs, config.tokens, tiles, tokens)
    depth = 64 * config.warp_splits * config.steps
    assert (k_blocks - 1) * depth < columns <= k_blocks * depth
    assert schedule.workers == schedule.jobs.total or config.block_splits == config.warp_splits == 1
    assert config.block_splits <= k_blocks
    assert config.steps % decoder.span == 0
    table_bytes = 32768 if decoder.levels == "table" else 0
    assert table_bytes + schedule.stages * schedule.stage_bytes <= schedule.shared_bytes
    assert hopper.KERNEL.variant(decoder, BFLOAT16, kTokens=config.tokens, kSteps=config.steps)


@given(sizes, sizes, decoders, batches, st.sampled_from(OTHER_GPUS), counts)
def test_any_product_has_one_elsewhere(rows, columns, decoder, tokens, target, processors):
    tiles = largest_tiles(min(rows, 2**36 // tokens), columns, decoder)
    schedule = mma_schedule.choose(tiles, tokens, target._replace(processors=processors))
    width, strips, team_warps, teams = schedule.config
    assert_covered(schedule.jobs, width, tiles, tokens)
    assert schedule.jobs.strips == strips * team_warps
    assert 16 * team_warps >= width, "some lines of x would have no warp to copy them"
    assert team_warps == 1 or teams <= 11, "there are no more named barriers"
    assert schedule.shared_bytes <= min(target.block_shared_bytes, 99 * 1024)


@pytest.mark.parametrize("target", OTHER_GPUS, ids=lambda target: f"sm_{target.arch}")
def test_most_of_any_gpu_has_work_at_any_size(target):
    """Blocks do not split K, so 128 strips can fill only 59% of 108 multiprocessors."""
    shares = {}
    for rows, tokens in itertools.product(range(2048, 40000, 1536), [1, 12, 48, 200, 1500]):
        jobs = mma_schedule.choose(nf4_tiles(rows, 4096), tokens, target).jobs.total
        waves = jobs / target.processors
        shares[rows, tokens] = waves / math.ceil(waves)
    assert min(shares.values()) > 0.5, min(shares, key=shares.get)
    assert statistics.mean(shares.values()) > 0.85


def test_cublas_takes_over_only_where_it_multiplies_faster():
    tiles = nf4_tiles(14336, 4096)
    most = {arch: crossover.most_tokens(tiles, target) for arch, target in TARGETS.items()}
    assert {arch for arch in most if most[arch] == math.inf} == {75, 86, 89, 90, 120}
    older_code_on_hopper = crossover.most_tokens(tiles, TARGETS[80]._replace(gpu=90))
    assert 128 < most[100] < older_code_on_hopper < most[80] < 4096
    assert crossover.most_tokens(tiles, TARGETS[100]._replace(gpu=103)) == most[100]
    assert crossover.most_tokens(nf4_tiles(576, 576), TARGETS[100]) > 4096


@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336), (28672, 4096)], ids=str)
@pytest.mark.parametrize("work", [NORMED, WITH_RESIDUAL], ids=["normed", "with_residual"])
def test_a_large_layer_in_a_model_cannot_land_unevenly(shape, work):
    schedule = hopper_schedule.choose(nf4_tiles(*shape), 1, H100, work)
    blocks = schedule.workers * schedule.config.block_splits
    one_each = 2 * (schedule.shared_bytes + 2048) > H100.processor_shared_bytes
    assert one_each or blocks > 1.4 * H100.processors


def test_the_layer_after_attention_leaves_it_some_multiprocessors():
    work = WITH_RESIDUAL._replace(follows_attention=True)
    schedule = hopper_schedule.choose(nf4_tiles(4096, 4096), 1, H100, work)
    assert 0.5 <= schedule.workers * schedule.config.block_splits / H100.processors <= 0.8


def test_a_layer_that_spreads_leaves_room_for_its_neighbours():
    first = hopper_schedule.choose(nf4_tiles(4096, 4096), 1, H100, WITH_RESIDUAL)
    second = hopper_schedule.choose(nf4_tiles(28672, 4096), 1, H100, NORMED)
    assert first.spreads
    assert first.shared_bytes + second.shared_bytes + 2 * 2048 <= H100.processor_shared_bytes


@given(sizes, sizes, decoders, st.sampled_from([*TARGETS.values()]), st.sampled_from([0, 2, 4]))
def test_a_token_is_kept_only_where_it_fits(rows, columns, decoder, target, weight_size):
    tiles, weight_bytes = largest_tiles(rows, columns, decoder), weight_size * columns
    module = hopper_schedule if target.has_wgmma else mma_schedule
    schedule = module.choose(tiles, 1, target, NORMED._replace(norm_weight_bytes=weight_bytes))
    assert bool(schedule.token_columns) == target.has_mma or (target.has_mma and columns > 4096)
    if schedule.token_columns:
        stages = schedule.stages * schedule.stage_bytes if target.has_wgmma else 0
        needed = decoder.shared_bytes + 2 * schedule.token_columns + weight_bytes + stages
        assert columns <= schedule.token_columns
        assert needed <= schedule.shared_bytes <= target.block_shared_bytes - 1024


@pytest.mark.parametrize("rows", range(2048, 40000, 1536))
@pytest.mark.parametrize("tokens", [1, 12, 48, 200, 1500])
def test_most_of_hopper_has_work_at_any_size(rows, tokens):
    schedule = hopper_schedule.choose(nf4_tiles(rows, 4096), tokens, H100)
    assert schedule.workers * schedule.config.block_splits >= 0.6 * H100.processors


def test_only_a_hopper_cubin_is_specialized(project):
    assert hopper.OP.kernel.source.specialized
    kernel = SimpleNamespace(source=Source(project.write("k.cu"), specialized=True))
    project.build(kernel, arch="sm_80,sm_90,sm_90a,sm_100", ptx="compute_90")
    assert sorted(project.archs("k")) == ["compute_90", "sm_100", "sm_80", "sm_90a"]


def hoppers_schedules(width, tiles, tokens, target):
    """With two multiprocessors, so that a persistent block has several jobs."""
    blocks = hopper_schedule.blocks_for(tiles.decoder, width)
    for block in (each for each in blocks if each[0] in (1, 3, 4, 7, 8, 12, 15, 16)):
        choices = itertools.product((1, 2, 3, 4, 6, 8), (1, 2))
        configs = [hopper_schedule.Config(width, *block, *each) for each in choices]
        few = target._replace(processors=2)
        yield from (hopper_schedule.Schedule(each, tiles, tokens, few) for each in configs)


def mma_schedules(width, tiles, tokens, target):
    warp_tiles = mma_schedule.warp_tiles_for(tiles.decoder)
    for strips in (strips for each, strips in warp_tiles if each == width):
        choices = itertools.product(range(1, 17), repeat=2)
        configs = [mma_schedule.Config(width, strips, *each) for each in choices]
        yield from (mma_schedule.Schedule(each, tiles, tokens, target) for each in configs)


WIDTHS = [("hopper", width) for width in hopper_schedule.WIDTHS]
WIDTHS += [("mma", width) for width in dict(mma_schedule.WARP_TILES)]

FOR_EACH_DECODER = [("nf4", 4288), ("fp4", 4256), ("nf4", 4257), ("nvfp4", 4272), ("awq", 4340)]
FOR_EACH_DECODER += [("int4-64", 4257), ("q5_k", 4352), ("q6_k", 4352), ("int8", 4264)]
FOR_EACH_DECODER += [("q8_0", 4256), ("fp8-128", 4264)]


def weight_of(name, columns):
    kind, shape = TILED_KINDS.get(name), (397, columns)
    return kind.exact(shape) if kind else exact_weight(shape, name)


def test_those_weights_take_every_decoder():
    taken = [plan_tiles(weight_of(*each)).tiles.decoder for each in FOR_EACH_DECODER]
    assert taken == [*DECODERS.values()]


@pytest.mark.parametrize("name", ["Table64", "Table32", "Straddling", "Table16", "Int8"])
def test_each_listed_block_fits_in_some_schedule(name):
    """Otherwise test_every_configuration would pass it over. Larger tiles leave some no room."""
    tiles = largest_tiles(397, 4288, decoder := DECODERS[name])
    for width in (n for n in hopper_schedule.WIDTHS if not hopper_schedule.by_mma(decoder, n)):
        fitting = {s.config[1:4] for s in hoppers_schedules(width, tiles, width, H100) if s.fits}
        assert fitting == {*hopper_schedule.blocks_for(decoder, width)}
    for target, (width, strips) in itertools.product(OTHER_GPUS, mma_schedule.WARP_TILES):
        schedules = mma_schedules(width, tiles, width, target)
        assert any(each.fits and each.config.strips == strips for each in schedules)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize(("name", "columns"), FOR_EACH_DECODER)
@pytest.mark.parametrize(("kernel", "width"), WIDTHS, indirect=["kernel"])
def test_every_configuration(cupy, monkeypatch, request, dtype, name, columns, kernel, width):
    """Each edge is ragged, and each pipeline goes round."""
    request.addfinalizer(forget := kernel.OP.forget_plans)
    weight, bias = weight_of(name, columns), whole_numbers((397,))
    x = whole_numbers((5 * width + 3 if width > 1 else 1, columns), dtype)
    layer, placed = layer_in(cupy, weight, bias), put(cupy, x)
    expected = get(layer(placed))
    assert_exact(expected, weight, bias, x)

    schedules = hoppers_schedules if kernel is hopper else mma_schedules
    target = target_of(kernel.OP.kernel, cupy.cuda.Device().id)
    tiles = plan_tiles(weight).tiles
    fitting = [each for each in schedules(width, tiles, len(x), target) if each.fits]
    spills = kernel is not hopper and width not in dict(mma_schedule.warp_tiles_for(tiles.decoder))
    may_lack_room = width > 64 and not tiles.for_table
    assert fitting or spills or may_lack_room
    for schedule in fitting:
        monkeypatch.setattr(kernel, "choose", lambda *_, schedule=schedule: schedule)
        forget()
        out = Guarded.poisoned(cupy, expected, "dense")
        layer(placed, out=out.array)
        assert_same_bits(out.read(), expected)
