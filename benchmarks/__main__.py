"""Measure, and rewrite the tables and the charts of docs/performance.md."""

import argparse
import os
from collections.abc import Callable, Iterable

from benchmarks import host, loading, overheads, page, report
from benchmarks.attention import tables as attention
from benchmarks.examples import encoder, families, flux, llama, tower
from benchmarks.experts import tables as experts
from benchmarks.measure import Result, Workload, measure
from benchmarks.ops import (
    dequantize,
    formats,
    fusion,
    gated_activation,
    join_rows,
    layer_norm,
    linear,
    patch_layout,
    patchify,
    quantize,
    rms_norm,
    rotary,
    sampling,
    scale_add,
    segment_mean,
    softmax,
)
from benchmarks.quantized_linear import formats as linear_formats
from benchmarks.quantized_linear import report as linear_report
from benchmarks.quantized_linear import suites as linear_suites
from cukern.runtime.loader import AS_GPU, OLDER_GPUS

Part = Callable[[], list[str]]
"""Measures, and gives its tables."""

charted: dict[str, list[Result]] = {}
linear_results: dict[str, list[linear_suites.Result]] = {}


def suite(title: str, workloads: Callable[[], Iterable[Workload]], chart: bool = False) -> Part:
    def run() -> list[str]:
        results = [measure(each) for each in workloads()]
        if chart:
            charted[title] = results
        return [report.table(title, results)]

    return run


def table(title: str, rows: Callable[[], list[list[str]]]) -> Part:
    return lambda: [page.markdown(title, rows())]


def quantized_layers(suites: Iterable[linear_suites.Suite]) -> Part:
    def run() -> list[str]:
        linear_results.update({each.title: linear_suites.measure(each) for each in suites})
        return linear_report.tables(linear_results)

    return run


SECTIONS: dict[str, dict[str, Part]] = {
    "measured linear": {"quantized_linear": quantized_layers(linear_suites.OWN_CODE)},
    "measured formats": {"linear_formats": table("Each format", linear_formats.rows)},
    "measured fusion": {"fusion": table("4096 × 4096 in NF4", fusion.rows)},
    "measured experts": {"experts": experts.own_code},
    "measured attention": {
        "decoding": table("attention, one token", attention.decoding),
        "prompts": table("attention, prompts", attention.prompts),
        "float32_prompts": table("attention, prompts in float32", attention.prompts_in_float32),
    },
    "measured decoder": {
        "llama": table("Llama-3-8B's shape in NF4", llama.rows),
        "llama_formats": table("Llama-3-8B's shape in other formats", llama.format_rows),
        "linear": suite("linear", linear.workloads),
        "rotary": suite("rotary", rotary.workloads),
        "join_rows": suite("join_rows", join_rows.workloads),
    },
    "measured examples": {
        "families": table("A step of decoding in NF4", families.rows),
        "tower": table("Qwen2.5-VL's tower on a 1080p image", tower.rows),
        "encoder": table("MiniLM on 256 × 128 tokens", encoder.rows),
        "flux": table("FLUX at 1024 × 1024 in NF4", flux.rows),
        "scale_add": suite("scale_add", scale_add.workloads),
        "segment_mean": suite("segment_mean", segment_mean.workloads),
    },
    "measured rows": {
        "rms_norm": suite("rms_norm", rms_norm.plain),
        "add_rms_norm": suite("add_rms_norm", rms_norm.with_residual),
        "layer_norm": suite("layer_norm", layer_norm.workloads),
        "softmax": suite("softmax", softmax.workloads),
        "activate": suite("activate", gated_activation.ungated_workloads),
        "gated_activation": suite("gated_activation", gated_activation.workloads),
        "embedding": suite("embedding", sampling.embedding_workloads),
        "top_k": suite("top_k", sampling.top_k_workloads),
        "sample": suite("sample", sampling.sample_workloads),
        "linear_bias": suite("linear with a bias", linear.biased_workloads),
    },
    "measured": {
        "patch_layout": suite("patch_layout", patch_layout.workloads, chart=True),
        "patchify": suite("patchify", patchify.workloads, chart=True),
        "resize": table("patchify with a resize", patchify.resize_rows),
        "quantize": suite("quantize", quantize.workloads, chart=True),
        "dequantize": suite("dequantize", dequantize.workloads, chart=True),
        "formats": table("dequantize, the formats that cukern only reads", formats.rows),
        "loading": table("load_checkpoint", loading.rows),
        "loading_formats": table("load_checkpoint, by format", formats.loading_rows),
    },
    "measured host": {
        "host": table("Host time of a repeated call", host.repeated_rows),
        "new_shapes": table("Host time at a new shape", host.new_shape_rows),
        "overheads": table("Overheads", overheads.rows),
        "swap": table("transformers' Llama-3-8B after replace_linears", llama.swap_rows),
    },
}
AS_OLDER_GPUS: dict[str, dict[str, Part]] = {
    "sm_80": {
        "prompts": table("attention as sm_80", attention.prompts_by_mma),
        "experts": experts.as_sm_80,
        "llama": table("Llama-3-8B's shape as sm_80", llama.rows),
    },
    "sm_86": {
        "quantized_linear": quantized_layers(linear_suites.AS_SM_86),
        "linear_formats": table("Other formats as sm_86", linear_formats.rows_as_sm_86),
        "llama": table("Llama-3-8B's shape as sm_86", llama.rows),
    },
    "sm_75": {"quantized_linear": quantized_layers(linear_suites.AS_SM_75)},
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "--only",
    nargs="+",
    choices=[name for parts in SECTIONS.values() for name in parts],
    help="print these parts; write nothing",
)
parser.add_argument(
    "--as-gpu", choices=OLDER_GPUS, help="compile and plan as this GPU, on the one at hand"
)
arguments = parser.parse_args()
only = arguments.only
if arguments.as_gpu:
    os.environ[AS_GPU] = arguments.as_gpu
older = os.environ.get(AS_GPU)
sections = SECTIONS
if older and only:
    everything = {name: part for parts in SECTIONS.values() for name, part in parts.items()}
    sections = {older: everything | AS_OLDER_GPUS.get(older, {})}
elif older in AS_OLDER_GPUS:
    sections = {f"measured as {older}": AS_OLDER_GPUS[older]}
elif older:
    parser.error(f"the page has no figures as {older}: use --as-gpu with --only")

# A run may fail or be stopped after minutes, so each part is printed as soon as it is measured.
print(setting := report.setting(), end="\n\n", flush=True)
for section, parts in sections.items():
    texts = [setting]
    for part in (part for name, part in parts.items() if not only or name in only):
        texts.append("\n\n".join(part()))
        print(texts[-1], end="\n\n", flush=True)
    if not only:
        page.replace_figures(section, "\n\n".join(texts))
if not (only or older):
    report.chart(page.PAGE.with_suffix(".svg"), charted)
    linear_report.chart(page.PAGE.with_name("quantized_linear.svg"), linear_results["NF4"])
