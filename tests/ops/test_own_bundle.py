"""cukern's own ops from CUKERN_BUNDLE. Each process reads it once, so these start new ones."""

import itertools
import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import cukern
from cukern.quantized import parts_of
from cukern.quantized.formats import gguf
from cukern.testing import Guarded
from cukern.testing.compare import ulps
from cukern.testing.data import random_floats, random_quantized
from cukern.toolchain.discovery import find_sources
from cukern.toolchain.options import CUDA_SRC
from cukern.toolchain.source import BUILT_IN
from cukern.values import BFLOAT16, FLOAT32, FLOATS
from tests.ops.test_plans import NOT_HOPPERS
from tests.support import ROOT, assert_same_bits, producers, put, run_python
from tests.support.experts import exact_layer, random_routing, small_tokens
from tests.support.images import CLIP, noise
from tests.support.linear import assert_exact, exact_weight, is_tiled, layer_in, whole_numbers
from tests.support.weights import TILED_KINDS

WIDEST_WITHOUT_CLUSTERS = 32768  # bytes


def results(cupy):
    """The results of calls that between them use every op, dtype and kind of kernel.

    A name ends in the bytes of a normalised row, which decide on a cluster; for other ops, in 0.
    """
    found = {}
    for dtype in FLOATS:
        for width in (1, 46, 128, 769, 4096, 4099, 8192, 20000, 131072):
            x, weight = random_floats((5, width), dtype), random_floats((width,), dtype, 1)
            for layout in ("dense", "offset", "transposed"):
                name = f"{dtype} {layout} {width * dtype.itemsize}"
                placed = Guarded(cupy, x, layout)
                found[f"rms_norm {name}"] = cukern.rms_norm(placed.array, put(cupy, weight))
                added = cukern.add_rms_norm(
                    placed.array, put(cupy, x), put(cupy, weight.astype(FLOAT32))
                )
                found[f"add_rms_norm {name}"] = added[0]
                bias = put(cupy, np.full_like(weight, 8))  # far from zero, an error is few ulps
                found[f"layer_norm {name}"] = cukern.layer_norm(placed.array, None, bias)
                found[f"softmax {name}"] = cukern.softmax(placed.array)
        patches = put(cupy, random_floats((9, 3, 2, 14, 14), dtype))
        found |= {
            f"patches {dtype} {to} 0": cukern.patch_layout(patches, dtype=to) for to in FLOATS
        }
        for size, side in [((40, 60), 5), ((56, 84), 14), ((20, 60), 2), ((28, 28), 14)]:
            options = {"patch_size": side, "size": size, "dtype": dtype, "pillow": "13", **CLIP}
            clip = noise(3, 40, 60, 3)
            found[f"patchify {dtype} {size} 0"] = rows = cukern.patchify(
                put(cupy, clip), **options
            )[0]
            assert_same_bits(rows, cukern.patchify(clip, **options)[0])
        for format in ("nf4", "fp4", "dynamic8", "int8"):
            for nested in {False, format != "int8"}:
                q = random_quantized((33, 129), format, nested=nested).to_device()
                found[f"{format} {nested} {dtype} 0"] = cukern.dequantize(q, dtype=dtype)
                x = put(cupy, random_floats((33, 129), dtype))
                for part, array in parts_of(cukern.quantize(x, format, nested=nested)).items():
                    found[f"quantize {format} {nested} {dtype} {part} 0"] = array
        for format, shape in itertools.product(("nf4", "int8"), [(95, 576), (37, 203)]):
            weight, bias = exact_weight(shape, format, nested=True), whole_numbers(shape[:1])
            for tokens in (1, 20, 70):
                x = whole_numbers((tokens, shape[1]), dtype)
                y = layer_in(cupy, weight, bias)(put(cupy, x))
                assert_exact(y, weight, bias, x)
                if format != "int8":  # whose 1 / 127 each kernel rounds in its own way
                    found[f"linear {shape} {tokens} {dtype} 0"] = y
        found |= decoder_results(cupy, dtype)
    found |= format_results(cupy)
    return {name: array.get() for name, array in found.items()}


