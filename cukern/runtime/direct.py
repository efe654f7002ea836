"""A declared kernel as an op: its arrays go to it as they lie, and the caller shapes the launch."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cukern.devices import count_gpus
from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, Launch, Variant
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.loader import Target
from cukern.runtime.op import Op
from cukern.runtime.parameters import Word, word_encoder
from cukern.runtime.signature import Layouts, Operand, Signature
from cukern.values import BFLOAT16, DType, Shape, require_dtype

LAUNCH_ARGUMENTS = ("grid", "block", "cluster", "shared_bytes")
_FLOATS = (float, np.floating, BFLOAT16.type)


class _Options(NamedTuple):
    template: dict[str, Any]
    scalars: dict[str, Any]
    """Those of the launch, and the kernel's own."""


@dataclass(frozen=True)
class _Signature(Signature):
    plan: Callable[..., Any]
    """Takes layouts in place of rows and a target, and gives None for an empty grid."""

    def launches(
        self, target: Target, layouts: Layouts, options: Any
    ) -> tuple[list[Launch], list[int]]:
        """Never through a dense copy: the kernel may have been told the strides of the original."""
        launch = self.plan(*layouts, options)
        return [launch] if launch else [], []


class DirectCall:
    """Pointers to const are its inputs, and other pointers its outputs."""

    def __init__(
        self, kernel: Declaration, in_place: Collection[str], strided: Collection[str]
    ) -> None:
        self.kernel = kernel
        self._strided = strided
        names = list(kernel.parameters)
        pointers = {n: m for n in names if (m := cpp.POINTER.fullmatch(kernel.parameters[n]))}
        inputs = [name for name, match in pointers.items() if match[1]]
        self._outputs = [name for name in pointers if name not in inputs]
        self._elements = {name: pointers[name][2] for name in (*inputs, *self._outputs)}
        # A scalar of a fixed type may change at every call. One of a template's type is checked
        # once the variant is known, so its value is part of the key of a prepared call.
        template = kernel.variants[0].template
        fixed = [n for n in names if n not in pointers and kernel.parameters[n] not in template]
        self._words = {name: Word(slot) for slot, name in enumerate(fixed, len(pointers))}
        self._encoders = [(names.index(n), word_encoder(n, kernel.parameters[n])) for n in fixed]
        self._scalars = [name for name in names if name not in pointers and name not in fixed]
        self._needs_no_array = all(name in kernel.optional for name in pointers)
        self._array_places = [names.index(name) for name in self._elements]
        self._scalar_places = [names.index(name) for name in self._scalars]

        def operands(group: Sequence[str]) -> list[Operand]:
            return [Operand(n, 0, n in kernel.optional, n in in_place) for n in group]

        signature = _Signature(
            kernel,
            operands(inputs),
            operands(self._outputs),
            settle=self._settle,
            check=self._check,
            plan=self._plan,
            reference=self._refuse_host,
        )
        self._op = Op(signature)

    def run(
        self, values: Sequence[Any], template: Mapping[str, Any], shape: Sequence[Any], stream: Any
    ) -> None:
        """`values` has one for each parameter, and `shape` one for each of LAUNCH_ARGUMENTS."""
        arrays = [values[place] for place in self._array_places]
        words = [encode(values[place]) for place, encode in self._encoders]
        key = [tuple(template.items()), (), *shape]
        if self._scalars:
            key += (scalars := [values[place] for place in self._scalar_places])
            # As keys, -0.0 and 0.0 are one.
            key[1] = tuple(str(each) for each in scalars if isinstance(each, _FLOATS) and not each)
        device = None
        if self._needs_no_array and all(each is None for each in arrays):
            count_gpus()
            device = import_extra("cupy").cuda.runtime.getDevice()
        self._op.run(arrays, tuple(key), stream, device, words)

    def _settle(self, template: Any, _signs: object, *values: Any) -> _Options:
        scalars = dict(zip((*LAUNCH_ARGUMENTS, *self._scalars), values, strict=True))
        for name, value in scalars.items():
            try:
                hash(value)
            except TypeError:
                expected = "an integer or a tuple" if name in LAUNCH_ARGUMENTS else "a number"
                raise wrong_type(name, expected, type_name(value)) from None
        return _Options({n: cpp.template_argument(n, value) for n, value in template}, scalars)

    def _check(self, *arguments: Any) -> list[tuple[Shape, DType] | None]:
        self._plan(*arguments)  # so that a bad call is refused before anything compiles or loads
        outputs = arguments[-1 - len(self._outputs) : -1]
        return [layout and (layout.shape, layout.dtype) for layout in outputs]

    def _plan(self, *arguments: Any) -> Launch | None:
        *given, (template, scalars) = arguments
        layouts = dict(zip(self._elements, given, strict=True))
        rows = {n: self._rows(n, each, slot) for slot, (n, each) in enumerate(layouts.items())}
        grid = scalars["grid"] if isinstance(scalars["grid"], tuple) else (scalars["grid"],)
        empty = any(map(_is_zero, grid))
        if empty:  # everything else is still checked
            scalars = scalars | {"grid": tuple(1 if _is_zero(n) else n for n in grid), "cluster": 1}
        launch = self._variant(layouts, template).launch(**scalars | rows | self._words)
        return None if empty else launch

    def _rows(self, name: str, layout: Layout | None, slot: int) -> Rows | None:
        if layout is None:
            return None
        item, walked = layout.dtype.itemsize, name in self._strided
        if layout.size and not walked and not layout._replace(phase=0).rows(0, slot):
            expected = (
                "a C-contiguous array (or declare it strided, if the kernel takes its strides)"
            )
            raise wrong_value(name, expected, f"strides {layout.strides} for shape {layout.shape}")
        if walked and math.gcd(item, *layout.strides) != item:
            raise wrong_value(name, f"strides of whole {layout.dtype} elements", layout.strides)
        return layout.start(slot)

    def _variant(
        self, layouts: Mapping[str, Layout | None], template: Mapping[str, Any]
    ) -> Variant:
        """The one that has these template arguments, and the dtypes of the arrays."""
        left = matching(self.kernel, template)
        for name, layout in layouts.items():
            if layout and (parameter := self._elements[name]) in left[0].template:
                dtypes = [cpp.element(cpp.spell(each.template[parameter]))[0] for each in left]
                require_dtype(name, layout.dtype, *dtypes)
                left = [
                    each for each, dtype in zip(left, dtypes, strict=True) if dtype == layout.dtype
                ]
        if len(left) > 1:
            first = left[0].template
            missing = [n for n in first if any(each.template[n] != first[n] for each in left)]
            raise wrong_type(self.kernel.name, f"the template arguments {missing}", "none for them")
        return left[0]

    def _refuse_host(self, *arguments: Any) -> NoReturn:
        name = next(n for n, a in zip(self._elements, arguments, strict=False) if a is not None)
        raise wrong_type(
            name, "an array on a GPU, since a Kernel has no reference", "a NumPy array"
        )


def matching(kernel: Declaration, template: Mapping[str, Any]) -> list[Variant]:
    """The variants that have these template arguments. There is at least one."""
    left = kernel.variants
    for name, value in template.items():
        if name not in left[0].template:
            known = [*kernel.parameters, *left[0].template]
            raise wrong_type(kernel.name, f"arguments among {known}", name)
        spelled = cpp.spell(cpp.template_argument(name, value))
        choices = [cpp.spell(each.template[name]) for each in left]
        if spelled not in choices:
            raise wrong_value(name, "a declared " + " or ".join(dict.fromkeys(choices)), spelled)
        left = [each for each, choice in zip(left, choices, strict=True) if choice == spelled]
    return left


def _is_zero(size: object) -> bool:
    return isinstance(size, int | np.integer) and size is not False and not size
