"""For the tests of cukern.torch. Importing this skips them if PyTorch is missing."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
ours = pytest.importorskip("cukern.torch")

BACKENDS = {"cpu": "aot_eager", "cuda": "inductor"}
"""Inductor would need a C++ compiler for the CPU, and seconds for each graph."""


def tensor(array, device):
    bits = np.array(array).view(f"i{array.dtype.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name)).to(device)


def array_of(tensor):
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(str(tensor.dtype).removeprefix("torch."))


def compiled(function, device, **options):
    return torch.compile(function, fullgraph=True, backend=BACKENDS[device], **options)


def assert_same_tensors(actual, expected):
    """Of any nesting. Whatever is not a tensor must be equal."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert array_of(actual).tobytes() == array_of(expected).tobytes()
    elif isinstance(expected, ours.QuantizedTensor):
        assert_same_tensors(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same_tensors([actual[name] for name in expected], list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_tensors(*pair)
    else:
        assert actual == expected
