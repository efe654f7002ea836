"""GPU architectures: their spellings, and which code runs on which GPU."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cukern.errors import wrong_value

_SPELLING = re.compile(r"(sm|compute)?_?([3-9]|[1-9]\d)\.?(\d)([af]?)", re.ASCII)
_OLDEST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}


@dataclass(frozen=True, order=True)
class Arch:
    """What code is compiled for: machine code such as sm_90a, or PTX such as compute_75."""

    number: int
    """The compute capability: 90 for 9.0."""
    suffix: str = ""
    """"a" ties the code to exactly this GPU, and "f" to its family."""
    ptx: bool = False

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.number}{self.suffix}"

    @property
    def kind(self) -> str:
        return "ptx" if self.ptx else "cubin"

    def as_ptx(self) -> "Arch":
        return Arch(self.number, self.suffix, ptx=True)

    def as_cubin(self) -> "Arch":
        return Arch(self.number, self.suffix)

    def obstacle(self, gpu: int) -> str | None:
        """Why this code cannot run on a GPU of that compute capability, or None if it can."""
        oldest, major = capability(self.number), self.number // 10
        if self.suffix == "a":
            return None if gpu == self.number else f"runs only on {oldest}"
        if self.ptx and not self.suffix:
            return None if gpu >= self.number else f"needs {oldest} or later"
        fits = gpu // 10 == major and gpu >= self.number
        return None if fits else f"runs only on {oldest} and later {major}.x"


ArchLike = Arch | str | int | float | tuple[int, int]
ArchList = ArchLike | Iterable[ArchLike]


def capability(number: int) -> str:
    return f"{number // 10}.{number % 10}"


def by_preference(archs: Iterable[Arch]) -> list[Arch]:
    """Machine code before PTX; within each, the newest and then the most specialised first."""
    return sorted(
        archs, key=lambda arch: (arch.ptx, -arch.number, ["a", "f", ""].index(arch.suffix))
    )


def parse(name: str, value: ArchLike) -> Arch:
    """One architecture, from 86, 8.6, (8, 6), "sm_90a", "120f" or "compute_75"."""
    text = ".".join(map(str, value)) if isinstance(value, tuple) else str(value)
    match = _SPELLING.fullmatch(text.strip().lower())
    if not match:
        raise wrong_value(name, "an architecture such as sm_90a, 8.6 or compute_75", repr(value))
    prefix, major, minor, suffix = match.groups()
    arch = Arch(int(major + minor), suffix, ptx=prefix == "compute")
    if arch.number < _OLDEST_WITH_SUFFIX[suffix]:
        oldest = _OLDEST_WITH_SUFFIX[suffix]
        raise wrong_value(name, f"the suffix {suffix} only from sm_{oldest} on", repr(value))
    return arch


def parse_list(name: str, values: ArchList) -> list[Arch]:
    """Architectures from a sequence, or from text with commas, semicolons or spaces between them.

    "none" stands for no architecture, and PyTorch's "8.6+PTX" for sm_86 and compute_86.
    """
    if isinstance(values, str):
        words = [word for word in re.split(r"[,;\s]+", values.lower()) if word not in ("", "none")]
        archs = [parse(name, word.removesuffix("+ptx")) for word in words]
        archs += [a.as_ptx() for a, w in zip(archs, words, strict=True) if w.endswith("+ptx")]
    elif isinstance(values, Iterable) and not _is_pair(values):
        archs = [arch for value in values for arch in parse_list(name, value)]
    else:
        archs = [parse(name, values)]  # type: ignore[arg-type]
    return list(dict.fromkeys(archs))


def _is_pair(values: object) -> bool:
    """Whether this is (major, minor), rather than two architectures."""
    return isinstance(values, tuple) and len(values) == 2 and values[1] in range(10)
