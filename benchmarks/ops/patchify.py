"""patchify: without a resize against torch, and with one against transformers' processors."""

import functools
import math
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import torch
import transformers

import cukern
from benchmarks.measure import Call, Workload, compiled
from benchmarks.report import show
from cukern.testing import assert_close, timer
from cukern.values import BFLOAT16, Shape

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LEAST_PIXELS = 3136


def _pixels(shape: Shape, planar: bool = False) -> Any:
    """Channel-last in shape, and in memory unless `planar`."""
    pixels = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return pixels.movedim(-1, -3).contiguous().movedim(-3, -1) if planar else pixels


def torch_patchify(clip: Any, mean: Any, std: Any, side: int) -> Any:
    frames, height, width, _ = clip.shape
    values = ((clip / 255 - mean) / std).to(torch.bfloat16)
    values = values.reshape(
        frames // 2, 2, height // side // 2, 2, side, width // side // 2, 2, side, 3
    )
    return values.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 6 * side * side)


def workloads() -> Iterator[Workload]:
    yield _workload((64, 1092, 1932, 3), 14)
    yield _workload((64, 1088, 1920, 3), 16)
    yield _workload((64, 1092, 1932, 3), 14, planar=True)


def _workload(shape: Shape, side: int, planar: bool = False) -> Workload:
    fused = compiled(torch_patchify)
    mean, std = torch.tensor([MEAN, STD], device="cuda")

    def contenders() -> dict[str, Call]:
        clip = _pixels(shape, planar)
        array = cupy.from_dlpack(clip)
        return {
            "cukern": lambda: cukern.patchify(array, patch_size=side, mean=MEAN, std=STD)[0],
            "torch": lambda: torch_patchify(clip, mean, std, side),
            "torch.compile": lambda: fused(clip, mean, std, side),
        }

    title = " × ".join(map(str, shape[:3])) + f", patch {side}" + ", channel-first" * planar
    return Workload(title, 3 * math.prod(shape), contenders, tolerance=2**-7)


def resize_rows() -> list[list[str]]:
    head = ["Work", "copy", "cukern, device", "cukern", "transformers, GPU", "transformers, CPU"]
    return [
        [*head, "Against its GPU route"],
        _resize_row((1080, 1920), 12_845_056),
        _resize_row((1080, 1920), 12_845_056, planar=True),
        _resize_row((1080, 1920), 1_003_520),
        _resize_row((3024, 4032), 1_003_520),
        _resize_row((1080, 1920), 1_003_520, fresh=True),
    ]


def _resize_row(sides: Shape, most: int, planar: bool = False, fresh: bool = False) -> list[str]:
    """With `fresh`, each timed call has an image one pixel wider than the last."""
    budget = {"shortest_edge": _LEAST_PIXELS, "longest_edge": most}
    on_gpu = transformers.Qwen2VLImageProcessor(size=budget)
    on_cpu = transformers.Qwen2VLImageProcessorPil(size=budget)

    def ours(image: Any) -> Any:
        size = cukern.fit_size(
            *image.shape[:2], patch_size=14, min_pixels=_LEAST_PIXELS, max_pixels=most
        )
        return cukern.patchify(image, patch_size=14, mean=MEAN, std=STD, size=size)

    def theirs(image: Any) -> Any:
        return on_gpu(image, device="cuda", return_tensors="pt")["pixel_values"]

    image = cupy.from_dlpack(_pixels((*sides, 3), planar))
    (patches, grid), host = ours(image), image.get()
    title = f"{sides[0]} × {sides[1]} to {14 * grid[1]} × {14 * grid[2]}"
    title += ", channel-first" * planar + ", a new width each call" * fresh
    print(f"measuring {title}", file=sys.stderr)
    assert_close(patches, on_cpu(host, return_tensors="np")["pixel_values"].astype(BFLOAT16))
    error = theirs(torch.from_dlpack(image).movedim(-1, 0)) - torch.from_dlpack(patches)
    assert error.abs().mean() < 0.02, "its GPU route rounds otherwise, but by about one level"

    nbytes = image.nbytes + patches.nbytes
    sets = [
        cupy.from_dlpack(_pixels((*sides, 3), planar)) for _ in range(timer.buffer_sets(nbytes))
    ]
    device = timer.time_calls([functools.partial(ours, each) for each in sets])
    if fresh:
        sets = [cupy.from_dlpack(_pixels((sides[0], sides[1] + 1 + n, 3))) for n in range(101)]
    tensors = [torch.from_dlpack(each).movedim(-1, 0).contiguous() for each in sets]
    turns = 1 if fresh else 20
    mine = _wall_time([functools.partial(ours, each) for each in sets] * turns)
    peer = _wall_time([functools.partial(theirs, each) for each in tensors] * turns)
    cpu = _wall_time([lambda: on_cpu(host, return_tensors="np")] * 5)
    times = [
        *map(show, (timer.time_copy(nbytes), device)),
        *(f"{t:,.0f}" for t in (mine, peer, cpu)),
    ]
    return [title, *times, f"{peer / mine:.1f}×"]


def _wall_time(calls: Sequence[Call]) -> float:
    """Median microseconds from a call, on an idle GPU, until its result is there."""
    times, device = [], cupy.cuda.Device()
    device.synchronize()
    for call in calls:
        start = time.perf_counter()
        call()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)
