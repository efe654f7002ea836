from collections.abc import Sequence

import numpy as np

from cukern.quantized import QuantizedArray


@np.errstate(all="ignore")
def join_rows(arrays: Sequence[QuantizedArray]) -> QuantizedArray:
    """The rows of all the arrays: the same codes, with the same scales."""
    format = arrays[0].spec.format
    spec = format.joined_spec(arrays)
    return QuantizedArray.assemble(spec, arrays[0].dtype, format.join(arrays, spec))
