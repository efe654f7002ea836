"""Runs an op wherever its arrays are, and keeps the promises that all ops share."""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cukern import emulator
from cukern.devices import on_device
from cukern.emulator.process import Memory
from cukern.errors import CukernError, wrong_type, wrong_value
from cukern.geometry import product
from cukern.runtime import capture, cpp, emulated, loans, placement, restride, tensors
from cukern.runtime.cublas import Product
from cukern.runtime.declaration import Declaration, Launch
from cukern.runtime.layout import VECTOR_BYTES, Layout, Rows
from cukern.runtime.loader import target_of
from cukern.runtime.operands import (
    Layouts,
    Operand,
    Overlaps,
    address_of,
    placed_layout,
    require_output,
)
from cukern.runtime.prepared import Call, Calls
from cukern.runtime.scalars import scalar_encoder
from cukern.runtime.structs import Scalar
from cukern.runtime.target import Target
from cukern.values import Array, DType, Shape

Step = Launch | Product
Scratch = Callable[[Shape, DType], Rows]
Outputs = Sequence[tuple[Shape, DType] | None]
"""Each output's shape and dtype, or None for one that the call does without."""


class Plan(NamedTuple):
    """All that follows from the layouts and the options of a call on a GPU."""

    new: Sequence[tuple[int, Shape, DType]]
    """The outputs to allocate, each after its slot."""
    overlaps: Overlaps
    steps: Sequence[Step]
    scratch: Sequence[int]
    """The sizes of the buffers that take the slots after the operands'."""


class Runner:
    """Passed as an op's `stream`, a Runner replaces `Op.run`, as for torch tensors."""

    def run(
        self, op: "Op", arrays: list[Array], options: tuple[Any, ...], scalars: Sequence[bytes]
    ) -> Sequence[Array]:
        raise NotImplementedError


def unchecked(name: str, value: Any) -> Any:
    """For an option that cukern itself has made."""
    return value


def types_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """An option that tells (4.0, True) from (4, 1): the cache sees no types inside a tuple."""
    return tuple([types_of(each) if isinstance(each, tuple) else type(each) for each in values])


