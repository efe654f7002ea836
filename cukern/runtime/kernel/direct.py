"""A declared kernel as an op: its arrays go to it as they lie, and the caller shapes the launch."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from cukern import emulator, tracing
from cukern.devices import count_gpus
from cukern.errors import import_extra, type_name, wrong_type, wrong_value
from cukern.runtime import cpp
from cukern.runtime.declaration import Declaration, Launch, Variant
from cukern.runtime.kernel.leaves import Leaves
from cukern.runtime.layout import Layout, Rows
from cukern.runtime.op import Op, Outputs, types_of
from cukern.runtime.operands import Operand
from cukern.values import DType, require_dtype

LAUNCH_ARGUMENTS = ("grid", "block", "cluster", "shared_bytes")
_ROLES = ("input", "output", "scalar")
# Options, named unlike any parameter. The last two are only for the cache of prepared calls, whose
# keys would otherwise take 1.0 for 1, and -0.0 for 0.0.
_TEMPLATE, _TYPES, _SIGNS = "<template>", "<types>", "<signs>"


class DirectCall:
    """Pointers to const are its inputs, and other pointers its outputs."""

    def __init__(
        self, kernel: Declaration, in_place: Collection[str], strided: Collection[str]
    ) -> None:
        self.kernel = kernel
        self._strided = strided
        self._leaves = {variant: Leaves(variant) for variant in kernel.variants}
        leaves, *others = self._leaves.values()
        self._split = None if leaves.are_parameters else leaves.split
        self.roles = _roles(leaves.types)
        """Of each leaf, in order: "input", "output" or "scalar"."""
        if any(_roles(each.types) != self.roles for each in others):
            expected = "ones with the same pointers and members (declare a Kernel for each kind)"
            raise wrong_type("variants", expected, "different ones")
        inputs, self._outputs, numbers = (
            [name for name, role in self.roles.items() if role == wanted] for wanted in _ROLES
        )
        self._pointers = [*inputs, *self._outputs]
        # A scalar of a fixed type may change at every call. One whose type depends on the variant
        # is checked once that is known, so it is an option.
        varying = [n for n in numbers if any(o.types[n] != leaves.types[n] for o in others)]
        fixed = {name: leaves.types[name] for name in numbers if name not in varying}
        self._options = [*LAUNCH_ARGUMENTS, *varying]
        self._needs_no_array = all(name in kernel.optional for name in self._pointers)
        places = {name: place for place, name in enumerate(self.roles)}
        self._array_places, self._scalar_places, self._option_places = (
            [places[name] for name in names] for names in (self._pointers, fixed, varying)
        )

        # Never through a dense copy: the kernel may have been told the strides of the original.
        operands = [
            Operand(n, 0, n in kernel.optional, n in in_place, view=lambda layout, slot: layout)
            for n in self._pointers
        ]
        self._op = Op(
            kernel,
            operands[: len(inputs)],
            operands[len(inputs) :],
            options={_TEMPLATE: _template}
            | dict.fromkeys([_TYPES, _SIGNS, *self._options], _hashable),
            sizes=["grid"],
            scalars=fixed,
            check=self._check,
            plan=self._plan,
            reference=self._refuse_host,
            skips_empty=False,
        )

    def run(
        self, values: Sequence[Any], template: Mapping[str, Any], shape: Sequence[Any], stream: Any
    ) -> None:
        """`values` has one for each parameter, and `shape` one for each of LAUNCH_ARGUMENTS."""
        if self._split:
            values = self._split(values)
        arrays = [values[place] for place in self._array_places]
        scalars = [values[place] for place in self._scalar_places]
        key = [tuple(template.items()), (), (), *shape]
        if template or not type(shape[0]) is type(shape[1]) is type(shape[2]) is int:
            key[1] = types_of((*template.values(), *shape))
        if self._option_places:
            key += (options := [values[place] for place in self._option_places])
            key[2] = tuple(str(each) for each in options if _may_hide_a_sign(each))
        device = None
        no_array = self._needs_no_array and all(each is None for each in arrays)
        if no_array and not emulator.CURRENT.get():
            count_gpus()
            device = import_extra("cupy").cuda.runtime.getDevice()
        self._op.run(arrays, tuple(key), stream, scalars, device)

    def _check(self, /, **values: Any) -> Outputs:
        self._plan(**values, **self._op.scalars)  # refuses a bad call before anything compiles
        return [values[n] and (values[n].shape, values[n].dtype) for n in self._outputs]

    def _plan(self, /, **values: Any) -> list[Launch]:
        layouts = {name: values[name] for name in self._pointers}
        given = {name: values[name] for name in (*self._options, *self._op.scalars)}
        given |= {n: self._rows(n, each, slot) for slot, (n, each) in enumerate(layouts.items())}
        grid = given["grid"] if isinstance(given["grid"], tuple) else (given["grid"],)
        if empty := any(map(_is_zero, grid)):  # everything else is still checked
            given |= {"grid": tuple(1 if _is_zero(n) else n for n in grid), "cluster": 1}
        variant = self._variant(layouts, values[_TEMPLATE])
        shape = {name: given[name] for name in LAUNCH_ARGUMENTS}
        launch = variant.launch(**shape, **self._leaves[variant].join(given))
        return [] if empty else [launch]

    def _rows(self, name: str, layout: Layout | None, slot: int) -> Rows | None:
        if layout is None:
            if name not in self.kernel.optional:
                raise wrong_type(name, "an array", None)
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
            if layout and all(takes := [self._dtypes(each, name) for each in left]):
                require_dtype(name, layout.dtype, *itertools.chain(*takes))
                left = [each for each, own in zip(left, takes, strict=True) if layout.dtype in own]
        if len(left) > 1:
            first = left[0].template
            missing = [n for n in first if any(each.template[n] != first[n] for each in left)]
            raise wrong_type(self.kernel.name, f"the template arguments {missing}", "none for them")
        return left[0]

    def _dtypes(self, variant: Variant, pointer: str) -> tuple[DType, ...]:
        """Those of the arrays that it takes; or none, if it takes any."""
        match = cpp.POINTER.fullmatch(self._leaves[variant].types[pointer])
        return self.kernel.structs.dtypes_for(match[2]) if match and match[2] != "void" else ()

    def _refuse_host(self, /, **values: Any) -> NoReturn:
        name = next(name for name in self._pointers if values[name] is not None)
        got = "a NumPy array, which it takes only within cukern.emulate()"
        raise wrong_type(name, "an array on a GPU, since a Kernel has no reference", got)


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


def _roles(types: Mapping[str, str]) -> dict[str, str]:
    pointers = {name: cpp.POINTER.fullmatch(kind) for name, kind in types.items()}
    return {n: "scalar" if not p else "input" if p[1] else "output" for n, p in pointers.items()}


def _template(_: str, pairs: Sequence[tuple[str, Any]]) -> dict[str, cpp.TemplateArgument]:
    return {name: cpp.template_argument(name, value) for name, value in pairs}


def _hashable(name: str, value: Any) -> Any:
    try:
        if not tracing.has_traced(value):
            hash(value)
    except TypeError:
        expected = "an integer or a tuple" if name in LAUNCH_ARGUMENTS else "a number"
        raise wrong_type(name, expected, type_name(value)) from None
    return value


def _may_hide_a_sign(number: object) -> bool:
    """-0.0 equals 0.0 as a key, and so it does as a part of a complex number."""
    is_complex = isinstance(number, (complex, np.complexfloating))
    return is_complex or (isinstance(number, (float, np.generic)) and not number)


def _is_zero(size: object) -> bool:
    return isinstance(size, int | np.integer) and size is not False and not size
