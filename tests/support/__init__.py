"""What the tests share besides cukern.testing."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_equal
from safetensors import deserialize

import cukern
from cukern import testing
from cukern.devices import download, upload
from cukern.quantized import parts_of
from cukern.quantized.formats import ABSMAX, OWN
from cukern.testing import Guarded, assert_close
from cukern.testing.layouts import WRITABLE

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"

BITS = {format.name: format.bits for format in ABSMAX}
KINDS = [(f.name, nested) for f in ABSMAX for nested in (False, True) if not (nested and f.per_row)]
READ_ONLY = [format.name for format in OWN if format not in ABSMAX]

dtypes = testing.dtypes()
seeds = st.integers(0, 2**32 - 1)
layouts = st.just("dense") | st.sampled_from(WRITABLE)
widths = st.one_of(
    st.integers(1, 80),
    st.builds(lambda p, d: 2**p + d, st.integers(5, 15), st.sampled_from([0, 0, -8, 8, -1, 1, 3])),
    st.integers(1, 2500).map(lambda n: 8 * n),
)


def put(xp, array):
    """A new array, complete before any stream reads it."""
    return np.array(array) if xp is np else upload(np.asarray(array), None)


get = download


def put_quantized(xp, q, layout="dense"):
    """`q` with every part in the given layout."""
    return q.with_parts({n: Guarded(xp, a, layout, guard=0).array for n, a in parts_of(q).items()})


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)


def assert_same_array(actual, expected):
    """Plain or quantized, on the host or not: the same in every byte."""
    if not isinstance(expected, cukern.QuantizedArray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_equal(*(np.frombuffer(get(each).tobytes(), np.uint8) for each in (actual, expected)))
        return
    assert repr(actual.to_host()) == repr(expected.to_host())
    for name, part in parts_of(expected).items():
        assert_same_array(actual.parts[name], part)


def stored_tensors(path):
    """What safetensors itself finds in a file or a folder: each tensor's dtype, shape and bytes."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: each for file in files for name, each in deserialize(file.read_bytes())}


def run_python(code, **options):
    """What `code` prints in a new interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def with_the_checkout():
    """The environment for a process that imports cukern from another folder."""
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": search}


def forbid_compiling():
    """From now on, this process can neither compile a kernel nor take one from CuPy's cache."""
    import cupy

    def refuse(*arguments, **options):
        raise AssertionError("something tried to compile")

    cupy.cuda.compiler._compile_module_with_cache = refuse
    cupy.cuda.compiler._NVRTCProgram = refuse
    sys.modules["cuda.bindings.nvrtc"] = None


def kernel_code(name="fill", value="1", *headers):
    includes = "".join(f'#include "{header}"\n' for header in headers)
    return f'{includes}extern "C" __global__ void {name}(int* out) {{ *out = {value}; }}\n'


class Project:
    """Sources in `src`, and their bundle in `out`."""

    def __init__(self, root):
        self.root, self.src, self.out = root, root / "src", root / "out"
        self.src.mkdir(parents=True)

    def write(self, name, text=None):
        path = self.src / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = kernel_code() if text is None else text
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def build(self, sources=None, **options):
        return cukern.build(sources or self.src, out=self.out, **{"arch": "sm_80"} | options)

    def rebuilt(self, sources=None, **options):
        """The names that a build compiles."""
        return sorted({name for name, _ in self.build(sources, **options).compiled})

    def archs(self, name):
        return [
            str(each.arch) for each in cukern.Bundle(self.out).manifest().kernels[name].artifacts
        ]

    def ptx(self, name):
        """From the fallback, which any later GPU would take."""
        return cukern.Bundle(self.out).select(name, "99.0").path.read_text()

    def contents(self):
        return {path.name: path.read_bytes() for path in self.out.iterdir() if path.is_file()}

    def script(self, name, body):
        path = self.root.parent.parent / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path
