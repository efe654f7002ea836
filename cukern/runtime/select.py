"""A team that scans its row: the host's side of cuda_src/common/select.cuh."""

from typing import Any

from cukern.errors import wrong_value
from cukern.geometry import ceil_div
from cukern.runtime.layout import Layout, Rows, per_vector
from cukern.runtime.target import Target
from cukern.runtime.team import MAX_THREADS, WARP, Team
from cukern.runtime.team_rows import require_rows

_MAX_COLUMNS = 2**30  # so that a column and a step beyond it fit an int
_VECTORS_EACH = 4


def require_scannable(name: str, layout: Layout) -> None:
    require_rows(name, layout)
    if layout.shape[-1] > _MAX_COLUMNS:
        raise wrong_value(name, f"at most {_MAX_COLUMNS} columns", f"shape {layout.shape}")


def geometry(target: Target, rows: Rows, most_threads: int | None = None) -> dict[str, Any]:
    """The grid, block and cluster, with one team in a block."""
    threads = ceil_div(rows.columns, _VECTORS_EACH * per_vector(rows.dtype))
    most_threads = most_threads or MAX_THREADS * target.cluster_blocks
    team = Team.of(max(min(threads, most_threads), WARP), target)
    return {"grid": (rows.count, team.blocks), "block": team.threads, "cluster": (1, team.blocks)}
