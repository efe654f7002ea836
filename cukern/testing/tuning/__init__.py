"""`cukern.tune`: the quickest right choice for each size of a function's arguments.

docs/tuning.md is the guide. A program that only loads saved results imports none of the harness.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cukern.errors import type_name, wrong_type, wrong_value
from cukern.runtime.declaration import listed_combinations
from cukern.testing.tuning import results
from cukern.testing.tuning.results import Choice
from cukern.testing.tuning.tuned import UNSEEN, Tuned
from cukern.toolchain.bundle import BundlePath
from cukern.toolchain.discovery import as_list
from cukern.values import one_of


def tune(
    function: Callable[..., Any],
    choices: Mapping[str, Iterable[Any]] | Iterable[Choice],
    samples: Mapping[str, Any] | Iterable[Mapping[str, Any]] = (),
    *,
    reference: Callable[..., Any] | None = None,
    by: Mapping[str, Callable[..., Any]] = {},
    ulps: Any = 0,
    atol: Any = 0,
    unseen: str | None = None,
    saved: BundlePath | None = None,
    progress: bool | None = None,
) -> Tuned:
    """`function`, less the arguments in `choices`: each call gets the quickest for its sizes.

    `choices` has the values of each such argument, or else lists the combinations to try. `by`
    names the sizes, each as a function of some of the other arguments. `samples`, `reference`,
    `ulps` and `atol` are as for `testing.check_case`: a choice that is wrong, or that fails, is
    skipped. With results that were `saved`, nothing is timed. `unseen` is for a call at other
    sizes: "tune" tunes for them, "nearest" goes by the nearest sample, and "refuse" raises.
    """
    if not callable(function):
        raise wrong_type("function", "a function", type_name(function))
    unseen = one_of("unseen", unseen or ("tune" if saved is None else "refuse"), UNSEEN)
    listed = _listed(choices)
    if saved is not None:
        if unseen == "tune":
            raise wrong_value("unseen", '"nearest" or "refuse" with saved results', repr(unseen))
        tuned = Tuned(function, listed, by, unseen, None)
        tuned.add(results.load(saved, tuned.gpu, list(by)))
        return tuned

    from cukern.testing.tuning.sweep import Sweep

    if not callable(reference):
        raise wrong_type("reference", "a function, to check each choice", type_name(reference))
    every = [samples] if isinstance(samples, Mapping) else as_list(samples)
    sweep = Sweep(function, listed, reference, ulps, atol, progress)
    tuned = Tuned(function, listed, by, unseen, sweep)
    tuned.add(sweep.run(every, tuned.sizes_of))
    return tuned


def _listed(choices: Mapping[str, Iterable[Any]] | Iterable[Choice]) -> dict[str, Choice]:
    """By their labels."""
    listed = listed_combinations(choices)
    if not listed or not all(isinstance(each, Mapping) for each in listed):
        raise wrong_value("choices", "a mapping, or a list of one or more", repr(choices))
    labelled: dict[str, Choice] = {results.label(each): dict(each) for each in listed}
    if len(labelled) < len(listed):
        raise wrong_value("choices", "ones that print differently", "two alike")
    return labelled
