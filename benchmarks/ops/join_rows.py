import functools
from collections.abc import Iterator
from typing import Any

import cupy
import torch

import cukern
from benchmarks.measure import Call, Workload, random
from cukern.quantized import QuantizedArray

COLUMNS = 4096


def workloads() -> Iterator[Workload]:
    for rows in [(4096, 1024, 1024), (14336, 14336)]:
        yield _workload(rows)


def _workload(rows: tuple[int, ...]) -> Workload:
    def contenders() -> dict[str, Call]:
        arrays = [cukern.quantize(cupy.from_dlpack(random(n, COLUMNS))) for n in rows]
        parts = [[torch.from_dlpack(getattr(q, n)) for q in arrays] for n in ("codes", "scales")]
        return {
            "cukern": functools.partial(cukern.join_rows, arrays),
            "torch.cat": lambda: [torch.cat(each) for each in parts],
        }

    title = f"nf4, ({' + '.join(map(str, rows))}) × {COLUMNS}"
    return Workload(title, 2 * sum(rows) * COLUMNS * 9 // 16, contenders, check=_agree)


def _agree(theirs: list[Any], ours: QuantizedArray) -> None:
    assert all(map(torch.equal, theirs, map(torch.from_dlpack, (ours.codes, ours.scales))))
