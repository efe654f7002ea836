"""The threads that share a row: the host's side of cuda_src/common/team.cuh."""

from typing import Any, NamedTuple

import numpy as np

from cukern.geometry import ceil_div
from cukern.runtime.target import Target
from cukern.values import DType

INDEXES = (np.dtype(np.int32), np.dtype(np.int64))

WARP = 32
MAX_THREADS = 512  # team::kMaxThreads
# A GPU starts about one block a nanosecond, too few if each moves less than 4 KB. So narrow rows
# share a block, and the blocks of a cluster are not made as small as they could be.
_THREADS_IN_A_SHARED_BLOCK = 128
_THREADS_IN_A_CLUSTERED_BLOCK = 256


class Team(NamedTuple):
    threads: int
    """In each block."""
    blocks: int

    @classmethod
    def of(cls, threads: int, target: Target) -> "Team":
        """The least team with so many threads, or else the largest."""
        if threads <= WARP:
            return cls(1 << max(threads - 1, 0).bit_length(), 1)
        blocks = 1
        if threads > MAX_THREADS:
            blocks = min(ceil_div(threads, _THREADS_IN_A_CLUSTERED_BLOCK), target.cluster_blocks)
        return cls(min(WARP * ceil_div(threads, blocks * WARP), MAX_THREADS), blocks)

    def geometry(self, rows: int) -> dict[str, Any]:
        """The grid, block and cluster that give each row such a team."""
        in_block = _THREADS_IN_A_SHARED_BLOCK // self.threads if self.threads <= WARP else 1
        return {
            "grid": (ceil_div(rows, in_block), self.blocks),
            "block": (self.threads, in_block),
            "cluster": (1, self.blocks),
        }


def index_for(columns: int) -> DType:
    """The `Index` of cuda_src/common/ragged.cuh."""
    return INDEXES[columns > 2**30]
