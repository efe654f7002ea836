"""Compiling, checking and timing every choice, with a cache on disk."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from filelock import FileLock

from cukern.devices import gpu_name
from cukern.errors import CACHE_CURE, CompileError, TuningError, import_extra
from cukern.runtime import loader
from cukern.runtime.declaration import Declaration, Launch, Variant
from cukern.runtime.kernel import OBSERVER
from cukern.runtime.op import Op, Runner
from cukern.runtime.operands import placed_layout
from cukern.testing import gpu, snippet
from cukern.testing.case import Arguments, Case
from cukern.testing.compare import Ulps
from cukern.testing.judge import Judge
from cukern.testing.samples import Recipe
from cukern.testing.timing import Bench
from cukern.testing.tuning import report
from cukern.testing.tuning.results import Choice, Result, Sizes, Trial, label
from cukern.toolchain.files import cache_folder, fingerprint
from cukern.toolchain.jobs import progress_bar
from cukern.toolchain.store import Store
from cukern.values import Array

SizesOf = Callable[[Arguments], Sizes]


class Sweep:
    def __init__(
        self,
        function: Callable[..., Any],
        choices: Mapping[str, Choice],
        reference: Callable[..., Any],
        ulps: Ulps,
        atol: Any,
        progress: bool | None,
    ) -> None:
        self._function, self._choices, self._progress = function, choices, progress
        self._judge = functools.partial(Judge, reference=reference, ulps=ulps, atol=atol)
        self._texts = [_text_of(each) for each in (function, reference, ulps, atol)]
        self._written: dict[str, Recipe] = {}
        """The samples' outputs, and their arrays that are updated in place."""

    def run(self, samples: Iterable[Arguments], sizes_of: SizesOf) -> list[Result]:
        cuda = import_extra("cupy").cuda
        _refuse_capture(cuda.get_current_stream())
        gpu.synchronize()  # a sample's arrays may come from any stream
        store = Store(cache_folder() / "cukern-tuning")
        try:
            store.folder.mkdir(parents=True, exist_ok=True)
            # Two tunings on one GPU would spoil each other's times. The second finds the results.
            with FileLock(store.folder / f"{fingerprint(cuda.Device().pci_bus_id)[:16]}.lock"):
                found = [self._run_one(each, sizes_of, store) for each in samples]
        except OSError as error:
            raise TuningError(f"tuning cannot be cached: {error}. {CACHE_CURE}") from error
        if skipped := report.problems(found):
            warnings.warn(f"tuning skipped some choices:\n{skipped}", stacklevel=3)
        return found

    def run_like(self, given: Arguments, sizes_of: SizesOf) -> list[Result]:
        """For a call's own arguments. A case copies its inputs, and makes the other arrays anew."""
        sample = {name: each for name, each in given.items() if name != "stream"}
        for name, recipe in self._written.items():
            if (array := sample.get(name)) is not None:
                sample[name] = dataclasses.replace(recipe, shape=array.shape, dtype=array.dtype)
        _refuse_capture(given.get("stream"))
        return self.run([sample], sizes_of)

    def _run_one(self, sample: Arguments, sizes_of: SizesOf, store: Store) -> Result:
        case = Case(self._function, sample)
        self._written |= {name: sample[name] for name in case.written}
        bench = Bench(case, self._judge(case))
        sizes = sizes_of(bench.first.arguments)
        result = Result(sizes, self._try_all(bench, label(sizes), store))
        if all(each.problem for each in result.trials.values()):
            problems = report.problems([result], whole=True)
            cure = (
                "\nIf the function writes an argument, a sample must give a testing.Output for it"
            )
            raise TuningError(f"no choice works:\n{problems}{cure * (not case.written)}")
        return result

    def _try_all(self, bench: Bench, title: str, store: Store) -> dict[str, Trial]:
        arguments = {name: _outline(each) for name, each in bench.case.arguments.items()}
        shared = gpu_name(), self._texts, arguments
        dry = {name: _dry_run(bench, choice) for name, choice in self._choices.items()}
        keys = {name: fingerprint(shared, name, each.identity) for name, each in dry.items()}
        cached = {name: Trial(*found[1]) for name, key in keys.items() if (found := store.get(key))}
        new, trials = [name for name in keys if name not in cached], dict(cached)
        refusals = self._compile({variant for name in new for variant in dry[name].variants})

        shown = self._progress if new else False
        with progress_bar(len(new), f"timing {title}".strip(), "choice", shown) as bar:
            for name in new:
                if refused := [refusals[each] for each in dry[name].variants if each in refusals]:
                    trials[name] = Trial(problem=refused[0])
                else:
                    trials[name] = _attempt(bench.time, self._choices[name])
                if gpu.is_lost():
                    cure = "This process can no longer use the GPU"
                    if dry[name].variants:
                        store.put(keys[name], b"", trials[name])
                        cure += ". The next one will skip that choice"
                    raise TuningError(f"{name} crashed: {trials[name].problem}. {cure}")
                if not trials[name].problem:
                    store.put(keys[name], b"", trials[name])
                bar.update()

        self._check_cached_winner(bench, trials, cached)
        # A failure is kept only if a change in its kernels would change its key; and if another
        # choice has passed, so that the reference is not to blame.
        if not all(each.problem for each in trials.values()):
            for name in new:
                if dry[name].variants and trials[name].problem:
                    store.put(keys[name], b"", trials[name])
        return {name: trials[name] for name in self._choices}

    def _check_cached_winner(
        self, bench: Bench, trials: dict[str, Trial], cached: Container[str]
    ) -> None:
        """No key can cover all that the function depends on."""
        for name in sorted(trials, key=lambda name: trials[name].microseconds):
            if name not in cached or trials[name].problem:
                return
            if not (again := _attempt(bench.run, self._choices[name])).problem:
                return
            trials[name] = again

    def _compile(self, variants: set[Variant]) -> dict[Variant, str]:
        """Gives the compiler's message for each variant that fails."""
        if not variants:
            return {}
        device, refusals = import_extra("cupy").cuda.runtime.getDevice(), {}
        with progress_bar(len(variants), "compiling", "variant", self._progress) as bar:
            for variant, loaded in loader.load_all(variants, device):
                if isinstance(error := loaded.exception(), CompileError):
                    refusals[variant] = str(error)
                bar.update()
        return refusals


