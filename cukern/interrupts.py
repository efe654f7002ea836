"""Cleaning up when Ctrl-C, or Jupyter's stop button, may raise at any bytecode."""

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def with_cleanup(work: Callable[[], _T], cleanup: Callable[[], object]) -> _T:
    """The result of `work`. However that ends, `cleanup` has run to its end when this returns.

    An interrupt can land in a `finally` or an `__exit__` and cut it short; a generator's then runs
    whenever it is collected. Here `cleanup` starts again instead. So it must be safe to repeat, and
    to run when `work` has done nothing yet.
    """
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise
