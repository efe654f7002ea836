"""The units of a build, and running their compilations side by side."""

import functools
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any, NamedTuple

from cukern.errors import BuildError
from cukern.toolchain.architectures import Arch
from cukern.toolchain.source import Snapshot


@dataclass(frozen=True)
class Unit:
    """One kernel file of a build."""

    name: str
    snapshot: Snapshot
    """With the build's options added to the source's own."""
    archs: Sequence[Arch]
    digest: str
    """What the source itself gives, for a later `Kernel` to recognise."""
    key: str
    """A digest of everything that shapes its code, except the architecture."""

    def require_unedited(self) -> None:
        """Code must not be filed under the key of the text that was there before it compiled."""
        if self.snapshot.source.read().digest != self.snapshot.digest:
            edited = f"{self.snapshot.source} or one of its headers changed"
            raise BuildError(f"{edited} while it was compiling. Build again")


class Job(NamedTuple):
    unit: Unit
    target: str
    run: Callable[[], str]
    """Compiles, stores the result, and gives any warnings."""


@functools.cache
def physical_cores() -> int:
    """Those that this process may use."""
    import psutil

    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else None
    return min(filter(None, (psutil.cpu_count(logical=False), allowed)), default=1)


def progress_bar(total: int, title: str, unit: str, shown: bool | None) -> Any:
    """By default it is shown in a terminal or a notebook."""
    from tqdm import tqdm

    if shown is None:
        shown = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return tqdm(total=total, desc=title, unit=unit, disable=not shown)


def run_all(jobs: Sequence[Job], workers: int | None, progress: bool | None) -> list[str]:
    """The jobs' warnings. After a failure no more jobs start, but those running may finish."""
    if not jobs:
        return []
    pool = ThreadPoolExecutor(workers or physical_cores())
    try:
        futures = {pool.submit(job.run): job for job in sorted(jobs, key=_effort, reverse=True)}
        with progress_bar(len(jobs), "compiling", "file", progress) as bar:
            for future in as_completed(futures):
                future.result()
                bar.set_postfix_str(f"{futures[future].unit.name} {futures[future].target}", False)
                bar.update()
    except BaseException as error:
        pool.shutdown(wait=isinstance(error, Exception), cancel_futures=True)
        raise
    pool.shutdown()
    return sorted({future.result() for future in futures} - {""})


def _effort(job: Job) -> int:
    """A guess. Starting the longest first keeps it from running alone at the end."""
    snapshot = job.unit.snapshot
    return len(snapshot.text) * max(len(snapshot.source.instances), 1)
