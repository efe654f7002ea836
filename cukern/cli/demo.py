"""`cukern demo`: run each op, check it against its reference, and time it on a GPU."""

import argparse
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import cukern
from cukern import QuantizedArray, QuantizedLinear, testing
from cukern.checkpoint.hub import local_path
from cukern.checkpoint.load import Checkpoint
from cukern.devices import count_gpus, download, gpu_name, upload
from cukern.display import printable
from cukern.errors import (
    BuildError,
    CheckpointError,
    DeviceError,
    MissingDependencyError,
)
from cukern.testing import timer
from cukern.testing.data import random_bits, random_floats, random_quantized
from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.source import BUILT_IN
from cukern.values import FLOAT32, UINT8

_GPU_ROWS, _CPU_ROWS, _COLUMNS = 8192, 64, 4096
_LINEAR_ERROR = 4e-3


@dataclass(frozen=True)
class Example:
    op: Callable[..., Any]
    title: str
    inputs: dict[str, Any]
    ulps: int = 0
    """How far the kernel may be from the reference."""

    @property
    def label(self) -> str:
        return _label(self.op, self.title)

    def run(self, inputs: dict[str, Any]) -> list[Any]:
        from cukern.testing.case import flatten  # not at the top, where every command would wait

        return list(flatten("result", self.op(**inputs)).values())


def _label(op: Callable[..., Any], title: str) -> str:
    return f"{op.__name__:<16} {title:<44}"


