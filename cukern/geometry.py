"""Size arithmetic that refuses to overflow."""

import math
import operator
from typing import Any, SupportsIndex, cast

import numpy as np

from cukern.errors import wrong_type, wrong_value
from cukern.tracing import SYMBOLIC

__all__ = ["narrow", "product", "require"]

INT64_MAX = 2**63 - 1
UINT32_MAX = 2**32 - 1
MAX_AXES = 64  # NumPy's and CuPy's


def integer(name: str, value: object, low: int, high: int) -> int:
    """`value` as a Python int, which cannot wrap, if it is an integer from `low` to `high`."""
    if type(value) is int and low <= value <= high:  # planning a call comes here a hundred times
        return value
    number: Any = value
    if type(value) not in SYMBOLIC:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise wrong_type(name, "an integer", repr(value))
        number = operator.index(value)
    if not low <= number <= high:
        raise wrong_value(name, f"an integer from {low} to {high}", number)
    return cast(int, number)


def product(*dims: SupportsIndex) -> int:
    """The product of non-negative integers, if it and each of them fits an int64."""
    sizes = [integer("dimension", dim, 0, INT64_MAX) for dim in dims]
    total = math.prod(sizes)
    if total > INT64_MAX:
        raise wrong_value(f"product of {tuple(sizes)}", f"at most {INT64_MAX}", total)
    return total


def array_shape(name: str, value: object) -> tuple[int, ...]:
    """`value` as a shape that NumPy takes for any dtype: it limits even those of empty arrays."""
    if not isinstance(value, tuple | list):
        raise wrong_type(name, "a tuple of integers", f"{value!r:.200}")
    if len(value) > MAX_AXES:
        raise wrong_value(name, f"at most {MAX_AXES} axes", len(value))
    shape = tuple(integer(name, dim, 0, INT64_MAX) for dim in value)
    product(*filter(None, shape), 8)
    return shape


def narrow(value: SupportsIndex) -> np.uint32:
    """`value` as a uint32, if it fits one."""
    return np.uint32(integer("value", value, 0, UINT32_MAX))


def require(operand: str, expected: object, actual: object) -> None:
    """Raise unless the size or shape of `operand` is the expected one."""
    if expected != actual:
        kind = "shape" if isinstance(expected, tuple) else "size"
        raise wrong_value(operand, f"{kind} {expected}", actual)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1
