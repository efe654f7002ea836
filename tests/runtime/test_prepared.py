"""At a new shape a call is planned by a trace, which must give the op's own plan."""

import functools
import random

import numpy as np
import pytest

import cukern
from cukern.ops.linear.fusion import UNFUSED, Arguments
from cukern.ops.quantized_linear import hopper, mma
from cukern.ops.quantized_linear.tiling import plan_tiles
from cukern.runtime import loader, prepared
from cukern.runtime.op import Op, Runner
from cukern.runtime.operands import placed_layout
from cukern.testing.data import random_quantized
from cukern.values import BFLOAT16, FLOAT32, UINT8
from tests.support.images import QWEN2
from tests.support.plans import TARGETS

WEIGHT = random_quantized((512, 1024), "nf4")
DECODING = plan_tiles(WEIGHT)
FILL = cukern.Kernel(
    "__global__ void fill(float* x, int n) {}", "fill", {"x": "float*", "n": "int"}
)


def blank(*shape, dtype=BFLOAT16):
    return np.empty(shape, dtype)


def tiled(kernel, fused=lambda n: UNFUSED):
    held = blank(DECODING.tiles.nbytes, dtype=UINT8), blank(512, dtype=FLOAT32), None, None

    def call(n, stream):
        arrays, option = fused(n)
        return kernel.OP.run([*held, blank(n, 1024), *arrays, None], (DECODING, option), stream)

    return call


def every_form(n):
    lora = cukern.LoRA(blank(8, 1024), blank(512, 8))
    return Arguments.of(cukern.RMSNorm(blank(1024)), lora, "silu", False, blank(n, 512))


def experts(n, stream):
    routing = blank(n, 2, dtype=FLOAT32), blank(n, 2, dtype=np.int32)
    return _stacks(stream.target).run(blank(n, 64), *routing, None, None, stream)


@functools.cache
def _stacks(target):
    return cukern.Experts(blank(8, 128, 64), blank(8, 64, 64))._twin(target, mma.OP)


def rotation(n):
    return blank(2048, 32), blank(2048, 32), blank(n, dtype=np.int64)


CALLS = {
    "rms_norm": lambda n, **more: cukern.rms_norm(blank(n, 512), blank(512), **more),
    "width": lambda n, **more: cukern.rms_norm(blank(3, n), **more),
    "modulated": lambda n, **more: cukern.layer_norm(blank(2, n, 46), *blank(2, 2, 1, 46), **more),
    "softmax": lambda n, **more: cukern.softmax(blank(8, 16 * n), **more),
    "top_k": lambda n, **more: cukern.top_k(blank(n, 32000), 50, **more),
    "route": lambda n, **more: cukern.route(blank(n, 128), 8, **more),
    "experts": experts,
    "sample": lambda n, **more: cukern.sample(blank(n, 512), blank(n, dtype=np.int64), **more),
    "embedding": lambda n, **more: cukern.embedding(WEIGHT, blank(2, n, dtype=np.int64), **more),
    "outs": lambda n, **more: cukern.add_rms_norm(*(x := blank(2, 3, n, 64)), out=x[0], **more),
    "gated": lambda n, **more: cukern.gated_activation(*blank(n, 2, 64).swapaxes(0, 1), **more),
    "linear": lambda n, **more: cukern.linear(blank(n, 64), blank(32, 64), blank(32), **more),
    "patch_layout": lambda n, **more: cukern.patch_layout(blank(n, 3, 2, 4), **more),
    "rotary": lambda n, **more: cukern.rotary(blank(2, n, 2, 64), *rotation(n), **more),
    "axes": lambda n, **more: cukern.rotary(
        blank(2, n, 2, 64), *rotation(n)[:2], blank(n, 2, dtype=np.int64), axes=[0, 1] * 16, **more
    ),
    "scale_add": lambda n, **more: cukern.scale_add(
        blank(2, n, 64), blank(2, 1, 64), blank(2, n, 64), **more
    ),
    "segment_mean": lambda n, **more: cukern.segment_mean(
        blank(9 * n, 64), blank(n + 1, dtype=np.int64), **more
    ),
    "decode": lambda n, **more: cukern.attention(
        blank(1, 1, 8, 64), *blank(2, 1, 8 * n, 2, 64), **more
    ),
    "cache": lambda n, **more: cukern.attention(
        blank(2, 1, 8, 64), *blank(2, 2, 2048, 2, 64)[:, :, :n], **more
    ),
    "prefill": lambda n, **more: cukern.attention(*blank(3, 1, n, 4, 64), **more),
    "packed": lambda n, **more: cukern.attention(
        *blank(3, 1, n, 4, 64), starts=np.zeros(n % 9 + 2, int), mask=blank(n, n), window=99, **more
    ),
    "hopper": tiled(hopper),
    "mma": tiled(mma),
    "fused": tiled(mma, every_form),
    "general": lambda n, stream: cukern.QuantizedLinear(WEIGHT)(blank(n, 1024), stream=stream),
    "patchify": lambda n, **more: cukern.patchify(
        blank(600, 40 + n, 3, dtype=UINT8), size=(280, 28 + n // 56 * 28), **QWEN2, **more
    ),
    "Kernel": lambda n, **more: FILL(
        blank(n, dtype=FLOAT32), n, grid=n // 32 + 1, block=32, **more
    ),
}


class Comparer(Runner):
    """Plans each call both ways, and counts the runs of the op's own code that tracing needed."""

    def __init__(self, monkeypatch, target):
        self.runs, self._plan, self._calls, self.target = 0, Op.plan, {}, target
        monkeypatch.setattr("cukern.runtime.op.target_of", lambda kernel, device: target)
        monkeypatch.setattr(loader, "enter", lambda device: None)
        monkeypatch.setattr(prepared, "Call", lambda plan, device: plan)
        monkeypatch.setattr(Op, "plan", lambda *arguments: self._counted(*arguments))

    def _counted(self, *arguments):
        self.runs += 1
        return self._plan(*arguments)

    def run(self, op, arrays, options, scalars):
        layouts = [None if each is None else placed_layout(each) for each in arrays]
        calls = self._calls.setdefault(op, prepared.Calls(op))
        assert calls.prepare(0, layouts, *options) == self._plan(op, 0, layouts, op.parse(*options))
        return [None, None]


@pytest.mark.parametrize(
    ("name", "arch"), [(n, arch) for n in CALLS for arch in (75, 90) if (n, arch) != ("hopper", 75)]
)
def test_traces_give_the_ops_own_plans(monkeypatch, name, arch):
    comparer = Comparer(monkeypatch, TARGETS[arch]._replace(emulated=True))
    for n in random.Random(0).sample(range(1, 2001), 300):
        CALLS[name](n, stream=comparer)
    assert comparer.runs < 150, "something pins a size that varies, or needs a real int"
