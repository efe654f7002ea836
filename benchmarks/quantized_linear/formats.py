"""QuantizedLinear on each format: against reading its bytes, and against peers that have it."""

import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.quantized_linear import contenders
from benchmarks.quantized_linear.contenders import Integers, Maker
from benchmarks.quantized_linear.suites import SHAPES, Batch, Result, Suite, measure
from benchmarks.report import show
from benchmarks.weights import GROUP_SIZE

_OURS, _SHOWN = "cukern", SHAPES[1]
_BY_READ, _DECODING, _PREFILL = (1, 8), (1, 8, 16, 32, 64), (256, 4096)
_AS_OLDER = (1, 8, 16)


class Row(NamedTuple):
    title: str
    ours: Maker
    peers: Mapping[str, Maker] = {}
    tokens: Sequence[int] = _BY_READ


def _integers(older: bool) -> list[Row]:
    rows = []
    for title, zeros in [("int4_grouped", True), ("int4_grouped, symmetric", False)]:
        kind = Integers(GROUP_SIZE, zeros)
        peers: dict[str, Maker] = {"Marlin": kind.marlin}
        if older:
            peers["Humming for Ampere"] = kind.humming_for_ampere
        else:
            peers |= {"Humming": kind.humming, "Machete": kind.machete}
        rows.append(Row(title, kind.cukern, peers, _AS_OLDER if older else _DECODING + _PREFILL))
    return rows


def _minifloat(format: str, **config: object) -> Row:
    peer = functools.partial(contenders.humming, config=config)
    return Row(format, contenders.loaded(format), {"Humming": peer}, _DECODING)


def _alone(*formats: str) -> list[Row]:
    return [Row(format, contenders.loaded(format)) for format in formats]


OWN_CODE = [
    *_integers(older=False),
    Row("int4_grouped, shuffled", contenders.loaded("int4_grouped", shuffled=True)),
    *_alone("int8_grouped"),
    _minifloat("fp8", dtype="float8e4m3", group_size=GROUP_SIZE, group_size_n=GROUP_SIZE),
    _minifloat("mxfp4", dtype="float4e2m1", scale_dtype="float8e8m0", group_size=32),
    _minifloat(
        "nvfp4", dtype="float4e2m1", scale_dtype="float8e4m3", group_size=16, scale_2_type="tensor"
    ),
    *_alone("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    *_alone("iq4_nl", "iq4_xs", "mxfp4_gguf"),
]
AS_SM_86 = [*_integers(older=True), *_alone("fp8", "mxfp4", "nvfp4", "q8_0", "q4_k", "q6_k")]


def measured(row: Row) -> list[Result]:
    shapes = SHAPES if row.peers else SHAPES[1:]
    return measure(
        Suite(row.title, shapes, [*map(Batch, row.tokens)], {_OURS: row.ours, **row.peers})
    )


def rows() -> list[list[str]]:
    spans = {"1 to 64": _DECODING, **{str(tokens): (tokens,) for tokens in _PREFILL}}
    table = [[*_HEAD, *(f"Against peers, {name}" for name in spans)]]
    for row in OWN_CODE:
        results = measured(row)
        gains = (_gain(results, row.peers, tokens) for tokens in spans.values())
        table.append([*_start(row, results), *gains])
    return table


def rows_as_sm_86() -> list[list[str]]:
    peers = AS_SM_86[0].peers
    table = [[*_HEAD, *(f"Against {peer}, 1 to 16" for peer in peers)]]
    for row in AS_SM_86:
        results = measured(row)
        gains = (_gain(results, {peer} & {*row.peers}, _AS_OLDER) for peer in peers)
        table.append([*_start(row, results), *gains])
    return table


_HEAD = ["Format", f"{_SHOWN[0]} × {_SHOWN[1]}, 1 token", "Of read speed, 1 to 8"]


def _start(row: Row, results: Sequence[Result]) -> list[str]:
    larger = [r for r in results if r.shape in SHAPES[1:] and r.batch.tokens in _BY_READ]
    share = statistics.geometric_mean(r.reads[_OURS] / r.times[_OURS] for r in larger)
    return [row.title, show(larger[0].times[_OURS]), f"{share:.0%}"]


def _gain(results: Sequence[Result], peers: Iterable[str], tokens: Sequence[int]) -> str:
    """Over the best of the peers at each shape and number of tokens."""
    chosen = [r.times for r in results if peers and r.batch.tokens in tokens]
    gains = [min(times[peer] for peer in peers) / times[_OURS] for times in chosen]
    return f"{statistics.geometric_mean(gains):.2f}×" if gains else ""
