"""Whether a run's results are right, and whether the tolerance could tell if they were not."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cukern.devices import download
from cukern.errors import type_name, wrong_type, wrong_value
from cukern.testing.case import Case, flatten
from cukern.testing.compare import Ulps, mismatch
from cukern.testing.runs import Results, failure

_UNREPEATABLE = 'two runs differ, within the tolerance (skip="repeat" allows that)'
_PROBED = 64  # elements of a result, which are nearly always enough to show that zeros would fail


class Judge:
    """The reference's results, how near to them a run's must be, and whether runs may differ."""

    def __init__(
        self, case: Case, reference: Callable[..., Any], ulps: Ulps, atol: Any, repeats: bool = True
    ) -> None:
        if not callable(reference):
            raise wrong_type("reference", "a function", type_name(reference))
        with np.errstate(all="ignore"):
            self._results = flatten("result", reference(**case.fresh_inputs()))
            self._atol = atol(**case.fresh_inputs()) if callable(atol) else atol
        self._ulps, self.repeats = ulps, repeats
        self._last_right: object = None
        if not self._results:
            raise wrong_value("reference", "one that returns the results", "nothing to compare")
        if case.written:
            if len(case.written) != len(self._results):
                wanted = f"a result for each of {case.written}"
                raise wrong_value("reference", wanted, len(self._results))
            self._results = dict(zip(case.written, self._results.values(), strict=True))

    def report(self, results: Results) -> str | None:
        """What is wrong with them, if anything."""
        seen = [(name, each.dtype, each.shape, each.tobytes()) for name, each in results.items()]
        if seen == self._last_right:
            return None
        if not (wrong := difference(self._results, results, self._ulps, self._atol)):
            self._last_right = seen
        return wrong

    def passes_zeros(self, right: Results) -> dict[str, bool]:
        """For each result whose finite values are not all zeros: whether zeros would pass too."""
        verdicts = {}
        for name, each in self._results.items():
            expected, dtype = download(each), right[name].dtype
            with np.errstate(all="ignore"):
                nonzero = np.isfinite(expected) & (expected.astype(dtype) != 0)
            if nonzero.any():
                values, atol = expected[nonzero], np.broadcast_to(self._atol, each.shape)[nonzero]
                verdicts[name] = not any(
                    mismatch(np.zeros_like(values[:n], dtype), values[:n], self._ulps, atol[:n])
                    for n in (_PROBED, None)
                )
        return verdicts

    def require(self, results: Results, first: Results, fault: str, headline: str) -> None:
        """Of a later run. If its results are right, then `headline` is not why they differ."""
        if self.repeats and not difference(first, results):
            return
        if wrong := self.report(results):
            raise failure(fault, f"{headline}\n{wrong}")
        if self.repeats:
            raise failure("repeat", f"{_UNREPEATABLE}\n{difference(first, results)}")


def difference(expected: Results, actual: Results, ulps: Ulps = 0, atol: Any = 0) -> str | None:
    if list(actual) != list(expected):
        return f"expected {list(expected)}, got {list(actual) or 'no result, and no Output'}"
    for name, values in actual.items():
        if report := mismatch(values, expected[name], ulps, atol):
            return f"{name}: {report}"
    return None


def warn_if_loose(verdicts: Sequence[Mapping[str, bool]]) -> None:
    """`verdicts` has `passes_zeros` of each case. In a few, a result may be small by chance."""
    for name in dict.fromkeys(name for each in verdicts for name in each):
        own = [each[name] for each in verdicts if name in each]
        if 2 * sum(own) > len(own):
            problem = f"zeros would pass for {name}, in {sum(own)} of {len(own)} cases"
            cure = "Tighten `atol` and `ulps`, or scale the inputs up"
            warnings.warn(f"the tolerance is so loose that {problem}. {cure}", stacklevel=3)
