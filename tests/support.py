"""Arrays in awkward layouts, inside poisoned buffers."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_equal
from safetensors import deserialize

import cukern
from cukern.devices import download, upload
from cukern.quantized import parts_of
from cukern.tables import BITS
from cukern.testing.compare import same_bits
from cukern.values import FLOATS

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
POISON = 0xFF  # a NaN in every float dtype
GUARD = 64

KINDS = [(f, nested) for f in BITS for nested in (False, True) if not (nested and f == "int8")]

dtypes = st.sampled_from(FLOATS)
seeds = st.integers(0, 2**32 - 1)


def _padded(shape, axis, extra):
    """The strides of a slice of an array that is longer by `extra` along `axis`."""
    whole = list(shape)
    if len(shape) >= -axis:
        whole[axis] += extra
    return [int(np.prod(whole[i + 1 :], dtype=np.int64)) for i in range(len(shape))]


def _dense(shape):
    return _padded(shape, -1, 0)


def _flipped(shape, axis):
    return [-s if i == axis % len(shape) else s for i, s in enumerate(_dense(shape))]


# Each gives the strides for a shape, in elements.
STRIDES = {
    "dense": _dense,
    "offset": _dense,  # buf[1:]
    "odd_byte": _dense,
    "padded_rows": lambda shape: _padded(shape, -1, 8),
    "odd_rows": lambda shape: _padded(shape, -1, 3),
    "heads": lambda shape: _padded(shape, -2, 2),  # one part of a fused QKV
    "spaced": lambda shape: [s + 8 * (i == 0) for i, s in enumerate(_dense(shape))],
    "reversed_rows": lambda shape: _flipped(shape, 0),
    "reversed_columns": lambda shape: _flipped(shape, -1),
    "transposed": lambda shape: _dense(shape[::-1])[::-1],
    "every_other": lambda shape: [2 * s for s in _dense(shape)],
    "sliced_throughout": lambda shape: _dense([n + 1 for n in shape]),
}
layouts = st.one_of(st.just("dense"), st.sampled_from(list(STRIDES)))


class Placed:
    """`values` as a NumPy or CuPy array in the given layout, with poison all around them.

    With `guard=0` the array touches both ends of its allocation, for compute-sanitizer to watch.
    """

    def __init__(self, xp, values, layout="dense", guard=GUARD):
        item = values.dtype.itemsize
        strides = tuple(item * s for s in STRIDES[layout](values.shape))
        reaches = [max(n - 1, 0) * s for n, s in zip(values.shape, strides, strict=True)]
        start = guard + {"offset": item, "odd_byte": 1}.get(layout, 0)
        start -= sum(r for r in reaches if r < 0)
        size = start + sum(r for r in reaches if r > 0) + item + guard
        self._view = lambda b: np.ndarray(values.shape, values.dtype, b, start, strides)
        self._before = np.full(size, POISON, np.uint8)
        self._view(self._before)[...] = values
        self._buffer = put(xp, self._before)
        if xp is np:
            self.array = self._view(self._buffer)
        else:
            self.array = xp.ndarray(values.shape, values.dtype, self._buffer.data + start, strides)

    @classmethod
    def poisoned(cls, xp, like, layout="dense"):
        poison = np.full(like.nbytes, POISON, np.uint8).view(like.dtype).reshape(like.shape)
        return cls(xp, poison, layout)

    def read(self):
        """The values now, after checking that no byte around them has changed."""
        now = get(self._buffer).copy()
        values = self._view(now).copy()
        self._view(now)[...] = self._view(self._before)
        assert np.array_equal(now, self._before), "bytes outside the array changed"
        return values

    def assert_unchanged(self):
        assert np.array_equal(get(self._buffer), self._before)


def put(xp, array):
    """A new array, complete before any stream reads it."""
    return np.array(array) if xp is np else upload(np.asarray(array), None)


get = download


def put_quantized(xp, q, layout="dense"):
    """`q` with every part in the given layout."""
    return dataclasses.replace(
        q, **{name: Placed(xp, part, layout, guard=0).array for name, part in parts_of(q).items()}
    )


def random_bits(shape, dtype, seed):
    """Every kind of float: subnormals, infinities and NaNs too."""
    size = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def assert_same_bits(actual, expected):
    actual, expected = get(actual), get(expected)
    assert same_bits(actual, expected), f"expected {expected!r}, got {actual!r}"


def assert_same_array(actual, expected):
    """Plain or quantized, on the host or not: the same in every byte."""
    if not isinstance(expected, cukern.QuantizedArray):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert_equal(*(np.frombuffer(get(each).tobytes(), np.uint8) for each in (actual, expected)))
        return
    assert repr(actual.to_host()) == repr(expected.to_host())
    for name, part in parts_of(expected).items():
        assert_same_array(getattr(actual, name), part)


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
