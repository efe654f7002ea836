"""The two ends of a language model: embedding, and top_k and sample."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

import cukern
from benchmarks.measure import Call, Workload, on_tensors, random
from benchmarks.read import time_read

VOCABULARY = 151936
LOGIT_DEVIATION = 3  # so that top-p keeps thousands of ids, and not most of them


def top_k_workloads() -> Iterator[Workload]:
    for rows, columns, k in [
        (32, 128256, 50),
        (1, 128256, 50),
        (32, 128256, 1024),
        (16384, 128, 8),
    ]:
        yield _top_k(rows, columns, k)


def _top_k(rows: int, columns: int, k: int) -> Workload:
    def same_values(theirs: Any, ours: Any) -> None:
        assert torch.equal(theirs[0], torch.from_dlpack(ours[0]))

    ours, peer = (functools.partial(each, k=k) for each in (cukern.top_k, torch.topk))
    return Workload(
        f"{k} of {rows} × {columns}",
        4 * rows * columns,
        lambda: on_tensors(ours, {"torch": peer}, [random(rows, columns, dtype=torch.float32)]),
        check=same_values,
        yardstick=time_read,
    )


def sample_workloads() -> Iterator[Workload]:
    for rows in (1, 64):
        yield _sample(rows, "the likeliest", temperature=0)
        yield _sample(rows, "no filter")
        yield _sample(rows, "top-p 0.9", top_p=0.9)
        yield _sample(rows, "top-k 50, top-p 0.9", top_k=50, top_p=0.9)


def _sample(rows: int, title: str, **settings: Any) -> Workload:
    warpers = [TopKLogitsWarper(settings["top_k"])] if "top_k" in settings else []
    warpers += [TopPLogitsWarper(settings["top_p"])] if "top_p" in settings else []
    # Drawn ahead, because torch's generator refuses to run in a graph that CuPy captures.
    variates = torch.empty(rows, VOCABULARY, device="cuda").exponential_()

    def eager(logits: Any, seeds: Any) -> Any:
        """As transformers, but for its torch.multinomial, which checks its input and is slower."""
        if settings.get("temperature") == 0:
            return logits.argmax(-1)
        scores = logits.float()
        for warper in warpers:
            scores = warper(None, scores)
        return (scores.softmax(-1) / variates).argmax(-1)

    def contenders() -> dict[str, Call]:
        seeds = torch.randint(2**62, (rows,), device="cuda")
        tensors = [LOGIT_DEVIATION * random(rows, VOCABULARY), seeds]
        return on_tensors(functools.partial(cukern.sample, **settings), {"torch": eager}, tensors)

    def in_range(theirs: Any, ours: Any) -> None:
        """The generators differ. The tests compare the distributions."""
        assert ((ours >= 0) & (ours < VOCABULARY)).all()
        assert settings.get("temperature") != 0 or theirs.tolist() == ours.tolist()

    return Workload(
        f"{rows} × {VOCABULARY}, {title}",
        2 * rows * VOCABULARY,
        contenders,
        check=in_range,
        yardstick=time_read,
    )


def embedding_workloads() -> Iterator[Workload]:
    for tokens, format in [(1, None), (16384, None), (16384, "nf4")]:
        yield _embedding(tokens, format)


def _embedding(tokens: int, format: str | None) -> Workload:
    plain, width = random(128256, 4096), 4096
    table = cupy.from_dlpack(plain)
    if format:  # torch gets the table already decoded
        table = cukern.quantize(table, format)
        plain = torch.from_dlpack(cukern.dequantize(table))

    def contenders() -> dict[str, Call]:
        peers = {"torch": lambda ids: torch.nn.functional.embedding(ids, plain)}
        ids = torch.randperm(len(plain), device="cuda")[:tokens]
        return on_tensors(functools.partial(cukern.embedding, table), peers, [ids])

    nbytes = tokens * (table.nbytes // len(plain) + 2 * width)
    return Workload(f"{tokens} of 128256 × {width}, {format or 'bfloat16'}", nbytes, contenders)