def decoder_results(cupy, dtype):
    """Sums have another order in older code, so those here are exact."""
    x, tables = put(cupy, random_floats((2, 9, 3, 64), dtype)), random_floats((2, 9, 32), dtype)
    q = random_quantized((33, 129), "nf4", nested=True).to_device()
    found = {
        "rotary": cukern.rotary(x, *put(cupy, tables), put(cupy, np.arange(9))),
        "gated": cukern.gated_activation(x[0], x[1]),
        "activated": cukern.activate(x, "gelu"),
        "embedded": cukern.embedding(q, put(cupy, np.arange(9)), dtype=dtype),
        "top_k": cukern.top_k(x, 5)[1],
        "routed": cukern.route(x, 5)[1],
        "sampled": cukern.sample(x[0, 0], put(cupy, np.arange(3)), top_k=20, top_p=0.9),
        "joined": cukern.dequantize(cukern.join_rows([q, q])),
    }
    weight = put(cupy, whole_numbers((40, 200), dtype))
    found |= {f"linear {n}": cukern.linear(weight[:n], weight, weight[0, :40]) for n in (3, 12, 20)}
    lora = cukern.LoRA(weight[:4], weight[:, :4])
    found["linear fused"] = cukern.linear(weight[:20], weight, lora=lora, activation="relu")
    for kind, tokens in itertools.product(("plain", "int4", "untiled"), (1, 300)):
        layer, _ = exact_layer(cupy, kind, (5, 128, 128), dtype)
        arrays = small_tokens((tokens, 128), dtype), *random_routing(tokens, 2, 5)
        found[f"experts {kind} {tokens}"] = layer(*(put(cupy, each) for each in arrays))
    for tokens, width in itertools.product((1, 600), (64, 256)):
        v = put(cupy, whole_numbers((1, 16384 if tokens == 1 else 256, 1, width), dtype))
        zeros = put(cupy, np.zeros((1, tokens, 4, width), dtype))
        found[f"attention {tokens} {width}"] = cukern.attention(zeros, v, v, causal=False)
        options = {"softcap": 1, "starts": put(cupy, np.array([0, 128, 256])), "causal": False}
        found[f"attention packed {tokens} {width}"] = cukern.attention(zeros, v, v, **options)
    return {f"{name} {dtype} 0": array for name, array in found.items()}


def format_results(cupy):
    """Each scheme's layer, repacked as it loads, and each GGUF type.

    The matmul's input is one-hot, so its bits do not depend on the order of accumulation.
    """
    weights = {f.name: random_quantized((5, 256), f.name).to_device() for f in gguf.TYPES.values()}
    for case, make in producers.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            q = cukern.load_checkpoint(make().write(Path(folder)), device="cuda")[producers.WEIGHT]
        weights[case] = q if len(q.shape) == 2 else q[1]
    found = {}
    for name, q in weights.items():
        found[f"{name} joined 0"] = cukern.dequantize(cukern.join_rows([q, q]))
        one_hot = put(cupy, np.eye(3, q.shape[1], dtype=FLOAT32))
        found[f"{name} linear 0"] = cukern.QuantizedLinear(q)(one_hot)
    for name in ("gptq-shuffled", "q4_k"):  # those above are too small for tiles
        layer = cukern.QuantizedLinear(TILED_KINDS[name].exact((64, 1024)).to_device())
        assert is_tiled(layer)
        found[f"{name} tiled 0"] = layer(put(cupy, np.eye(3, 1024, dtype=BFLOAT16)))
    return found


def with_bundle(path, code):
    return run_python(code, env=os.environ | {"CUKERN_BUNDLE": str(path)})


def test_a_build_takes_every_variant_by_default():
    _, named = find_sources(BUILT_IN, (), ())
    taken = {instance for source in named.values() for instance in source.instances}
    assert taken == {variant.instance for kernel in BUILT_IN for variant in kernel.variants}


def test_a_build_for_hopper_leaves_the_kernels_that_it_never_runs_empty(tmp_path):
    """They have its usual code in a process that compiles for itself, as the tests' do."""
    superseded = [kernel for kernel in BUILT_IN if kernel.source.superseded]
    assert {kernel.name for kernel in superseded} == NOT_HOPPERS
    sample = {kernel.name: kernel for kernel in superseded}.values()
    bundle = cukern.build([*sample], out=tmp_path, arch="sm_90", ptx="none").bundle
    for name in bundle:
        symbols = bundle.select(name, "sm_90").symbols.values()
        assert max(each.resources.registers for each in symbols) <= 8


def test_every_file_is_built(ptx_only, bundled_variants):
    files = {each.source for each in ptx_only.manifest().kernels.values()}
    assert files == {path.name for path in CUDA_SRC.rglob("*.cu")}
    assert {"rms_norm", "quantized_linear_mma_int4", "quantized_linear_mma_fp8"} < {*ptx_only}
    built = {symbol for name in ptx_only for symbol in ptx_only.select(name, "sm_75").symbols}
    assert {variant.instance.expression for variant in bundled_variants} <= built


