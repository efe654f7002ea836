"""Planning without a GPU, for the GPUs that people have."""

import math

import numpy as np

from cukern.runtime.declaration import Launch
from cukern.runtime.operands import placed_layout
from cukern.runtime.target import Target

# T4, A100, RTX 3060, RTX 4090, H100, B200 and RTX 5090
_PROCESSORS = {75: 40, 80: 108, 86: 28, 89: 128, 90: 132, 100: 148, 120: 170}
TARGETS = {arch: Target.typical(arch, count) for arch, count in _PROCESSORS.items()}
H100 = TARGETS[90]


def plan_of(op, target, layouts, *options):
    """The steps and the scratch sizes for the first operands' layouts. The others are None."""
    options, missing = op.parse(*options), [None] * (len(op.operands) - len(layouts))
    return op.launches(target, op.complete([*layouts, *missing], options), options)


def assert_fits(launch, target, static_bytes=0):
    """`Variant.launch` has checked the limits that are the same on every GPU."""
    assert launch.shared_bytes + static_bytes <= target.block_shared_bytes, launch.variant
    assert math.prod(launch.block) <= target.processor_threads
    assert math.prod(launch.cluster) <= target.cluster_blocks
    assert target.has_wgmma or not launch.variant.kernel.source.specialized


class Planner:
    """Stands in for `Op.run` on NumPy arrays. It plans each call, and computes nothing."""

    def __init__(self, target):
        self.target, self.launches = target, []

    def run(self, op, arrays, options, stream, scalars=()):
        given = [None if each is None else placed_layout(each) for each in arrays]
        steps, scratch = plan_of(op, self.target, given, *options)
        layouts = op.complete(given, op.parse(*options))
        slots = {*(slot for slot, each in enumerate(layouts) if each)}
        slots |= {*range(len(layouts), len(layouts) + len(scratch))}
        for launch in (each for each in steps if isinstance(each, Launch)):
            assert_fits(launch, self.target)
            used = [slot for _, slot in launch.slots] + [each.slot for _, each in launch.maps]
            assert slots.issuperset(used), "it would be given a null pointer"
            self.launches.append(launch)
        return [each and np.zeros(each.shape, each.dtype) for each in layouts[op.first_output :]]
