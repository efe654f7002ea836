"""What follows a product's sums: the host's side of cuda_src/linear/epilogue.cuh."""

from typing import NamedTuple

from cukern.ops.gated_activation import GATED_ACTIVATIONS
from cukern.runtime.layout import Rows
from cukern.runtime.structs import declare_struct

_NUMBERS = {name: n for n, name in enumerate([None, *GATED_ACTIVATIONS])}  # with_activation()

declare_struct("Adapter<T>", "const T* shrunk; const void* b; i64 b_stride; u32 rank; float scale")
declare_struct(
    "Epilogue<T>",
    """Parameters<T> bias; i64 rows; u32 activation_number;
    bool gated, gate_first, in_pairs, is_plain; Rows<T> out; Rows<const T> residual;
    Adapter<T> adapter""",
)


class Adapter(NamedTuple):
    """The second half of a LoRA. `shrunk` is x @ a.T."""

    shrunk: Rows
    b: Rows
    scale: float

    @property
    def b_stride(self) -> int:
        return self.b.stride

    @property
    def rank(self) -> int:
        return self.b.columns


class Epilogue(NamedTuple):
    out: Rows
    bias: Rows | None = None
    adapter: Adapter | None = None
    activation: str | None = None
    gated: bool = False
    gate_first: bool = False
    """Whether the weight, the bias and the adapter have all their gate rows first."""
    residual: Rows | None = None

    @property
    def rows(self) -> int:
        """Those of the weight, or of one matrix in a stack."""
        return self.out.columns * (2 if self.gated else 1)

    @property
    def activation_number(self) -> int:
        return _NUMBERS[self.activation]

    @property
    def in_pairs(self) -> bool:
        """Whether a thread's two rows give two columns, which one access can take."""
        arrays = filter(None, (self.out, self.residual))
        return not self.gated and all(each.has_aligned_runs(2) for each in arrays)

    @property
    def is_plain(self) -> bool:
        return self.in_pairs and not (self.activation or self.adapter)