class Op:
    """An op's arguments, and three functions of them. Only `run` needs a GPU.

    `options` maps each argument that is not an array to its check, `(name, value) -> value`. A new
    value is a new plan. Those named in `sizes` are integers, or tuples of them, that change as
    often as shapes do. `scalars` maps arguments that may change at no cost to their C++ types.
    Each function is passed, by name, whichever of the operands, options and scalars it lists:

    - `check` gets Layouts and no scalars. It makes the op's own checks, and gives its Outputs.
    - `plan` gets Rows or an operand's own view, and Scalars; it may also list `target` and
      `scratch`. It gives the launches. It is not called if every output is empty and `skips_empty`.
    - `reference` gets NumPy arrays, and gives the outputs as new ones.

    `check` and `plan` must be pure, since they are traced: see cukern/tracing.py.
    `kernel` is one of the op's kernels. Plans target the architecture that it was loaded for.
    """

    def __init__(
        self,
        kernel: Declaration,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        *,
        options: Mapping[str, Callable[[str, Any], Any]] = {},
        sizes: Collection[str] = (),
        scalars: Mapping[str, str] = {},
        check: Callable[..., Outputs],
        plan: Callable[..., Launch | Sequence[Step]],
        reference: Callable[..., Any] | None = None,
        skips_empty: bool = True,
    ) -> None:
        self.kernel, self.operands, self.first_output = kernel, [*inputs, *outputs], len(inputs)
        self._options, self._skips_empty = options, skips_empty
        self.size_options = [place for place, name in enumerate(options) if name in sizes]
        self._private = [slot for slot, operand in enumerate(self.operands) if operand.private]
        self.scalars = {n: Scalar(i, cpp.SCALARS[scalars[n]]) for i, n in enumerate(scalars)}
        self._encoders = [scalar_encoder(name, kind) for name, kind in scalars.items()]
        self._check, self._plan = _by_name(check), _by_name(plan)
        self._reference = reference and _by_name(reference)
        self.forget_plans()

    def forget_plans(self) -> None:
        self.calls = Calls(self)

    def run(
        self,
        arrays: list[Array],
        options: tuple[Any, ...],
        stream: Any,
        scalars: Sequence[Any] = (),
        device: int | None = None,
    ) -> Sequence[Array]:
        """The outputs, from the caller's own arguments, each kind in its declared order.

        Checks and plans depend only on layouts and options, so a repeated call skips them: it reads
        its arrays' addresses, allocates and launches. That path is kept short in bytecodes.
        `device` is for a call that has no array to tell it.
        """
        encoded = list(map(operator.call, self._encoders, scalars)) if scalars else ()
        if stream is not None and isinstance(stream, Runner):
            return stream.run(self, arrays, options, encoded)
        cupy: Any = sys.modules.get("cupy")
        native = getattr(cupy, "ndarray", None)
        layouts: list[Any] = []
        addresses = []
        borrowed: tuple[Array, ...] = ()
        for array in arrays:
            if array is None:
                layouts.append(None)
                addresses.append(0)
                continue
            if type(array) is native:
                memory = array.data
                address, home = memory.ptr, memory.device_id
                layouts.append((array.shape, array.strides, array.dtype, address % VECTOR_BYTES))
            elif native and tensors.is_ready(array):
                address, home = array.data_ptr(), array.get_device()
                borrowed += (array,)
                layouts.append(
                    tensors.layout(array.shape, array.stride(), array.dtype, address % VECTOR_BYTES)
                )
            else:
                return self._run_elsewhere(arrays, options, stream, scalars)
            if device != home:
                if device is not None:
                    return self._run_elsewhere(arrays, options, stream, scalars)
                device = home
            addresses.append(address)
        if device is None:
            return self._run_elsewhere(arrays, options, stream, scalars)

        cuda = cupy.cuda
        if device != cuda.runtime.getDevice():
            again = functools.partial(self.run, arrays, options, stream, scalars, device)
            return on_device(device, again)
        try:
            call = self.calls.cached(device, tuple(layouts), *options)
        except TypeError as error:
            if not isinstance(error, CukernError):
                self.parse(*options)  # names the argument that could not be hashed
            raise
        current = cuda.get_current_stream(device)
        if (stream is None or stream is current) and not borrowed:
            return self._launch(call, native, arrays, addresses, encoded, current)
        run = functools.partial(self._launch, call, native, arrays, addresses, encoded)
        if borrowed:
            outs = arrays[self.first_output :]
            written = [each for each in outs if each is not None and type(each) is not native]
            run = functools.partial(tensors.with_ordering, cupy, device, borrowed, written, run)
            if stream is None and not current.is_capturing():
                return run(current)
        return placement.on_stream(cuda, device, stream, run)  # CuPy allocates on the current one

    def parse(self, *options: Any) -> dict[str, Any]:
        """The options by name, checked."""
        pairs = zip(self._options.items(), options, strict=True)
        return {name: check(name, value) for (name, check), value in pairs}

    def complete(self, layouts: Layouts, options: Mapping[str, Any]) -> list[Layout | None]:
        """Check the layouts, and fill in those of the outputs that the caller left out."""
        completed = list(layouts)
        for slot, result in enumerate(self.results(layouts, options), self.first_output):
            if result and not layouts[slot]:
                completed[slot] = Layout.dense(*result)
        return completed

    def results(self, layouts: Layouts, options: Mapping[str, Any]) -> Outputs:
        """Check the layouts, and give the outputs' shapes and dtypes."""
        for slot, (operand, layout) in enumerate(zip(self.operands, layouts, strict=True)):
            needed = not operand.optional if slot < self.first_output else operand.updated
            if layout is None and needed:
                raise wrong_type(operand.name, "an array", None)
        outputs: Outputs = self._check(self._named(layouts, options))
        for slot, result in enumerate(outputs, self.first_output):
            if result and (given := layouts[slot]):
                require_output(self.operands[slot].name, given, *result)
        return outputs

    def plan(self, device: int, given: Layouts, options: Mapping[str, Any]) -> Plan:
        """For the arrays that a call was given, on the current device."""
        layouts = self.complete(given, options)
        new = [(i, e.shape, e.dtype) for i, e in enumerate(layouts) if e and not given[i]]
        overlaps = Overlaps.of(self.operands, self.first_output, given)
        return Plan(new, overlaps, *self.launches(target_of(self.kernel, device), layouts, options))

    def launches(
        self, target: Target, layouts: Layouts, options: Mapping[str, Any]
    ) -> tuple[Sequence[Step], list[int]]:
        """The launches for completed layouts, and the sizes of the scratch buffers that they need.

        The buffers take the slots after the operands'.
        """
        if self._skips_empty and not any(e and e.size for e in layouts[self.first_output :]):
            return [], []
        before, after, sizes = [], [], list[int]()

        def reserve(size: int, dtype: DType) -> int:
            sizes.append(max(size, 1) * dtype.itemsize)
            return len(layouts) + len(sizes) - 1

        def scratch(shape: Shape, dtype: DType) -> Rows:
            count, columns = product(*shape[:-1]), shape[-1]
            slot = reserve(product(count, columns), dtype)
            return Rows(slot, shape, dtype, 0, count, columns, columns, group=count, jump=0)

        arrays: list[Rows | None] = []
        for slot, (operand, layout) in enumerate(zip(self.operands, layouts, strict=True)):
            if layout and not layout.size:  # its strides mean nothing
                layout = Layout.dense(layout.shape, layout.dtype)
            rows = operand.addressed(layout, slot) if layout else None
            if layout and not (rows and operand.suits(rows)):
                dense = Layout.dense(layout.shape, layout.dtype)
                spare = reserve(dense.size, dense.dtype)
                rows = operand.addressed(dense, spare)
                if dense.size and (slot < self.first_output or operand.updated):
                    before.append(restride.plan_copy(layout, slot, dense, spare))
                if dense.size and slot >= self.first_output:
                    after.append(restride.plan_copy(dense, spare, layout, slot))
            arrays.append(rows)
        values = {"target": target, "scratch": scratch, **self.scalars}
        planned = self._plan(values | self._named(arrays, options))
        return [*before, *([planned] if isinstance(planned, Launch) else planned), *after], sizes

    def _launch(
        self,
        call: Call,
        ndarray: Any,
        arrays: list[Array],
        addresses: list[int],
        scalars: Sequence[bytes],
        stream: Any,
    ) -> list[Array]:
        """For CuPy arrays, with `stream` current."""
        if call.refuse_overlaps:
            call.refuse_overlaps(addresses)
        if loans.pending:
            loans.release(stream)
        for slot, shape, dtype in call.new:
            # As in NumPy, __new__ does all the work; calling the class would add an empty __init__.
            arrays[slot] = array = ndarray.__new__(ndarray, shape, dtype)
            addresses[slot] = array.data.ptr
        if self._private and (kept := capture.kept_by_graph(stream)) is not None:
            kept.append([arrays[slot] for slot in self._private])
        if call.scratch:
            _enqueue_with_scratch(call, addresses, stream, scalars)
        else:
            call.enqueue(addresses, stream.ptr, scalars)
        return arrays[self.first_output :]

    def _named(self, arrays: Sequence[Any], others: Mapping[str, Any]) -> dict[str, Any]:
        values = dict(others)
        for operand, array in zip(self.operands, arrays, strict=True):
            if operand.part_of:
                values.setdefault(operand.part_of[0], {})[operand.part_of[1]] = array
            elif not operand.field:
                values[operand.name] = array
            elif array is not None:
                option, *path = operand.field
                values[option] = _with_field(values[option], path, array)
        return values

    def _run_elsewhere(
        self, arrays: list[Array], options: tuple[Any, ...], stream: Any, scalars: Sequence[Any]
    ) -> Sequence[Array]:
        """For all but plain CuPy arrays and ready tensors on one GPU."""
        names = [operand.name for operand in self.operands]
        given = {n: array for n, array in zip(names, arrays, strict=True) if array is not None}
        device = placement.common_device(given)

        def run(views: Mapping[str, Array]) -> Sequence[Array]:
            return self.run([views.get(name) for name in names], options, None, scalars, device)

        if device is None:
            results = self._run_on_host(arrays, self.parse(*options), stream, scalars)
        else:
            results = placement.with_views(given, device, stream, run, names[self.first_output :])
        pairs = itertools.zip_longest(results, arrays[self.first_output :])
        return [new if out is None else out for new, out in pairs]

    def _run_on_host(
        self, arrays: list[Array], options: dict[str, Any], stream: Any, scalars: Sequence[Any]
    ) -> Sequence[Array]:
        """The reference or the emulator, behind the same checks as on a GPU."""
        layouts = [None if array is None else placed_layout(array) for array in arrays]
        completed = self.complete(layouts, options)
        overlaps = Overlaps.of(self.operands, self.first_output, layouts)
        overlaps.refuse(list(map(address_of, arrays)))
        if stream is not None:
            raise wrong_type("stream", "None with NumPy arrays", repr(stream))
        outs = arrays[self.first_output :]
        for operand, out in zip(self.operands[self.first_output :], outs, strict=True):
            if out is not None and not out.flags.writeable:
                raise wrong_value(operand.name, "a writable array", "a read-only one")
        if emulation := emulator.CURRENT.get():
            return self._emulate(emulation, arrays, completed, options, scalars)
        assert self._reference
        others = options | dict(zip(self.scalars, scalars, strict=True))
        results = self._reference(self._named(arrays, others))
        results = results if isinstance(results, tuple | list) else [results]
        for out, result in zip(outs, results, strict=False):  # any others were updated in place
            if out is not None:
                out[...] = result
        return results

    def _emulate(
        self,
        emulation: emulator.Emulation,
        arrays: list[Array],
        layouts: Layouts,
        options: dict[str, Any],
        scalars: Sequence[Any],
    ) -> Sequence[Array]:
        steps, scratch = self.launches(emulated.target_of(emulation), layouts, options)
        arrays = [
            emulation.allocate(layout.shape, layout.dtype) if array is None and layout else array
            for array, layout in zip(arrays, layouts, strict=True)
        ]
        operands = [
            Memory(operand.name, array, writable=slot >= self.first_output)
            for slot, (operand, array) in enumerate(zip(self.operands, arrays, strict=True))
        ]
        encoded = list(map(operator.call, self._encoders, scalars))
        if not emulation.dry:
            emulated.run(emulation, steps, operands, scratch, encoded)
        return arrays[self.first_output :]


def _enqueue_with_scratch(
    call: Call, addresses: list[int], stream: Any, scalars: Sequence[bytes]
) -> None:
    def enqueue(scratch: list[int]) -> None:
        call.enqueue(addresses + scratch, stream.ptr, scalars)

    restride.with_scratch(call.scratch, stream, enqueue)


def _with_field(whole: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    return whole._replace(**{path[0]: _with_field(getattr(whole, path[0]), path[1:], value)})


def _by_name(function: Callable[..., Any]) -> Callable[[dict[str, Any]], Any]:
    """Calls `function` with the values that it has parameters for: all, if it has `**`."""
    parameters = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return lambda values: function(**values)
    return lambda values: function(**{name: values[name] for name in parameters})
