import numpy as np

from cukern.quantized import QuantizedArray
from cukern.quantized.formats import absmax_format


@np.errstate(all="ignore")
def quantize(
    x: np.ndarray, format: str = "nf4", *, block_size: int = 64, nested: bool = False
) -> QuantizedArray:
    """For each element, the code nearest to its share of its block's largest magnitude."""
    encoder = absmax_format("format", format)
    spec = encoder.spec(x.shape, int(block_size), nested)
    return QuantizedArray.assemble(spec, x.dtype, encoder.encode(x, spec))
