"""Turns a slow, pure function of integer sizes into straight-line code, by tracing it.

Planning a call is a few hundred function calls around a few dozen lines of arithmetic. To find that
arithmetic, the function runs once on `Traced` integers, which record every operation on them. Each
comparison becomes a guard: a line that leaves the trace if the comparison comes out otherwise.

    def blocks(rows):                      def trace(v0):
        if rows > 64:                          if not v0 > 64: return 2, None
            return ceil_div(rows, 8)           v1 = -v0
        return 1                               v2 = v1 // 8
                                               v3 = -v2
                                               return 0, v3

So a trace gives exactly what the function would, or else says which guard failed. A guard that
fails often gets a trace of its own, as a side exit does in a tracing JIT compiler.

Any other use of a traced integer, as an index or a float, pins it: a guard holds it to its value.
That is always right, but slow for a size that varies. A traced integer cannot be hashed, so that no
cache keeps one. `decision` makes a cached function that a trace can call.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any, Generic, TypeVar, cast

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Hashable])
Sizes = tuple[int, ...]
Code = Callable[..., tuple[int, Any]]
"""A compiled trace. It gives 0 and the result, or a failed guard's number and what it found."""

_HOT_VISITS = 3  # a trace costs as much as ten plain calls, so the first few calls do without
_MOST_BRANCHES = 256  # of one function, which bounds the memory of its traces


def _arithmetic(
    symbol: str, function: Callable[[Any, Any], Any], identity: int | None = None
) -> tuple[Any, Any]:
    """An operator's method and its reflected method."""

    def compute(trace: "Trace", left: Any, right: Any) -> Any:
        if not isinstance(left, int | Traced) or not isinstance(right, int | Traced):
            return function(pinned(left), pinned(right))
        if type(right) is int and right == identity:
            return left
        if type(left) is int and left == identity and symbol in "+*":
            return right
        value = function(_value_of(left), _value_of(right))
        return trace.assign(f"{trace.spell(left)} {symbol} {trace.spell(right)}", value)

    return lambda a, b: compute(a.trace, a, b), lambda a, b: compute(a.trace, b, a)


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(left: "Traced", right: Any) -> bool:
        outcome = bool(function(left.value, _value_of(right)))
        left.trace.guard(f"{left.name} {symbol} {left.trace.spell(right)}", outcome)
        return outcome

    return compare


class Traced:
    """A variable of a trace: an integer, or the result of `call`."""

    __slots__ = ("name", "trace", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: "Trace", name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    __add__, __radd__ = _arithmetic("+", operator.add, identity=0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, identity=0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, identity=1)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, identity=1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift, identity=0)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> "Traced":
        return self.trace.assign(f"-{self.name}", -self.value)

    def __abs__(self) -> Any:
        return call(abs, self)

    def bit_length(self) -> Any:
        return call(int.bit_length, self)

    def __bool__(self) -> bool:
        self.trace.guard(self.name, bool(self.value))
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __pow__(self, exponent: Any) -> Any:
        return pinned(self) ** pinned(exponent)

    def __repr__(self) -> str:
        return repr(pinned(self))


SYMBOLIC: set[type] = {Traced}
"""The types that stand for an integer while a function is traced. `cukern.torch` adds PyTorch's."""


def call(function: Callable[..., _T], *arguments: Any) -> _T:
    """The result of a pure function. A trace records the call, and not what happens inside it."""
    trace = next((each.trace for each in arguments if type(each) is Traced), None)
    if trace is None:
        return function(*arguments)
    expression = f"{trace.spell(function)}({', '.join(map(trace.spell, arguments))})"
    return cast(_T, trace.assign(expression, function(*map(_value_of, arguments))))


def pinned(value: Any) -> Any:
    """The plain value of a traced one. Its trace then holds only for that value."""
    if type(value) is not Traced:
        return value
    value.trace.guard(f"{value.name} == {value.trace.spell(value.value)}", True, found=value.name)
    return value.value


