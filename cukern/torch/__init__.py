"""cukern's ops and its quantized layer for PyTorch. See docs/torch.md.

Only this package imports PyTorch. It has every op of `cukern`, under the same name.
"""

import inspect
from typing import TYPE_CHECKING, Any

import cukern
from cukern.errors import import_extra

import_extra("torch")

from cukern.torch import ops  # noqa: E402
from cukern.torch.layer import Linear  # noqa: E402
from cukern.torch.quantized import QuantizedTensor  # noqa: E402
from cukern.torch.replace import Report, replace_linears  # noqa: E402

__all__ = ["Linear", "QuantizedTensor", "Report", "replace_linears"]

for _name in cukern.__all__:
    _function = getattr(cukern, _name)
    if inspect.isfunction(_function) and _function.__module__.startswith("cukern.ops."):
        globals()[_name] = ops.for_tensors(_function)
        __all__ += [_name]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
