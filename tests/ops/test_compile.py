"""cukern's own kernels, through the compilers. This needs no GPU, and computes nothing.

Each file is compiled once for each architecture, with a covering sample of its variants. The sample
leaves out sm_80 and sm_100, whose code is that of sm_86 and sm_120. --all-variants has it all.
"""

import dataclasses
import re

import pytest

from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvcc import Nvcc
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.options import CUDA_SRC
from cukern.toolchain.source import BUILT_IN
from cukern.values import FLOAT32
from tests.support.variants import to_compile

NARROW = ("finish_sums", "attention_general", "bicubic_weights", "resize_across")
NARROW += ("join_groups", "split_rows", "attention_merge", "attention_segments")
NARROW += ("patchify_elements", "route", "sort_choices")
READING_MOST = ("quantize", "linear", "sample", "top_k", "shrink", "segment_mean")
# The compiler may spill a register pair by choice, to fit one more block on a multiprocessor.
SPILLED_BY_CHOICE = 8
# Between them, these have the headers and structs that a host compiler is most apt to refuse.
FOR_THE_HOST = (
    "attention",
    "attention_hopper",
    "quantize",
    "quantized_linear_hopper",
    "quantized_linear_mma",
    "quantized_linear_general",
)
FILES = sorted({kernel.source.code for kernel in BUILT_IN})

beyond_the_sample = pytest.mark.skipif(
    "not config.getoption('all_variants')", reason="needs --all-variants"
)
every_file = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


@pytest.fixture
def variants(file, pytestconfig):
    chosen = to_compile(pytestconfig.getoption("--all-variants"))
    return [variant for variant in chosen if variant.kernel.source.code == file]


def compile_for(arch, variants):
    """Each variant, with its resources and its own PTX."""
    source = variants[0].kernel.source
    program = source.read().program([variant.instance for variant in variants])
    compiled = compile_program(program, source.best_for(Arch(arch)))
    assert not compiled.warnings, "such as that each wgmma waits for the last"
    entries = dict(each.split("(", 1) for each in compiled.ptx.split(".entry ")[1:])
    symbols = [compiled.symbols[variant.instance.expression] for variant in variants]
    return [(v, s.resources, entries[s.lowered]) for v, s in zip(variants, symbols, strict=True)]


def multiplies_by_mma(variant):
    """Of Hopper's kernels only QuantizedLinear's does: for 8 tokens, and for 16 without a table."""
    if variant.kernel.name != "quantized_linear_hopper":
        return False
    has_table = variant.template["Decoder"].startswith(("Table", "Straddling"))
    return variant.template["kTokens"] <= (8 if has_table else 16)


def before_the_wait(ptx):
    """The lines that a thread can reach without passing a dependent launch's wait.

    It follows the branches, since the compiler may put a loop's end ahead of its start.
    """
    lines = [line.strip() for line in ptx.splitlines()]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    reached, pending = set(), [0]
    while pending:
        number = pending.pop()
        if number in reached or number == len(lines) or "griddepcontrol.wait" in lines[number]:
            continue
        reached.add(number)
        if branch := re.search(r"\bbra(?:\.uni)?\s+(\S+);", lines[number]):
            pending.append(labels[branch[1]])
        if not re.match(r"(bra|ret|exit|trap)\b", lines[number]):
            pending.append(number + 1)
    return "\n".join(lines[number] for number in sorted(reached))


def test_every_kernel_in_the_sources_is_declared():
    pattern = r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\("
    found = {
        (f, name) for f in CUDA_SRC.rglob("*.cu") for name in re.findall(pattern, f.read_text())
    }
    assert found == {(kernel.source.code, kernel.name) for kernel in BUILT_IN}


@every_file
def test_for_hopper(file, variants):
    for variant, resources, ptx in compile_for(90, variants):
        assert resources.stack_bytes == 0, f"{variant} spills registers"
        unaligned = any(variant.template.get(name) is False for name in ("kVectors", "kAligned"))
        narrow = variant.kernel.name in NARROW or unaligned
        if file.stem.endswith("_hopper"):
            assert "cp.async.bulk.tensor" in ptx
            assert ("mma.sync" if multiplies_by_mma(variant) else "wgmma.mma_async") in ptx
        elif file.stem == "quantized_linear_mma":
            ptx, tile_loads = re.subn(r"ld\.global\.L1::no_allocate", "", ptx)  # which may be early
            assert tile_loads
            assert re.search(r"cp\.async\.cg.*mma\.sync", ptx, re.DOTALL)
        elif variant.kernel.name == "patchify":
            assert re.search(r"st\.global\.v[24]", ptx)
        elif variant.kernel.name == "prefetch":
            assert re.findall(r"(\w+)\.global", ptx) == ["to", "prefetch"], "it may only prefetch"
        elif file.stem not in ("restride", "probes", "tiles") and not narrow:
            reads_most = file.stem.startswith(READING_MOST)
            narrows = variant.template.get("Out", FLOAT32) != FLOAT32 == variant.template.get("T")
            wide = "(ld|st)" if narrows else "ld" if reads_most else "st"
            assert re.search(rf"{wide}\.global\.(v4|v2\.[buf]64)", ptx), "no 16-byte access"
        if variant.kernel.overlaps:
            assert "griddepcontrol.wait" in ptx
            early = re.search(r"\b(ld|st)\.global|cp\.async\.cg", before_the_wait(ptx))
            assert not early, f"{variant} may touch memory before the last kernel has ended"
            assert "ld.global.nc" not in ptx, "such a load may move above the wait"


@every_file
@pytest.mark.parametrize(
    "arch", [86, 120, *(pytest.param(n, marks=beyond_the_sample) for n in (80, 100))]
)
def test_for_other_gpus(variants, arch):
    for variant, resources, ptx in compile_for(arch, variants):
        assert ("griddepcontrol" in ptx) == (variant.kernel.overlaps and arch >= 90)
        if arch in (86, 120):
            assert resources.stack_bytes <= SPILLED_BY_CHOICE, f"{variant} spills registers"


def test_for_the_oldest_gpu(ptx_only):
    for name in ptx_only:
        assert "griddepcontrol" not in ptx_only.select(name, "sm_75").path.read_text(), name


@pytest.fixture(scope="module")
def nvcc():
    return Nvcc()


@pytest.mark.nvcc
@pytest.mark.parametrize(
    "file",
    [
        pytest.param(f, id=f.stem, marks=[beyond_the_sample] * (f.stem not in FOR_THE_HOST))
        for f in FILES
    ],
)
def test_the_sources_pass_the_host_compiler_too(nvcc, variants, pytestconfig):
    """It sees some of the device code, such as member initialisers, and NVRTC has no such pass."""
    if not pytestconfig.getoption("--all-variants"):
        variants = [*{variant.kernel.name: variant for variant in variants}.values()]
    instances = tuple(variant.instance for variant in variants)
    source = dataclasses.replace(variants[0].kernel.source, instances=instances)
    code, warnings = nvcc.compile_object(source.read(), [Arch(75, ptx=True)])
    assert not warnings
    assert all(variant.kernel.name.encode() in code for variant in variants)
