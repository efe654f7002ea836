from collections.abc import Sequence

import numpy as np

from cukern.quantized import QuantizedArray
from cukern.quantized.formats import absmax_format


@np.errstate(all="ignore")
def join_rows(arrays: Sequence[QuantizedArray]) -> QuantizedArray:
    """The rows of all the arrays: the same codes, and their scales in float32."""
    format = absmax_format("format", arrays[0].format)
    spec = format.joined_spec(arrays)
    return QuantizedArray.assemble(spec, arrays[0].dtype, format.join(arrays, spec))
