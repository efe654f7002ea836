"""A trace gives what its function would, or nothing."""

import math
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cukern import tracing
from cukern.geometry import ceil_div, integer


class Pair(NamedTuple):
    first: object
    second: object


@tracing.decision
def bucket(n):
    return round(math.log2(abs(n) + 1))


FUNCTIONS = {
    "arithmetic": lambda a, b: (a * b + 3 - a, 7 - a, -a // 3, b % 5, 1 << abs(a), a.bit_length()),
    "identities": lambda a, b: (0 + a, 0 - a, a - 0, 1 * b, b // 1, 1 // (b or 1), 0 << abs(a)),
    "branches": lambda a, b: (min(a, b), max(a, 4), a and b, not a, a in (1, 2), (a, 1) == (b, 1)),
    "nesting": lambda a, b: [Pair(a, [b, "text", None]), ((a,), ()), {"constant": 1}],
    "pins": lambda a, b: ([0] * a, a * 0.5, math.gcd(a, b), f"{b}", b**2),
    "decisions": lambda a, b: (bucket(a) * b, tracing.call(pow, a, 3)),
    "hashes": lambda a, b: {a: b}[a],
    "errors": lambda a, b: ceil_div(integer("a", a, -4, 6), b),
}


def outcome(function, *arguments):
    try:
        return repr(function(*arguments))
    except (ValueError, ZeroDivisionError) as error:
        return repr(error)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@given(st.lists(st.tuples(st.integers(-8, 8), st.integers(-3, 3)), min_size=20, max_size=60))
def test_any_sequence_of_calls(function, calls):
    specialized = tracing.Specialized(lambda sizes: function(*sizes))
    for sizes in calls:
        assert outcome(specialized, sizes) == outcome(function, *sizes)


def test_each_path_soon_stops_running_the_function():
    runs = []

    def blocks(sizes):
        runs.append(1)
        return ceil_div(sizes[0], sizes[1]) if sizes[0] % 2 else bucket(sizes[0])

    specialized = tracing.Specialized(blocks)
    for rows in range(800, 1400):
        specialized((rows, 8))
    assert len(runs) == 2 * (3 + 1)  # three plain runs and a trace


def test_a_size_that_is_always_pinned_takes_bounded_memory():
    specialized = tracing.Specialized(lambda sizes: float(sizes[0]))
    assert [specialized((n,)) for n in range(2000)] == list(range(2000))
    assert len(specialized._root.exits) < 256
