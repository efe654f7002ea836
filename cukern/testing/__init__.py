"""Property tests and timing for GPU kernels: docs/testing.md is the guide.

Each name is imported on first use. Only `check` and the strategies need Hypothesis.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cukern.errors import CheckFailure, import_extra

_HOMES = {
    "checks": ("check_case",),
    "compare": ("assert_close", "same_bits", "ulps"),
    "guarded": ("Guarded",),
    "samples": ("Output", "QuantizedSample", "Sample"),
    "search": ("check",),
    "strategies": ("arrays", "dtypes", "outputs", "quantized", "shapes", "sizes"),
    "timing": ("Speed", "measure"),
}

if TYPE_CHECKING:
    from cukern.testing.checks import check_case
    from cukern.testing.compare import assert_close, same_bits, ulps
    from cukern.testing.guarded import Guarded
    from cukern.testing.samples import Output, QuantizedSample, Sample
    from cukern.testing.search import check
    from cukern.testing.strategies import arrays, dtypes, outputs, quantized, shapes, sizes
    from cukern.testing.timing import Speed, measure
else:

    def __getattr__(name: str) -> Any:
        for module in (module for module, names in _HOMES.items() if name in names):
            if module in ("search", "strategies"):
                import_extra("hypothesis")
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "CheckFailure",
    "Guarded",
    "Output",
    "QuantizedSample",
    "Sample",
    "Speed",
    "arrays",
    "assert_close",
    "check",
    "check_case",
    "dtypes",
    "measure",
    "outputs",
    "quantized",
    "same_bits",
    "shapes",
    "sizes",
    "ulps",
]
