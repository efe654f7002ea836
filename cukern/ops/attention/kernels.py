"""The declarations of the kernels in cuda_src/attention."""

from typing import Any

from cukern.runtime.declaration import Declaration, built_in, combinations
from cukern.runtime.team import WARP
from cukern.values import BFLOAT16, FLOAT16, FLOATS, DType

MAX_WIDTH = 512
TENSOR_CORE_TYPES = (BFLOAT16, FLOAT16)

# The widths of a key and a value that each kernel is built for. It pads narrower ones with zeros.
DECODE_WIDTHS = [(64, 64), (128, 128), (192, 128), (256, 256)]
PREFILL_WIDTHS = sorted([*DECODE_WIDTHS, (96, 96)])
FFMA_WIDTHS = (64, 128, 256)
GENERAL_COLUMNS = (4, MAX_WIDTH // WARP)

_CALL = "Problem problem; Arrays<T> arrays"


def _declare(name: str, parameters: str, variants: Any = ({},), **more: Any) -> Declaration:
    return built_in(f"attention/{name}.cu", name, parameters, variants, **more)


def _for_tensor_cores(
    name: str, parameters: str, widths: list[tuple[int, int]], **more: Any
) -> dict[DType, Declaration]:
    """A part for each dtype, so that a build compiles them side by side."""

    def part(dtype: DType) -> Declaration:
        variants = [
            {"T": dtype, "kWidth": width, "kValueWidth": value_width, "kExtended": extended}
            for width, value_width in widths
            for extended in (False, True)
        ]
        return _declare(name, parameters, variants, part=dtype.name, **more)

    return {dtype: part(dtype) for dtype in TENSOR_CORE_TYPES}


DECODE = _for_tensor_cores(
    "attention",
    "SmallDivisor blocks; int lookahead; Arrays<T> arrays; Problem problem",
    DECODE_WIDTHS,
)
PROMPT = _for_tensor_cores("attention_prompt", _CALL, PREFILL_WIDTHS, superseded=True)
HOPPER = _for_tensor_cores(
    "attention_hopper",
    f"TensorMap k, v; {_CALL}; bool has_maps; int most_claimed",
    PREFILL_WIDTHS,
    specialized=True,
    optional=("k", "v"),
)
FFMA = _declare(
    "attention_ffma", f"{_CALL}; bool dense", combinations(T=FLOATS, kWidth=FFMA_WIDTHS)
)
GENERAL = _declare(
    "attention_general",
    _CALL,
    combinations(T=FLOATS, kColumns=GENERAL_COLUMNS, kExtended=(False, True)),
)
MERGE = _declare("attention_merge", f"{_CALL}; int items", combinations(T=FLOATS))
SEGMENTS = _declare("attention_segments", "Indexes starts; int slots; Segments segments")
