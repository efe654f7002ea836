"""The formats, by name. Each family of them has a file here, and a header in cuda_src/formats."""

from cukern.quantized.formats import gguf
from cukern.quantized.formats.absmax import Absmax
from cukern.quantized.formats.codebook import DYNAMIC8, FP4, NF4
from cukern.quantized.formats.format import Format
from cukern.quantized.formats.int8 import ROWWISE_INT8
from cukern.quantized.formats.integers import INT4_GROUPED, INT8_GROUPED
from cukern.quantized.formats.minifloats import FP8, MXFP4, NVFP4
from cukern.values import one_of

ABSMAX = (NF4, FP4, DYNAMIC8, ROWWISE_INT8)
"""Those that `quantize` makes."""
OWN = (*ABSMAX, INT4_GROUPED, INT8_GROUPED, FP8, MXFP4, NVFP4, *gguf.TYPES.values())
"""Those whose kernels a bundle of cukern's has."""
FORMATS: dict[str, Format] = {each.name: each for each in OWN}
"""Adding a format here registers it."""


def known_format(name: str, value: object) -> Format:
    return FORMATS[one_of(name, value, FORMATS)]


def absmax_format(name: str, value: object) -> Absmax:
    family = {n: each for n, each in FORMATS.items() if isinstance(each, Absmax)}
    return family[one_of(name, value, family)]
