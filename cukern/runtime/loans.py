"""Arrays that came by DLPack, kept until the kernels that use them have finished.

Their owners know nothing of cukern's stream, and would reuse a temporary's memory at once.
"""

import collections
import contextlib
from typing import Any, NamedTuple

from cukern.values import Array

MOST_BYTES = 2 * 2**30
"""With more than this on loan, a call waits for the GPU rather than keep more dead temporaries."""
_FEWEST = 2  # loans that are never waited for, so that the GPU does not run out of work


class Loan(NamedTuple):
    finished: Any
    """The event after its kernels."""
    arrays: list[Array]
    start: int
    end: int
    """With `start`, the loan's range in a running count of the bytes on loan."""


pending: collections.deque[Loan] = collections.deque()


def add(finished: Any, arrays: list[Array]) -> None:
    start = 0
    with contextlib.suppress(IndexError):
        start = pending[-1].end
    pending.append(loan := Loan(finished, arrays, start, start + sum(a.nbytes for a in arrays)))
    with contextlib.suppress(IndexError):  # another thread has taken the loan
        while len(pending) > _FEWEST and loan.end - (oldest := pending[0]).start > MOST_BYTES:
            oldest.finished.synchronize()
            _drop_finished()


def release(stream: Any) -> None:
    """Lets go of the arrays whose kernels have finished. `stream` is the current one."""
    if not stream.is_capturing():  # asking about an event can invalidate a capture
        _drop_finished()


def _drop_finished() -> None:
    with contextlib.suppress(IndexError, ValueError):  # another thread has taken the loan
        while pending and (oldest := pending[0]).finished.done:
            pending.remove(oldest)
