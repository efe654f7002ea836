"""The team and the form for a row: the host's side of cuda_src/common/team_row.cuh."""

from collections.abc import Iterable, Mapping
from typing import Any

from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.runtime.declaration import Declaration, Launch, built_in
from cukern.runtime.layout import VECTOR_BYTES, Layout, Rows, per_vector
from cukern.runtime.target import Target
from cukern.runtime.team import INDEXES, MAX_THREADS, WARP, Team, index_for
from cukern.values import FLOATS, DType, require_dtype

_STREAMED = dict(zip(INDEXES, ("Streamed<i32>", "Streamed<i64>"), strict=True))
# Two vectors a thread has the lower latency, but keeps memory busy only where it fills its blocks.
_ROWS_OF_TWO_EACH = (1, 2, 4, 8, 16, 32, 64, 256, 384, 512)
_LEAST_ROW_OF_EIGHT_EACH = 8193  # vectors: more than eight blocks of 256 threads hold at four each
_MOST_STAGED_VECTORS = 128  # in a row
_STAGED_EACH = 8  # vectors for each thread
_MOST_STAGING_BYTES = 56 * 2**10  # for any GPU, beside the static shared memory
_STAGING_SLACK_BYTES = 48  # kStagingSlackBytes


def require_rows(name: str, layout: Layout) -> None:
    require_dtype(name, layout.dtype, *FLOATS)
    if not layout.shape or not layout.shape[-1]:
        raise wrong_value(name, "at least one column", f"shape {layout.shape}")


class RowKernel:
    """A kernel whose last template parameter is the `Form` of a TeamRow.

    It takes the Rows `x` and `out`, and may take `residual` and `summed`. `held` lists the numbers
    of vectors that a thread has the registers to hold. `streamed` is how many it takes of a wide
    row that is not whole vectors. More of them save instructions. But they also put more rows on
    the GPU at once, and some of those then leave L2 before their last pass.
    """

    def __init__(
        self,
        file: str,
        name: str,
        parameters: str,
        choices: Iterable[Mapping[str, Any]],
        held: tuple[int, ...] = (2, 4),
        streamed: int = 3,
        **more: Any,
    ) -> None:
        self._held, self._streamed = held, streamed
        forms = [*(f"Held<{count}>" for count in held), *_STREAMED.values(), "Staged"]
        variants = [{**choice, "Form": form} for choice in choices for form in forms]
        self.declaration: Declaration = built_in(file, name, parameters, variants, **more)

    def launch(self, target: Target, choice: Mapping[str, Any], /, **arguments: Any) -> Launch:
        x = arguments["x"]
        team, each = self._team(target, x.columns, x.dtype)
        geometry, shared_bytes = team.geometry(x.count), 0
        aligned = all(rows.aligned for rows in arguments.values() if isinstance(rows, Rows))
        if aligned and each in self._held:
            # Formatting `each` itself would pin a traced plan to one width.
            form = next(f"Held<{count}>" for count in self._held if count == each)
        elif 0 < (needed := _staging_bytes(geometry["block"], arguments)) <= _MOST_STAGING_BYTES:
            form, shared_bytes = "Staged", needed
        else:
            form = _STREAMED[index_for(x.columns)]
        variant = self.declaration.variant(**choice, Form=form)
        return variant.launch(**geometry, shared_bytes=shared_bytes, **arguments)

    def _team(self, target: Target, columns: int, dtype: DType) -> tuple[Team, int]:
        """The team for a row, and the vectors for each of its threads.

        Nothing but these arguments may decide them, since they decide the bits.
        """
        vectors = ceil_div(columns, per_vector(dtype))
        if columns % per_vector(dtype):  # never held, so any number will do
            each = _STAGED_EACH if vectors <= _MOST_STAGED_VECTORS else self._streamed
            each = max(each, 4) if vectors > each * MAX_THREADS else each  # for a smaller cluster
        elif vectors >= _LEAST_ROW_OF_EIGHT_EACH and 8 in self._held:
            each = 8
        else:
            each = 2 if vectors in _ROWS_OF_TWO_EACH and 2 in self._held else 4
        team = Team.of(ceil_div(vectors, each), target)
        return team, max(each, ceil_div(vectors, team.threads * team.blocks))


def _staging_bytes(block: tuple[int, int], arguments: Mapping[str, Rows | None]) -> int:
    """The dynamic shared memory for the Staged form, or 0 if that cannot take these rows."""
    moved = [rows for name in ("x", "out", "residual", "summed") if (rows := arguments.get(name))]
    x, (threads, teams) = moved[0], block
    narrow = threads <= WARP and x.columns <= _MOST_STAGED_VECTORS * per_vector(x.dtype)
    if not narrow or not all(rows.dense for rows in moved):
        return 0
    in_warp = WARP // threads * x.columns * max(rows.dtype.itemsize for rows in moved)
    buffers = (3 if arguments.get("residual") else 2) * threads * teams // WARP
    return buffers * (in_warp + -in_warp % VECTOR_BYTES + _STAGING_SLACK_BYTES)