def decision(function: _F) -> _F:
    """Caches a function that picks one of few results. A trace holds while it picks the same."""
    cached = functools.lru_cache(maxsize=1024)(function)
    return cast(_F, functools.wraps(function)(lambda *given: pinned(call(cached, *given))))


def _value_of(value: Any) -> Any:
    return value.value if type(value) is Traced else value


class Trace:
    """The lines of Python that one run of a function has recorded."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._variables: dict[str, Traced] = {}  # by expression, so that none is computed twice
        self._guards: set[str] = set()
        self._constants: dict[str, Any] = {"new_tuple": tuple.__new__}

    @classmethod
    def compile(
        cls, function: Callable[[Sizes], Any], sizes: Sizes, varying: Collection[int]
    ) -> Code:
        """`function` as it runs on `sizes`, for any others that differ only at `varying` places."""
        trace, names = cls(), [f"size{place}" for place in range(len(sizes))]
        fixed = [f"{names[i]} == {size}" for i, size in enumerate(sizes) if i not in varying]
        trace.guard(" and ".join(fixed) or "True", True)
        given = [Traced(trace, names[i], n) if i in varying else n for i, n in enumerate(sizes)]
        result = trace.spell(function(cast(Sizes, tuple(given))))
        lines = [f"def trace({', '.join(names)}):", *trace._lines, f"return 0, {result}"]
        namespace = dict(trace._constants)
        exec("\n    ".join(lines), namespace)
        return cast(Code, namespace.pop("trace"))

    def assign(self, expression: str, value: Any) -> Traced:
        if expression not in self._variables:
            variable = self._variables[expression] = Traced(self, f"v{len(self._variables)}", value)
            self._lines.append(f"{variable.name} = {expression}")
        return self._variables[expression]

    def guard(self, condition: str, outcome: bool, found: str = "None") -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            failed = f"not ({condition})" if outcome else condition
            self._lines.append(f"if {failed}: return {len(self._guards)}, {found}")

    def spell(self, value: Any) -> str:
        """An expression for `value`. Traced values may lie in tuples and lists, at any depth."""
        if type(value) is Traced:
            assert value.trace is self, "a traced value has outlived its trace"
            return value.name
        if type(value) is int:
            return f"({value})"
        if not has_traced(value):
            self._constants[name := f"c{id(value)}"] = value
            return name
        items = "".join(f"{self.spell(each)}, " for each in value)
        if type(value) is list:
            return f"[{items}]"
        plain = type(value) is tuple
        return f"({items})" if plain else f"new_tuple({self.spell(type(value))}, ({items}))"


def has_traced(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(has_traced, value))
    return type(value) is Traced


class _Branch:
    """Where the calls go that have failed the same guards."""

    def __init__(self) -> None:
        self.visits = 0
        self.code: Code | None = None
        self.exits: dict[tuple[int, Any], _Branch] = {}


class Specialized(Generic[_T]):
    """A pure function of a fixed number of sizes, which is traced where it is called often.

    Sizes that have never changed are constants of a trace. An instance belongs to one thread.
    """

    def __init__(self, function: Callable[[Sizes], _T]) -> None:
        self._function = function
        self._first: Sizes = ()
        self._varying: set[int] = set()
        self._root, self._branches = _Branch(), 1

    def __call__(self, sizes: Sizes) -> _T:
        branch = self._root
        while branch.code:
            outcome = branch.code(*sizes)
            if not outcome[0]:
                return outcome[1]  # type: ignore[no-any-return]
            if outcome not in branch.exits:
                if self._branches >= _MOST_BRANCHES:
                    return self._function(sizes)
                self._branches += 1
                branch.exits[outcome] = _Branch()
            branch = branch.exits[outcome]

        result = self._function(sizes)  # before any trace, so that errors show plain numbers
        self._first = self._first or sizes
        self._varying |= {place for place, size in enumerate(sizes) if size != self._first[place]}
        branch.visits += 1
        if branch.visits == _HOT_VISITS:
            with contextlib.suppress(TypeError):  # it needs a real int, so this branch stays plain
                branch.code = Trace.compile(self._function, sizes, self._varying)
        return result
