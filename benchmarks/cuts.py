"""How much slower the tiled kernel's chosen cut is than its quickest, on layers of several models.

The estimate in cukern/ops/schedule.py was not fitted on any of these shapes.
"""

import functools
import statistics
from typing import Any
from unittest import mock

import cukern
from cukern.devices import upload
from cukern.ops import quantized_linear_tiled as tiled
from cukern.ops.schedule import Schedule, candidates, choose
from cukern.ops.tiles import Tiles
from cukern.runtime.loader import target_of
from cukern.runtime.op import Op
from cukern.testing import timing
from cukern.testing.data import random_floats

SHAPES = [(3072, 3072), (9216, 2304), (2560, 9728), (4864, 896), (13824, 5120), (1280, 8192)]
TOKENS = (1, 12, 48, 80, 170, 700)


def _time(schedule: Schedule, layers: list[cukern.QuantizedLinear], x: Any) -> float:
    unprepared = Op(tiled.OP.signature)
    with mock.patch.multiple(tiled, choose=lambda *_: schedule, OP=unprepared):
        return timing.time_calls([functools.partial(layer, x) for layer in layers])


def main() -> None:
    processors, losses = target_of(tiled.KERNEL, 0).processors, []
    for shape in SHAPES:
        weight, tiles = cukern.quantize(upload(random_floats(shape), 0)), Tiles(*shape, scales=1)
        layers = [cukern.QuantizedLinear(weight) for _ in range(timing.buffer_sets(weight.nbytes))]
        for tokens in TOKENS:
            x = upload(random_floats((tokens, shape[1])), 0)
            times = {s.cut: _time(s, layers, x) for s in candidates(tiles, tokens, processors)}
            chosen, best = choose(tiles, tokens, processors).cut, min(times, key=times.__getitem__)
            losses.append(times[chosen] / times[best] - 1)
            figures = (f"{tuple(cut)} {times[cut]:.1f} µs" for cut in (chosen, best))
            print(f"{shape} × {tokens}: chosen {{}}, quickest {{}}".format(*figures), flush=True)
    print(f"{statistics.mean(losses):.1%} slower on average, and {max(losses):.0%} at worst")


if __name__ == "__main__":
    main()
