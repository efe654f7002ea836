"""Which op multiplies by a layer's weight. Each call brings the arrays, which may be PyTorch's."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from cukern.devices import on_device
from cukern.geometry import integer
from cukern.ops.linear.fusion import UNFUSED, Arguments
from cukern.ops.quantized_linear import crossover, general
from cukern.ops.quantized_linear.decoding import Decoding
from cukern.ops.quantized_linear.jobs import rounded
from cukern.ops.quantized_linear.tiling import TiledWeight
from cukern.ops.weight import Parts
from cukern.quantized.formats.format import Spec
from cukern.runtime import cublas, loader
from cukern.runtime.declaration import Launch, Variant
from cukern.runtime.layout import Layout
from cukern.runtime.op import Op, Runner
from cukern.runtime.placement import with_native
from cukern.runtime.target import Target
from cukern.values import Array, float_dtype

Held = Mapping[str, Any]
"""A layer's arrays: its weight's parts, or else a TiledWeight's `held`. Absent ones may be None."""

_MOST_WARMED_TOKENS = 2**17


class Router:
    """For a weight that is held as it is stored."""

    def __init__(self, spec: Spec, decoding: Decoding | None = None) -> None:
        self.spec, self.decoding = spec, decoding

    def run(
        self,
        held: Held,
        bias: Array | None,
        x: Array,
        out: Array,
        stream: Any,
        fused: Arguments = UNFUSED,
    ) -> Array:
        spec, (others, option) = self.spec, fused
        arrays = [*map(held.get, spec.format.part_names), held.get("order"), bias, x, *others, out]
        return general.op(spec.format).run(arrays, (spec, self.decoding, option), stream)[0]

    def restored(self, held: Held) -> Parts:
        """The parts that the weight was made from, out of any tiles."""
        if self.decoding:
            return TiledWeight.holding(self.spec, self.decoding, held).restored()
        return held

    def warm_up(
        self,
        held: Held,
        bias: Layout | None,
        device: int,
        max_tokens: int,
        dtype: Any,
        fused: Arguments = UNFUSED,
    ) -> None:
        """Loads every kernel for dense x of up to so many rows. `held` has the arrays' Layouts."""
        most = integer("max_tokens", max_tokens, 0, _MOST_WARMED_TOKENS)
        shape = self.spec.shape[1:]
        inputs = [Layout.dense((n, *shape), float_dtype("dtype", dtype)) for n in _edges(most)]
        collector = _Collector(device)
        on_device(device, lambda: [self.run(held, bias, x, None, collector, fused) for x in inputs])
        for _, loaded in loader.load_all(collector.variants, device):
            loaded.result()


class TiledRouter(Router):
    """For a weight in tiles. `op` is that of a tiled kernel, whose code was built for `target`."""

    def __init__(self, spec: Spec, decoding: Decoding, op: Op, target: Target) -> None:
        super().__init__(spec, decoding)
        self._op, self._target = op, target
        tokens = max(crossover.most_tokens(decoding.tiles, target), general.MOST_TOKENS)
        self._most_elements = tokens * spec.shape[1]  # of x, for the tiled kernel

    def run(
        self,
        held: Held,
        bias: Array | None,
        x: Array,
        out: Array,
        stream: Any,
        fused: Arguments = UNFUSED,
    ) -> Array:
        try:
            narrow, most = x.dtype.itemsize == 2, self._most_elements
            few = most == math.inf or math.prod(x.shape) <= most
        except AttributeError:
            again = functools.partial(self.run, held, bias, out=out, stream=stream, fused=fused)
            return with_native("x", x, stream, again)
        if narrow and (few or not cublas.serves(self._target)):
            own = held["codes"], held["factors"], held.get("order"), bias
            options = self.decoding, fused.option
            return self._op.run([*own, x, *fused.arrays, out], options, stream)[0]
        return super().run(held, bias, x, out, stream, fused)


def _edges(most_tokens: int) -> list[int]:
    """The first and the last of each run of token counts that share a schedule."""
    edges, first = list[int](), 1
    while first <= most_tokens:
        edges += first, (last := min(rounded(first), most_tokens))
        first = last + 1
    return edges


class _Collector(Runner):
    """Takes Layouts for arrays, and notes the variants that each call would launch."""

    def __init__(self, device: int) -> None:
        self._device, self.variants = device, set[Variant]()

    def run(
        self, op: Op, arrays: list[Array], options: tuple[Any, ...], scalars: Sequence[bytes]
    ) -> Sequence[Array]:
        self.variants |= _variants_of(op, self._device, tuple(arrays), options)
        return [None]


@functools.lru_cache(maxsize=4096)  # a model has many layers of each shape
def _variants_of(
    op: Op, device: int, layouts: tuple[Layout | None, ...], options: tuple[Any, ...]
) -> set[Variant]:
    steps = op.plan(device, layouts, op.parse(*options)).steps
    return {each.variant for each in steps if isinstance(each, Launch)}
