"""The errors that cukern raises."""

import importlib
from typing import Any

INSTALL_CURE = (
    "In cukern's source folder, run: pip install '.[cuda13]' (or '.[cuda12]' for a CUDA 12 driver)"
)
_OTHER_CURES = {
    module: f"In cukern's source folder, run: pip install '.[{extra}]'"
    for module, extra in (
        ("cloudpickle", "test"),
        ("hypothesis", "test"),
        ("matplotlib.figure", "notebooks"),
        ("distributed", "dask"),
        ("huggingface_hub", "hub"),
        ("torch", "torch"),
    )
}
CACHE_CURE = "Set CUPY_CACHE_DIR to a folder that you may write to"


class CukernError(Exception):
    """The base of every error that cukern raises."""


class ArgumentValueError(CukernError, ValueError):
    """An argument has the wrong size, value or place in memory."""


class ArgumentTypeError(CukernError, TypeError):
    """An argument has the wrong type or dtype."""


class ArgumentIndexError(ArgumentValueError, IndexError):
    """An index is out of range, or of a kind that the array cannot give."""


class CheckpointError(CukernError, ValueError):
    """A checkpoint cannot be read, written or converted."""


class CompileError(CukernError, RuntimeError):
    """The compiler refused a kernel."""


class BuildError(CukernError, RuntimeError):
    """A build cannot find its compiler, or cannot write its results."""


class BundleError(CukernError, ValueError):
    """A bundle is damaged, was built from other sources, or has nothing for this GPU."""


class DeviceError(CukernError, RuntimeError):
    """There is no usable GPU, or the driver refused a launch."""


class DeviceMemoryError(DeviceError, MemoryError):
    """The driver or cuBLAS found no room on the GPU."""


class KernelFault(CukernError, RuntimeError):
    """A kernel did something in the emulator that is an error, or is undefined, on a GPU."""

    fault = "crash"
    """What `cukern.testing` calls it."""


class TuningError(CukernError, RuntimeError):
    """No choice works, a size has not been tuned, or saved results are damaged or stale."""


class MissingDependencyError(CukernError, ImportError):
    """A package from one of the extras is not installed."""


class CheckFailure(CukernError, AssertionError):
    """`cukern.testing` found a fault. docs/testing.md lists the kinds that `fault` names."""

    fault = ""
    snippet = ""
    """Code that reproduces it, if `check` found it."""


def wrong_value(name: str, expected: object, actual: object) -> ArgumentValueError:
    return ArgumentValueError(f"{name}: expected {expected}, got {actual}")


def wrong_type(name: str, expected: object, actual: object) -> ArgumentTypeError:
    return ArgumentTypeError(f"{name}: expected {expected}, got {actual}")


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def import_extra(module: str) -> Any:
    """Import a module that comes with one of the extras, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        cure = _OTHER_CURES.get(module, INSTALL_CURE)
        raise MissingDependencyError(
            f"this needs {module}, which did not import ({error}). {cure}"
        ) from error
    except OSError as error:  # CuPy makes its cache's folder as it is imported
        raise MissingDependencyError(f"{module} did not import ({error}). {CACHE_CURE}") from error