def register(commands: Any) -> None:
    parser = commands.add_parser("demo", help="run, check and time each op")
    parser.add_argument(
        "file", nargs="?", help="a checkpoint with layers to dequantize, or its Hub name"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    layers = _layers_in(arguments.file) if arguments.file is not None else None
    try:
        count_gpus()
    except MissingDependencyError as error:
        print(f"No kernel will run or compile: {error}")
    except DeviceError as error:
        print(f"No kernel will run on a GPU: {error}.")
        try:
            return 0 if _run_emulated(_examples(_CPU_ROWS, layers)) else 1
        except (BuildError, MissingDependencyError) as obstacle:
            print(f"No kernel will run in the emulator: {obstacle}")
        _compile_kernels()
    else:
        return 0 if _run_on_gpu(_examples(_GPU_ROWS, layers)) else 1
    _run_references(_examples(_CPU_ROWS, layers))
    return 0


def _layers_in(path: str) -> dict[str, QuantizedArray]:
    """One layer of each kind and shape, so that a whole model takes no longer than one block."""
    tensors = Checkpoint(local_path(path))
    layers = {name: q for name, q in tensors.outlines.items() if isinstance(q, QuantizedArray)}
    if not layers:
        raise CheckpointError(f"{path}: none of its {len(tensors)} tensors is a quantized layer")
    chosen = sorted({repr(q): name for name, q in reversed(layers.items())}.values())
    print(f"{path}: using {len(chosen)} of {len(layers)} quantized layers, one of each kind.")
    return {printable(name): tensors[name] for name in chosen}


def patchify(frames: Any) -> Any:
    return cukern.patchify(frames, patch_size=14, mean=0.5, std=0.5, size=(728, 1316))[0]


def activate(x: Any) -> Any:
    return cukern.activate(x, "gelu")


def top_k(x: Any) -> Any:
    return cukern.top_k(x, 50)


def route(logits: Any) -> Any:
    """The experts. Their weights are not exact."""
    return cukern.route(logits, 8)[1]


def sample(logits: Any, seeds: Any) -> Any:
    return cukern.sample(logits, seeds, top_p=0.9)


def join_rows(first: QuantizedArray, second: QuantizedArray) -> QuantizedArray:
    return cukern.join_rows([first, second])


def _examples(rows: int, layers: dict[str, QuantizedArray] | None) -> Iterator[Example]:
    shape = (rows, _COLUMNS)
    x, weight = random_floats(shape), random_floats((_COLUMNS,), seed=1)
    inputs = {"x": x, "weight": weight}
    yield Example(cukern.rms_norm, f"{shape} bfloat16", inputs, ulps=1)
    inputs = inputs | {"residual": random_floats(shape, seed=2)}
    yield Example(cukern.add_rms_norm, f"{shape} bfloat16", inputs, ulps=1)
    inputs = {"x": x, "bias": np.full_like(weight, 8)}  # near zero, any error would be many ulps
    yield Example(cukern.layer_norm, f"{shape} bfloat16", inputs, ulps=1)
    yield Example(cukern.softmax, f"{shape} bfloat16", {"x": x}, ulps=1)
    yield Example(activate, f"{shape} bfloat16, GELU", {"x": x}, ulps=1)
    inputs = {"x": x, "scale": weight, "residual": random_floats(shape, seed=2)}
    yield Example(cukern.scale_add, f"{shape} bfloat16", inputs)
    inputs = {"x": abs(x), "starts": np.r_[0:rows:128, rows]}
    yield Example(cukern.segment_mean, f"{shape} bfloat16, by 128 tokens", inputs, ulps=1)
    patches = random_floats((3 * rows, 3, 2, 14, 14), FLOAT32)
    yield Example(cukern.patch_layout, f"{patches.shape} float32", {"x": patches})
    clip = random_bits((max(rows // 2048, 1), 1080, 1920, 3), UINT8)
    yield Example(patchify, f"{clip.shape} to 728 x 1316", {"frames": clip})
    yield Example(cukern.quantize, f"{shape} bfloat16 to nf4", {"x": x})
    yield from _decoder_examples(x)
    if layers is None:
        layers = {f: random_quantized(shape, f) for f in ("nf4", "fp4", "dynamic8", "int8")}
        layers["nf4, nested"] = random_quantized(shape, "nf4", nested=True)
    for name, q in layers.items():
        yield Example(cukern.dequantize, f"{q.shape} {name}", {"q": q})


def _decoder_examples(x: np.ndarray) -> Iterator[Example]:
    """Sums are of positive terms: one that cancelled could be any number of ulps off."""
    heads, positive = x.reshape(1, len(x), -1, 128), abs(x)
    cos, sin = random_floats((2, len(x), 64), FLOAT32)
    inputs: dict[str, Any] = {"x": heads, "cos": cos, "sin": sin, "positions": np.arange(len(x))}
    yield Example(cukern.rotary, f"{heads.shape} bfloat16", inputs)
    inputs = {"gate": x, "up": positive}
    yield Example(cukern.gated_activation, f"{x.shape} bfloat16", inputs, ulps=1)
    inputs = {"q": heads[:, :1], "k": heads, "v": abs(heads)}
    yield Example(cukern.attention, f"{heads.shape} bfloat16, one token", inputs, ulps=1)
    inputs = {"x": positive[0], "weight": positive}
    yield Example(cukern.linear, f"{x.shape} bfloat16, one token", inputs, ulps=1)
    yield Example(cukern.embedding, f"{x.shape} bfloat16", {"table": x, "ids": np.arange(len(x))})
    logits = x[:32].reshape(1, -1)
    yield Example(top_k, f"{logits.shape} bfloat16, k = 50", {"x": logits})
    yield Example(route, f"{x[:, :128].shape} bfloat16, k = 8", {"logits": x[:, :128].copy()})
    inputs = {"logits": logits, "seeds": np.arange(1)}
    yield Example(sample, f"{logits.shape} bfloat16, top-p", inputs)
    first, second = (cukern.quantize(each) for each in (x[:256], x[-256:]))
    yield Example(join_rows, f"{first.shape} nf4, twice", {"first": first, "second": second})


def _run_on_gpu(examples: Iterator[Example]) -> bool:
    print(f"On {gpu_name()}:\n")
    print(f"{'op':<16} {'input':<44} {'vs reference':<13} {'time':>10}  of copy speed")
    return _conclude([*map(_check_and_time, examples), _check_and_time_linear()])


def _run_emulated(examples: Iterator[Example]) -> bool:
    print("\nThe kernels run in the emulator, on the CPU, so they are not timed:\n")
    print(f"{'op':<16} {'input':<44} vs reference")
    verdicts = []
    for example in examples:
        with cukern.emulate():
            results = example.run(example.inputs)
        verdicts.append(_report(example.label, _verdict(example, results)))
    label, weight, x = _linear(_CPU_ROWS)
    with cukern.emulate():
        result = QuantizedLinear(weight)(x)
    return _conclude([*verdicts, _report(label, _linear_verdict(result, weight, x))])


def _conclude(verdicts: list[bool]) -> bool:
    print("\nAll results are right." if all(verdicts) else "\nSOME RESULTS ARE WRONG.")
    return all(verdicts)


def _verdict(example: Example, results: list[Any]) -> str | None:
    """How near they are to the reference's, or None if they are wrong."""
    pairs = list(zip(results, example.run(example.inputs), strict=True))
    if all(testing.same_bits(*pair) for pair in pairs):
        return "same bits"
    if example.ulps and all(np.all(testing.ulps(*pair) <= example.ulps) for pair in pairs):
        return f"within {example.ulps} ulp"
    return None


def _linear_verdict(result: Any, weight: QuantizedArray, x: np.ndarray) -> str | None:
    exact = QuantizedLinear(weight)(x.astype(FLOAT32))
    error = np.linalg.norm(download(result).astype(FLOAT32) - exact) / np.linalg.norm(exact)
    return f"error {error:.2%}" if error < _LINEAR_ERROR else None


def _check_and_time(example: Example) -> bool:
    inputs = {
        name: each.to_device() if isinstance(each, QuantizedArray) else upload(each, None)
        for name, each in example.inputs.items()
    }
    verdict = _verdict(example, example.run(inputs))
    speed = testing.measure(example.op, example.inputs) if verdict else None
    return _report(example.label, verdict, speed)


def _linear(rows: int) -> tuple[str, QuantizedArray, np.ndarray]:
    """A label, a weight and one token."""
    weight = random_quantized((rows, _COLUMNS), "nf4")
    return (
        _label(QuantizedLinear, f"{weight.shape} nf4, one token"),
        weight,
        random_floats((_COLUMNS,)),
    )


def _check_and_time_linear() -> bool:
    """Its bytes are in the layer, not in its arguments, so it is layers that take turns."""
    label, weight, host = _linear(_GPU_ROWS)
    x = upload(host, None)
    layers = [QuantizedLinear(weight.to_device()) for _ in range(timer.buffer_sets(weight.nbytes))]
    if not (verdict := _linear_verdict(layers[0](x), weight, host)):
        return _report(label, verdict)
    taken = timer.time_calls([functools.partial(layer, x) for layer in layers])
    speed = testing.Speed(taken, timer.time_copy(weight.nbytes), weight.nbytes)
    return _report(label, verdict, speed)


def _report(label: str, verdict: str | None, speed: "testing.Speed | None" = None) -> bool:
    taken = f"{speed.microseconds:7.1f} us  {speed.share_of_copy:.0%}" if speed else ""
    print(f"{label} {verdict or 'WRONG':<13} {taken}".rstrip(), flush=True)
    return verdict is not None


def _compile_kernels() -> None:
    print("\nCompiling one variant of each kernel for sm_90:")
    for source in (kernel.source for kernel in BUILT_IN):
        first = source.instances[0]
        compiled = compile_program(source.read().program([first]), source.best_for(Arch(90)))
        registers = compiled.symbols[first.expression].resources.registers
        print(f"  {first.expression:<72} {registers} registers", flush=True)


def _run_references(examples: Iterator[Example]) -> None:
    print("\nRunning the NumPy references on the CPU:")
    linear, weight, x = _linear(_CPU_ROWS)
    calls: list[tuple[str, Callable[[], list[Any]]]]
    calls = [(each.label, functools.partial(each.run, each.inputs)) for each in examples]
    calls.append((linear, lambda: [QuantizedLinear(weight)(x)]))
    for label, call in calls:
        result = call()[0]
        print(f"  {label} -> {result.shape} {result.dtype}", flush=True)
