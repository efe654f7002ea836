"""Threads that read files side by side.

Ctrl-C inside `ThreadPoolExecutor.submit`, `Future.result` or `Thread.start` can leave one of their
locks held, and the next load would hang. Each step here is a single call into C.
"""

import _thread
import functools
import os
from collections.abc import Callable
from queue import SimpleQueue

_THREADS = 8  # one copies from the page cache at a fraction of the bus's speed


class Read:
    """Starts `work` on one of the threads."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._outcome = SimpleQueue[BaseException | None]()
        _jobs(os.getpid()).put(functools.partial(self._run, work))

    def wait(self) -> None:
        """Raises what `work` raised. It may be called once."""
        if error := self._outcome.get():
            raise error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            self._outcome.put(error)
        else:
            self._outcome.put(None)


@functools.cache
def _jobs(process: int) -> SimpleQueue[Callable[[], None]]:
    jobs = SimpleQueue[Callable[[], None]]()

    def serve() -> None:
        while True:
            jobs.get()()

    for _ in range(_THREADS):
        _thread.start_new_thread(serve, ())
    return jobs
