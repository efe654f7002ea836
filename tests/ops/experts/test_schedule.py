"""Plans for real layers on every GPU. This needs none."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern.ops.experts import schedule
from cukern.ops.quantized_linear import hopper, mma
from cukern.ops.quantized_linear.decoders import DECODERS, PLAIN
from cukern.ops.quantized_linear.tiles import Tiles
from cukern.runtime.grouping import Routing
from cukern.values import BFLOAT16
from tests.support.plans import H100, TARGETS

# experts, k, hidden and inner of Qwen3-30B-A3B, Mixtral and a tiny layer
LAYERS = [(128, 8, 2048, 768), (8, 2, 4096, 14336), (1, 1, 64, 64)]


@given(st.lists(st.integers(0, 400), min_size=1, max_size=40), st.sampled_from([8, 32, 96]))
def test_the_list_has_room_for_the_token_blocks_of_any_routing(counts, widest):
    routing = Routing(None, len(counts), max(sum(counts), 1), k=1)
    load = schedule.likely_load(routing.choice_count, len(counts), 1, widest, 0, True, H100)
    assert load.width <= widest
    assert np.ceil(np.array(counts) / load.width).sum() <= load.most_blocks(routing)


@pytest.mark.parametrize("target", TARGETS.values(), ids=lambda target: f"sm_{target.arch}")
@pytest.mark.parametrize(
    "decoder",
    [each for each in (*DECODERS.values(), PLAIN) if not each.straddles],
    ids=lambda each: each.name,
)
def test_every_decoder_has_a_schedule_that_fits(target, decoder):
    terms = ("scale", "minimum", "zero", "sub_scale")
    sets = {term: min(getattr(decoder, term)) for term in terms if getattr(decoder, term)}
    widest = max(schedule.widths_of_tiled_kernel(target))
    for (experts, k, hidden, inner), tokens in itertools.product(
        LAYERS, (1, 16, 50, 100, 400, 10**6)
    ):
        load = schedule.likely_load(tokens * k, experts, k, widest, hidden * inner, False, target)
        blocks = load.most_blocks(Routing(None, experts, tokens * k, k))
        tiles = Tiles.of(hidden, inner, decoder, sets)
        if target.has_wgmma:
            chosen = schedule.on_hopper(tiles, load, blocks, target)
            kernel, sizes = hopper.KERNEL, {"kSteps": chosen.config.steps}
        else:
            chosen = schedule.by_mma(tiles, load, blocks, target)
            kernel, sizes = mma.KERNEL, {"kStrips": chosen.config.strips}
        assert chosen.fits
        assert chosen.jobs.token_blocks == blocks
        assert kernel.variant(decoder, BFLOAT16, grouped=True, kTokens=load.width, **sizes)
