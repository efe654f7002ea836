"""How much slower the tiled kernel's chosen schedule is than its quickest, on several layers.

Neither kernel's estimate was fitted on any of these shapes. On Hopper, CUKERN_AS_GPU=sm_80 times
the mma kernel.
"""

import functools
import statistics
from types import ModuleType
from typing import Any
from unittest import mock

import cukern
from cukern.devices import upload
from cukern.ops.quantized_linear import hopper, hopper_schedule, mma, mma_schedule, tiled_op
from cukern.ops.quantized_linear.tiling import plan_tiles
from cukern.runtime.loader import target_of
from cukern.runtime.op import Op
from cukern.testing import timing
from cukern.testing.data import random_floats

SHAPES = [(3072, 3072), (9216, 2304), (2560, 9728), (4864, 896), (13824, 5120), (1280, 8192)]
TOKENS = (1, 12, 48, 80, 170, 700)
_KERNELS: dict[Op, tuple[ModuleType, ModuleType]] = {
    hopper.OP: (hopper, hopper_schedule),
    mma.OP: (mma, mma_schedule),
}


def _time(kernel: ModuleType, schedule: Any, layers: list[cukern.QuantizedLinear], x: Any) -> float:
    kernel.OP.forget_plans()
    with mock.patch.multiple(kernel, choose=lambda *_: schedule):
        return timing.time_calls([functools.partial(layer, x) for layer in layers])


def main() -> None:
    kernel, schedules = _KERNELS[op := tiled_op(0)]
    target, losses = target_of(op.kernel, 0), []
    for shape in SHAPES:
        weight = cukern.quantize(upload(random_floats(shape), 0))
        layers = [cukern.QuantizedLinear(weight) for _ in range(timing.buffer_sets(weight.nbytes))]
        decoding = plan_tiles(weight)
        assert decoding
        tiles = decoding.tiles
        for tokens in TOKENS:
            x = upload(random_floats((tokens, shape[1])), 0)
            choice = schedules.choose(tiles, tokens, target)
            tried = {s.config: s for s in (choice, *schedules.candidates(tiles, tokens, target))}
            times = {config: _time(kernel, each, layers, x) for config, each in tried.items()}
            chosen, best = choice.config, min(times, key=times.__getitem__)
            losses.append(times[chosen] / times[best] - 1)
            figures = (f"{tuple(config)} {times[config]:.1f} µs" for config in (chosen, best))
            print(f"{shape} × {tokens}: chosen {{}}, quickest {{}}".format(*figures), flush=True)
    print(f"{statistics.mean(losses):.1%} slower on average, and {max(losses):.0%} at worst")


if __name__ == "__main__":
    main()
