import functools
from collections.abc import Iterator
from typing import Any

import cupy
import torch

import cukern
from benchmarks.measure import Call, Workload, compiled, near, random

HEADS, KV_HEADS, WIDTH = 32, 8, 128


def torch_rotary(x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool = False) -> Any:
    c, s, turned = cos[positions, None], sin[positions, None], 2 * cos.shape[1]
    part = x[..., :turned]
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    pairs = torch.stack([a * c - b * s, b * c + a * s], -1 if interleaved else -2)
    result = pairs.flatten(-2).to(x.dtype)
    return result if turned == WIDTH else torch.cat([result, x[..., turned:]], -1)


def torch_append(q: Any, k: Any, v: Any, cos: Any, sin: Any, positions: Any, *caches: Any) -> Any:
    caches[0][:, positions] = torch_rotary(k, cos, sin, positions)
    caches[1][:, positions] = v
    return torch_rotary(q, cos, sin, positions)


def workloads() -> Iterator[Workload]:
    yield _alone("16384 tokens", 64)
    yield _alone("16384 tokens, interleaved", 64, interleaved=True)
    yield _alone("16384 tokens, a quarter of the width", 16)
    yield _with_append("16384 tokens, with append", 16384)
    yield _with_append("1 token, with append", 1)


def _angles(tokens: int, pairs: int) -> list[Any]:
    angles = random(tokens, pairs, dtype=torch.float32)
    return [angles.cos(), angles.sin(), torch.arange(tokens, device="cuda")]


def _alone(title: str, pairs: int, interleaved: bool = False, tokens: int = 16384) -> Workload:
    peers = {"torch": torch_rotary, "torch.compile": compiled(torch_rotary)}

    def contenders() -> dict[str, Call]:
        tensors = [random(1, tokens, HEADS, WIDTH), *_angles(tokens, pairs)]
        arrays = map(cupy.from_dlpack, tensors)
        return {"cukern": functools.partial(cukern.rotary, *arrays, interleaved=interleaved)} | {
            name: functools.partial(peer, *tensors, interleaved) for name, peer in peers.items()
        }

    return Workload(title, tokens * (4 * HEADS * WIDTH + 8 * pairs), contenders, check=near(1e-3))


def _with_append(title: str, tokens: int) -> Workload:
    peers = {"torch": torch_append, "torch.compile": compiled(torch_append)}
    heads = (HEADS, KV_HEADS, KV_HEADS)

    def contenders() -> dict[str, Call]:
        caches = [random(1, max(tokens, 512), KV_HEADS, WIDTH) for _ in range(2)]
        fused = random(1, tokens, sum(heads), WIDTH)
        tensors = [*fused.split(heads, 2), *_angles(tokens, WIDTH // 2), *caches]
        return {
            "cukern": functools.partial(cukern.rotary_append, *map(cupy.from_dlpack, tensors))
        } | {name: functools.partial(peer, *tensors) for name, peer in peers.items()}

    return Workload(title, tokens * 4 * WIDTH * (sum(heads) + 1), contenders, check=near(1e-3))