def test_a_pattern_picks_their_files_by_name_and_not_by_folder():
    _, named = find_sources(BUILT_IN, ["attention", "linear", "patchify"], ())
    left_out = {*CUDA_SRC.rglob("*.cu")} - {source.code for source in named.values()}
    assert {path.stem for path in left_out} == {"attention", "linear", "patchify"}


def find_all_but(names=()):
    """Code that looks for each kernel in CUKERN_BUNDLE, and prints the errors."""
    return f"""
import cukern
from cukern.runtime.loader import find_in_bundle
from cukern.toolchain.source import BUILT_IN
for kernel in (each for each in BUILT_IN if each.name not in {names!r}):
    try:
        find_in_bundle(kernel)
    except cukern.CukernError as error:
        print(error)
"""


def test_a_bundle_from_other_sources_is_refused_by_name(ptx_only, bundled_variants, tmp_path):
    for folder in ("cukern", "cuda_src"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    sampled = {each.name for each in BUILT_IN if not {*each.variants} <= {*bundled_variants}}
    elsewhere = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{find_all_but(sampled)}"
    assert with_bundle(ptx_only.path, elsewhere) == ""
    with (tmp_path / "cuda_src" / "formats" / "codebook_encoder.cuh").open("a") as header:
        header.write("// edited\n")
    (message,) = set(with_bundle(ptx_only.path, elsewhere).splitlines())
    assert message.startswith(f"CUKERN_BUNDLE is {ptx_only.path}: ")
    assert "built from another quantize.cu" in message


def test_a_bundle_of_something_else_is_refused(project):
    project.write("k.cu")
    assert "does not have rms_norm.cu" in with_bundle(project.build().bundle.path, find_all_but())
    assert "there is no manifest.json" in with_bundle(project.src, find_all_but())


def from_bundle(bundle, tmp_path):
    saved = tmp_path / "results.pickle"
    code = f"""
import cupy, pickle
from tests.support import forbid_compiling
from tests.ops.test_own_bundle import results
forbid_compiling()
pickle.dump(results(cupy), open({str(saved)!r}, "wb"))
"""
    with_bundle(bundle.path, code)
    return pickle.loads(saved.read_bytes())


@pytest.mark.gpu
def test_a_bundle_gives_the_bits_of_the_default_route(cupy, compiler, tmp_path):
    gpu = cupy.cuda.Device().compute_capability
    bundle = cukern.build(out=tmp_path / "bundle", arch=gpu, ptx="none", compiler=compiler).bundle
    actual = from_bundle(bundle, tmp_path)
    for name, expected in results(cupy).items():
        assert_same_bits(actual[name], expected)


@pytest.mark.gpu
def test_so_does_older_ptx_but_for_rows_that_would_have_a_cluster(cupy, ptx_only, tmp_path):
    actual = from_bundle(ptx_only, tmp_path)
    for name, expected in results(cupy).items():
        if int(name.split()[-1]) <= WIDEST_WITHOUT_CLUSTERS:
            assert_same_bits(actual[name], expected)
        else:
            assert np.all(ulps(actual[name], expected) <= (4 if "float32" in name else 1)), name


@pytest.mark.gpu
def test_a_gpu_newer_than_the_compiler_runs_older_ptx(cupy):
    code = """
import cupy, cukern
from cukern.runtime import loader
loader._compiler_archs = lambda: [75]
print(cukern.rms_norm(cupy.ones((2, 131072), "bfloat16")).get().min())
"""
    assert run_python(code) == "1"


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "shared_kb"), [("sm_75", 64), ("sm_80", 163), ("sm_86", 99)])
def test_a_process_can_compile_and_plan_as_an_older_gpu(name, shared_kb):
    code = """
import cupy, cukern
from cukern.ops.rms_norm import _RMS_NORM
from cukern.runtime import loader
target, variant = loader.target_of(_RMS_NORM.kernel, 0), _RMS_NORM.kernel.variants[0]
print(target.arch, loader.load(variant, 0).ptx_version, target.block_shared_bytes // 1024)
print(cukern.rms_norm(cupy.ones((2, 131072), "bfloat16")).get().min())
"""
    printed = run_python(code, env=os.environ | {"CUKERN_AS_GPU": name})
    assert printed.split() == [name[3:], name[3:], str(shared_kb), "1"]
