"""A layer's weight as the tensors that it multiplies by, and the registered ops that take those."""

import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import cukern
from cukern.devices import on_device
from cukern.errors import wrong_value
from cukern.ops import quantized_linear
from cukern.ops.linear.fusion import check_input
from cukern.ops.quantized_linear.decoding import Decoding, decoding_of
from cukern.ops.quantized_linear.router import Router, TiledRouter
from cukern.ops.quantized_linear.tiles import tiles_for
from cukern.quantized import QuantizedArray, parts_of
from cukern.quantized.formats import known_format
from cukern.quantized.formats.format import Spec
from cukern.quantized.formats.tiling import Tiling
from cukern.runtime import tensors
from cukern.runtime.layout import Layout
from cukern.runtime.loader import target_of
from cukern.runtime.tensors import Tensor
from cukern.torch.direct import DIRECT, Unsuited
from cukern.torch.ops import LIBRARY, register
from cukern.torch.quantized import QuantizedTensor
from cukern.torch.views import as_tensor, common_device, native_option, with_arrays
from cukern.values import Array, float_dtype


class Packing(NamedTuple):
    """How a layer holds its weight. As text it is a constant in a compiled graph.

    Layers of one shape and format have the same text, so one compiled block serves them all.
    """

    spec: Spec
    dtype: str
    """The name of the dtype that the weight dequantizes to by default."""
    decoding: Decoding | None
    """How its tiles decode, or None if the weight is not in tiles."""
    names: tuple[str, ...]
    """The names of the layer's buffers, in the order that the registered ops take them."""

    def to_text(self) -> str:
        spec, tiling = self.spec, self.decoding and self.decoding.tiling
        tiles = tiling and tiling._asdict() | {"table": tiling.table.hex()}
        return json.dumps(
            [cukern.__version__, spec.format.name, spec[1:], self.dtype, tiles, self.names]
        )

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_text(text: str) -> "Packing":
        release, format, (shape, *blocks), dtype, tiles, names = json.loads(text)
        if release != cukern.__version__:  # tiles are not a stored format
            raise wrong_value("packing", f"one by cukern {cukern.__version__}", f"one by {release}")
        spec, decoding = Spec(known_format("format", format), tuple(shape), *blocks), None
        if tiles:
            tiles |= {"table": bytes.fromhex(tiles["table"]), "replaced": tuple(tiles["replaced"])}
            decoding = decoding_of(tiles_for(spec, tiling := Tiling(**tiles)), tiling)
        return Packing(spec, dtype, decoding, tuple(names))


def pack(weight: QuantizedTensor) -> tuple[dict[str, Tensor], str]:
    """New tensors with what a QuantizedLinear would hold, and their packing."""

    def work(parts: dict[str, Array]) -> tuple[dict[str, Tensor], str]:
        layer = cukern.QuantizedLinear(q := weight.assemble(parts))
        arrays = {name: each for name, each in layer._held.items() if each is not None}
        shared = {*map(id, parts.values())}
        held = {
            n: as_tensor(a).clone() if id(a) in shared else as_tensor(a) for n, a in arrays.items()
        }
        return held, Packing(q.spec, q.dtype.name, layer._router.decoding, tuple(held)).to_text()

    packed = with_arrays(weight.parts, work)
    synchronize(weight.device)
    return packed


def synchronize(device: Any) -> None:
    """Waits for a layer's new tiles. Its kernel reads them before earlier kernels have ended."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def unpack(held: Mapping[str, Tensor], packing: str) -> QuantizedTensor:
    """The weight that `pack` was given, byte for byte."""
    if held["codes"].is_meta:
        raise wrong_value("layer", "one that has its weight", "one on the meta device")

    def work(arrays: dict[str, Array]) -> QuantizedTensor:
        q = _restored(arrays, packing, held["codes"].get_device())
        return QuantizedTensor.like(q, {name: as_tensor(a) for name, a in parts_of(q).items()})

    return with_arrays(held, work)


@functools.lru_cache(maxsize=1024)
def router_of(packing: str, device: int) -> Router:
    """`device` is -1 for the CPU."""
    spec, _, decoding, _ = Packing.from_text(packing)
    if not decoding:
        return Router(spec)
    if device < 0:
        cure = "Move a layer by its own .to(), and not its buffers one by one"
        raise wrong_value("layer", "its tiles on a GPU", f"them elsewhere. {cure}")

    def make() -> Router:
        op = quantized_linear.tiled_op(device)
        return TiledRouter(spec, decoding, op, target_of(op.kernel, device))

    return on_device(device, make)


def _restored(arrays: Mapping[str, Array], packing: str, device: int) -> QuantizedArray:
    router = router_of(packing, device)
    dtype = Packing.from_text(packing).dtype
    return QuantizedArray.assemble(
        router.spec, float_dtype("dtype", dtype), router.restored(arrays)
    )


def _by_name(held: list[Tensor], packing: str) -> dict[str, Tensor]:
    return dict(zip(Packing.from_text(packing).names, held, strict=True))


def _multiply(x: Tensor, bias: Tensor | None, held: list[Tensor], packing: str) -> Tensor:
    named, router = _by_name(held, packing), router_of(packing, held[0].get_device())
    try:
        return router.run(named, bias, x, None, DIRECT)
    except Unsuited:
        pass

    def work(arrays: dict[str, Array]) -> Tensor:
        return as_tensor(router.run(arrays, arrays.get("bias"), arrays["x"], None, None))

    return with_arrays(named | {"x": x} | ({} if bias is None else {"bias": bias}), work)


def _fake_multiply(x: Tensor, bias: Tensor | None, held: list[Tensor], packing: str) -> Tensor:
    common_device({"weight": held[0], "x": x})
    layout = Layout(tuple(x.shape), (), tensors.numpy_dtype("x", x.dtype))
    rows, columns = Packing.from_text(packing).spec.shape
    check_input(layout, columns)
    return x.new_empty((*x.shape[:-1], rows))


def _dequantize(held: list[Tensor], packing: str, dtype: Any) -> Tensor:
    def work(arrays: dict[str, Array]) -> Tensor:
        q = _restored(arrays, packing, held[0].get_device())
        return as_tensor(cukern.dequantize(q, dtype=native_option(dtype)))

    return with_arrays(_by_name(held, packing), work)


def _fake_dequantize(held: list[Tensor], packing: str, dtype: Any) -> Tensor:
    return held[0].new_empty(Packing.from_text(packing).spec.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, held, ctx.packing = inputs
    ctx.save_for_backward(*held)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    held, of_x, of_bias = list(ctx.saved_tensors), None, None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ DEQUANTIZE(held, ctx.packing, gradient.dtype)
    if ctx.needs_input_grad[1]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
    return of_x, of_bias, [None] * len(held), None


class Multiply(torch.autograd.Function):  # type: ignore[misc]
    """MULTIPLY without the dispatcher, whose autograd takes far longer over a list of tensors."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs, output := _multiply(*inputs))
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return *_backward(ctx, gradient)[:2], None, None


MULTIPLY = register(
    "quantized_linear",
    "(Tensor x, Tensor? bias, Tensor[] held, str packing) -> Tensor",
    _multiply,
    _fake_multiply,
)
DEQUANTIZE = register(
    "dequantize_layer",
    "(Tensor[] held, str packing, ScalarType dtype) -> Tensor",
    _dequantize,
    _fake_dequantize,
)
torch.library.register_autograd(MULTIPLY, _backward, setup_context=_save, lib=LIBRARY)
