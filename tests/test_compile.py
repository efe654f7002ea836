"""Every kernel of cukern's own, through NVRTC. This needs no GPU, and computes nothing."""

import re

import pytest

from cukern.toolchain.architectures import Arch
from cukern.toolchain.nvrtc import compile_program
from cukern.toolchain.options import CUDA_SRC
from cukern.toolchain.source import BUILT_IN

VARIANTS = [variant for kernel in BUILT_IN for variant in kernel.variants]
NARROW = ("add_bias", "attention_general", "bicubic_weights", "resize_across", "patchify_elements")


def test_every_kernel_in_the_sources_is_declared():
    pattern = r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\("
    found = {
        (f, name) for f in CUDA_SRC.glob("*.cu") for name in re.findall(pattern, f.read_text())
    }
    assert found == {(kernel.source.code, kernel.name) for kernel in BUILT_IN}


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_each_variant_for_hopper(variant):
    compiled = compile_program(variant.program(), variant.kernel.source.best_for(Arch(90)))
    assert not compiled.warnings, "such as that each wgmma waits for the last"
    assert compiled.symbols[variant.instance.expression].resources.stack_bytes == 0, (
        "registers spill"
    )
    stem = variant.kernel.source.code.stem
    unaligned = any(variant.template.get(name) is False for name in ("kVectors", "kAligned"))
    narrow = variant.kernel.name in NARROW or unaligned
    if stem in ("quantized_linear", "attention_hopper"):
        assert "wgmma.mma_async" in compiled.ptx
    elif variant.kernel.name == "patchify":
        assert re.search(r"st\.global\.v[24]", compiled.ptx)
    elif stem not in ("restride", "probes", "tiles") and not narrow:
        wide = "ld" if stem.startswith(("quantize", "linear")) else "st"  # most of its bytes
        assert re.search(rf"{wide}\.global\.(v4|v2\.[buf]64)", compiled.ptx), "no 16-byte access"
    if variant.kernel.overlaps:
        before, wait, _ = compiled.ptx.partition("griddepcontrol.wait")
        assert wait
        assert not re.search(r"\b(ld|st)\.global|cp\.async\.cg", before)
        assert "ld.global.nc" not in compiled.ptx, "such a load may move above the wait"


@pytest.mark.parametrize("arch", [75, 80, 100, 120])
@pytest.mark.parametrize("kernel", BUILT_IN, ids=lambda kernel: kernel.name)
def test_each_kernel_for_other_gpus(kernel, arch):
    variants = kernel.variants
    for variant in {variants[0], variants[len(variants) // 2], variants[-1]}:
        compiled = compile_program(variant.program(), Arch(arch))
        assert not compiled.warnings
        assert ("griddepcontrol" in compiled.ptx) == (kernel.overlaps and arch >= 90)
