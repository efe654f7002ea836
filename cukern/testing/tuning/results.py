"""What tuning has found, the choice that follows from it, and its file."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cukern.errors import TuningError
from cukern.toolchain.bundle import BundlePath
from cukern.toolchain.files import write_if_changed

Choice: TypeAlias = Mapping[str, Any]
Sizes: TypeAlias = dict[str, int | str]
"""Anything but an integer, such as a dtype, is its text."""

_FORMAT, _VERSION = "cukern-tuning", 1


class Trial(NamedTuple):
    """One choice on one sample."""

    microseconds: float = math.inf
    sources: Sequence[str] = ()
    """The digest of each `Kernel` that it launched."""
    problem: str = ""
    """Why it was skipped."""


class Result(NamedTuple):
    """One sample's."""

    sizes: Sizes
    trials: dict[str, Trial]
    """By the label of each choice."""


def label(values: Mapping[str, Any]) -> str:
    """ "block=256, T=float32" from a choice or from sizes."""
    return ", ".join(f"{n}={getattr(each, '__name__', each)}" for n, each in values.items())


def as_size(value: Any) -> int | str:
    is_integer = isinstance(value, int | np.integer) and type(value) is not bool
    return int(value) if is_integer else str(value)


def quickest(timed: Sequence[Result], right: Sequence[Result]) -> str | None:
    """The choice that takes least on `timed`, of those that also passed on all of `right`."""
    totals = {
        choice: sum(each.trials[choice].microseconds for each in timed)
        for choice in timed[0].trials
        if all(
            choice in each.trials and not each.trials[choice].problem for each in (*timed, *right)
        )
    }
    return min(totals, key=totals.__getitem__, default=None)


def distance(first: Sizes, second: Sizes) -> float:
    """Between their logarithms. It is infinite if they differ in anything but integers."""
    return sum(
        abs(math.asinh(a) - math.asinh(b))
        if isinstance(a, int) and isinstance(b, int)
        else math.inf
        for a, b in ((first[name], second[name]) for name in first)
        if a != b
    )


def save(path: Path, gpu: str, results: Sequence[Result]) -> None:
    """The choices that passed. What the file has for other GPUs stays."""
    gpus = _read(path) if path.exists() else {}
    gpus[gpu] = [
        {"sizes": sizes, "choices": {c: each[:2] for c, each in trials.items() if not each.problem}}
        for sizes, trials in results
    ]
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "gpus": gpus}, indent=1)
    try:
        write_if_changed(path, text.encode() + b"\n")
    except OSError as error:
        raise TuningError(f"{path} cannot be written ({error})") from error


def load(path: BundlePath, gpu: str, names: list[str]) -> list[Result]:
    """`names` are those of the sizes."""
    gpus = _read(Path(path).expanduser() if isinstance(path, str | os.PathLike) else path)
    if gpu not in gpus:
        raise TuningError(f"{path} is for {list(gpus)}, and not for {gpu!r}. Tune and save on one")
    try:
        results = [
            Result(
                dict(each["sizes"]),
                {c: Trial(float(t), list(sources)) for c, (t, sources) in each["choices"].items()},
            )
            for each in gpus[gpu]
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise TuningError(f"{path} is damaged ({error!r}). Tune and save again") from error
    if any(each.sizes.keys() != set(names) for each in results):
        raise TuningError(f"{path} goes by other sizes than {names}. Tune and save again")
    return results


def _read(path: Any) -> dict[str, Any]:
    try:
        whole = json.loads(path.read_bytes())
        kind, gpus = (whole["format"], whole["version"]), dict(whole["gpus"])
    except OSError as error:
        raise TuningError(f"{path} cannot be read ({error})") from error
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise TuningError(f"{path} is damaged, or is not a file of tuning results") from error
    if kind != (_FORMAT, _VERSION):
        raise TuningError(f"{path} is {kind}, and this cukern reads {(_FORMAT, _VERSION)}")
    return gpus