class _Recorder(Runner):
    """Plans a `Kernel`'s calls, and launches none."""

    def __init__(self) -> None:
        self.variants: list[Variant] = []
        self.identity: list[object] = []
        """All that decides what the launches do, besides their arrays."""

    def run(
        self, op: Op, arrays: list[Array], options: tuple[Any, ...], scalars: Sequence[bytes]
    ) -> Sequence[Array]:
        layouts = [None if each is None else placed_layout(each) for each in arrays]
        plan = op.plan(import_extra("cupy").cuda.runtime.getDevice(), layouts, op.parse(*options))
        for launch in (each for each in plan.steps if isinstance(each, Launch)):
            variant, kernel = launch.variant, launch.variant.kernel
            shape = launch.grid, launch.block, launch.cluster, launch.shared_bytes, kernel.overlaps
            self.variants.append(variant)
            self.identity += kernel.snapshot.cache_key(), variant.instance, shape
            self.identity += launch.arguments, scalars
        return arrays[op.first_output :]


def _refuse_capture(stream: Any) -> None:
    if hasattr(stream, "is_capturing") and stream.is_capturing():
        raise TuningError("tuning cannot be captured in a graph. Make one such call beforehand")


def _dry_run(bench: Bench, choice: Choice) -> _Recorder:
    """If it fails, the real one will say why."""
    recorder, context = _Recorder(), contextvars.copy_context()
    context.run(OBSERVER.set, lambda kernel, stream: recorder)
    with contextlib.suppress(Exception):
        context.run(gpu.on_own_stream, functools.partial(bench.first, **choice))
    return recorder


def _attempt(work: Callable[[Choice], Any], choice: Choice) -> Trial:
    sources, context = set[str](), contextvars.copy_context()

    def observe(kernel: Declaration, stream: Any) -> Any:
        sources.add(kernel.snapshot.digest)
        return stream

    context.run(OBSERVER.set, observe)
    try:
        return Trial(context.run(work, choice), sorted(sources))
    except MemoryError:  # it says nothing of the choice
        raise
    except Exception as error:
        return Trial(problem=str(error) or repr(error))


def _outline(argument: Any) -> object:
    """Without an array's values."""
    if isinstance(argument, Recipe) or not hasattr(argument, "shape") or not argument.shape:
        return snippet.spell(argument)
    return argument.shape, argument.dtype, getattr(argument, "format", None)


def _text_of(value: Any) -> str:
    """A function's source, where Python has it."""
    if not callable(value):
        return snippet.spell(value)
    try:
        return inspect.getsource(value)
    except (OSError, TypeError):
        return getattr(value, "__qualname__", type(value).__qualname__)
