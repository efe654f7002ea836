"""Measure everything, and rewrite the tables and the charts of docs/performance.md."""

import argparse

from benchmarks import (
    dequantize,
    linear_report,
    loading,
    overheads,
    page,
    patch_layout,
    patchify,
    quantize,
    quantized_linear,
    report,
    rms_norm,
)
from benchmarks.measure import measure

SUITES = {
    "rms_norm": rms_norm.plain,
    "add_rms_norm": rms_norm.with_residual,
    "patch_layout": patch_layout.workloads,
    "patchify": patchify.workloads,
    "quantize": quantize.workloads,
    "dequantize": dequantize.workloads,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "--only",
    choices=[*SUITES, "quantized_linear", "loading", "overheads"],
    help="print one part; write nothing",
)
only = parser.parse_args().only

linear = quantized_linear.results() if only in (None, "quantized_linear") else {}
results = {op: [measure(w) for w in suite()] for op, suite in SUITES.items() if only in (None, op)}
sections = [report.table(op, rows) for op, rows in results.items()]
if only in (None, "patchify"):
    sections.insert(
        list(results).index("patchify") + 1,
        page.markdown("patchify with a resize", patchify.resize_rows()),
    )
if only in (None, "loading"):
    sections.append(page.markdown("load_checkpoint", loading.rows()))
if only in (None, "overheads"):
    sections.append(page.markdown("Overheads", overheads.rows()))
parts = {"measured linear": linear_report.tables(linear) if linear else [], "measured": sections}
texts = {name: "\n\n".join([report.setting(), *part]) for name, part in parts.items() if part}
print(*texts.values(), sep="\n\n")
if only is None:
    for name, text in texts.items():
        page.replace_figures(name, text)
    report.chart(page.PAGE.with_suffix(".svg"), results)
    linear_report.chart(page.PAGE.with_name("quantized_linear.svg"), linear["NF4"])
