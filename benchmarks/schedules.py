"""How much slower the tiled kernel's chosen schedule is than its quickest, on several layers.

The estimate in cukern/ops/quantized_linear/schedule.py was not fitted on any of these shapes.
"""

import functools
import statistics
from typing import Any
from unittest import mock

import cukern
from cukern.devices import upload
from cukern.ops.quantized_linear import tiled
from cukern.ops.quantized_linear.schedule import Schedule, candidates, choose
from cukern.ops.quantized_linear.tiles import DECODERS, Tiles
from cukern.runtime.loader import target_of
from cukern.testing import timing
from cukern.testing.data import random_floats

SHAPES = [(3072, 3072), (9216, 2304), (2560, 9728), (4864, 896), (13824, 5120), (1280, 8192)]
TOKENS = (1, 12, 48, 80, 170, 700)


def _time(schedule: Schedule, layers: list[cukern.QuantizedLinear], x: Any) -> float:
    tiled.OP.forget_plans()
    with mock.patch.multiple(tiled, choose=lambda *_: schedule):
        return timing.time_calls([functools.partial(layer, x) for layer in layers])


def main() -> None:
    target, losses = target_of(tiled.KERNEL, 0), []
    for shape in SHAPES:
        weight, tiles = cukern.quantize(upload(random_floats(shape), 0)), Tiles(*shape, DECODERS[0])
        layers = [cukern.QuantizedLinear(weight) for _ in range(timing.buffer_sets(weight.nbytes))]
        for tokens in TOKENS:
            x = upload(random_floats((tokens, shape[1])), 0)
            times = {s.config: _time(s, layers, x) for s in candidates(tiles, tokens, target)}
            chosen, best = choose(tiles, tokens, target).config, min(times, key=times.__getitem__)
            losses.append(times[chosen] / times[best] - 1)
            figures = (f"{tuple(config)} {times[config]:.1f} µs" for config in (chosen, best))
            print(f"{shape} × {tokens}: chosen {{}}, quickest {{}}".format(*figures), flush=True)
    print(f"{statistics.mean(losses):.1%} slower on average, and {max(losses):.0%} at worst")


if __name__ == "__main__":
    main()
