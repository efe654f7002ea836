import functools
from collections.abc import Callable, Iterator
from typing import Any

import cupy
from liger_kernel.ops.swiglu import swiglu_fused_gate_up_forward
from torch.nn import functional

import cukern
from benchmarks.measure import Call, Refused, Workload, compiled, near, on_tensors, random
from benchmarks.ops.layer_norm import LARGE

COLUMNS = 14336
IN_TORCH: dict[str, Callable[[Any], Any]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def workloads() -> Iterator[Workload]:
    yield _workload(1, "silu")
    for activation in IN_TORCH:
        yield _workload(8192, activation)


def ungated_workloads() -> Iterator[Workload]:
    for rows, columns in LARGE:
        yield _ungated(rows, columns, "gelu")
    for activation in ("silu", "gelu_tanh", "relu"):
        yield _ungated(32768, 4096, activation)


def _ungated(rows: int, columns: int, activation: str) -> Workload:
    eager = IN_TORCH.get(activation, functional.relu)
    ours = functools.partial(cukern.activate, activation=activation)
    peers = {"torch": eager, "torch.compile": compiled(lambda x: eager(x))}
    return Workload(
        f"{activation}, {rows} × {columns}",
        4 * rows * columns,
        lambda: on_tensors(ours, peers, [random(rows, columns)]),
        check=near(4e-3),
    )


def _workload(rows: int, activation: str) -> Workload:
    def eager(fused: Any) -> Any:
        gate, up = fused.chunk(2, -1)
        return IN_TORCH[activation](gate) * up

    def liger(fused: Any) -> Any:
        if activation != "silu":  # it has the others only for separate arrays
            raise Refused
        return swiglu_fused_gate_up_forward(fused)[-1]

    peers = {"torch": eager, "torch.compile": compiled(eager), "Liger": liger}

    def contenders() -> dict[str, Call]:
        fused = random(rows, 2 * COLUMNS)
        halves = cupy.split(cupy.from_dlpack(fused), 2, axis=-1)
        ours = functools.partial(cukern.gated_activation, *halves, activation=activation)
        return {"cukern": ours} | {n: functools.partial(peer, fused) for n, peer in peers.items()}

    title = f"{activation}, {rows} × {COLUMNS}"
    return Workload(title, 6 * rows * COLUMNS, contenders, check=near(4e-3))
