"""From a declared kernel to code on a GPU: out of a bundle, or else by compiling it."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from typing import Any

from cukern.devices import with_room
from cukern.errors import CACHE_CURE, BundleError, CompileError, DeviceError, import_extra
from cukern.runtime.declaration import Declaration, Variant
from cukern.runtime.target import HOPPER, LIMITS, Target
from cukern.toolchain import architectures, nvrtc
from cukern.toolchain.architectures import Arch, by_preference, capability
from cukern.toolchain.bundle import Bundle, Loaded
from cukern.toolchain.compiler import failure
from cukern.toolchain.files import as_file
from cukern.toolchain.source import BUILT_IN, Source
from cukern.toolchain.targets import nearest, with_fallback

AS_GPU = "CUKERN_AS_GPU"
"""The variable that makes a process compile and plan as an older GPU, on the one at hand."""
OLDER_GPUS = {f"sm_{number}": number for number in LIMITS if number < HOPPER}
LINE_INFO = "CUKERN_LINE_INFO"
"""The variable that makes a process compile with -lineinfo, for a sanitizer or a profiler."""


@functools.cache
def target_of(kernel: Declaration, device: int) -> Target:
    """`device` must be current, here and in `load`."""
    if loaded := _from_bundle(kernel, device):
        arch = architectures.parse("arch", loaded.artifact.arch)
    else:
        arch = arch_to_compile(kernel.source, gpu_of(device))
    attributes = import_extra("cupy").cuda.Device(device).attributes
    processors = attributes["MultiProcessorCount"]
    wgmma = (arch.number, arch.suffix) == (HOPPER, "a")
    if older := _older_gpu():
        return Target.typical(older, processors)._replace(arch=arch.number, has_wgmma=wgmma)
    names = ("ThreadsPerMultiProcessor", "SharedMemoryPerMultiprocessor")
    threads, shared = (attributes[f"Max{name}"] for name in names)
    block_shared = attributes["MaxSharedMemoryPerBlockOptin"]
    return Target(arch.number, wgmma, processors, threads, shared, block_shared, gpu_of(device))


@functools.cache
def load(variant: Variant, device: int) -> Any:
    """The `cupy.RawKernel`. It stays loaded, since a captured graph may launch it at any time."""
    if loaded := _from_bundle(variant.kernel, device):
        symbol = loaded.artifact.symbols[variant.instance.expression]
        return loaded.module.get_function(symbol.lowered)
    return _compile(variant, gpu_of(device))


def load_all(variants: Iterable[Variant], device: int) -> Iterator[tuple[Variant, Future[Any]]]:
    """Loads them on several threads, and gives each as it ends. NVRTC runs without the GIL."""

    def load_one(variant: Variant) -> Any:
        enter(device)
        return with_room(functools.partial(load, variant, device))

    pool = ThreadPoolExecutor()
    try:
        futures = {pool.submit(load_one, each): each for each in variants}
        yield from ((futures[each], each) for each in as_completed(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def enter(device: int) -> None:
    """Makes `device` current in this thread. A new thread has no context until then."""
    import_extra("cupy").cuda.runtime.setDevice(device)


def gpu_of(device: int | None) -> int:
    """The compute capability of a device, by default the current one."""
    return int(import_extra("cupy").cuda.Device(device).compute_capability)


def find_in_bundle(kernel: Declaration, any_types: bool = False) -> tuple[Bundle, str] | None:
    """The bundle that the kernel must come from, if there is one, and its file's name there."""
    own = kernel in BUILT_IN
    given = _own_bundle() if own else kernel.bundle
    if given is None:
        return None
    try:
        bundle = given if isinstance(given, Bundle) else Bundle(given)
        return bundle, bundle.name_of(kernel.snapshot, any_types)
    except BundleError as error:
        if own:
            cure = "Make one for this cukern with cukern build --out DIR, or unset CUKERN_BUNDLE"
            raise BundleError(f"CUKERN_BUNDLE is {error}. {cure}") from error
        raise BundleError(f"{error}. Pass the Kernel itself to cukern.build") from error


def arch_to_compile(source: Source, gpu: int) -> Arch:
    """The GPU's own architecture, unless the GPU is newer than the compiler."""
    arch = nearest(gpu, _compiler_archs())
    if older := _older_gpu():
        arch, gpu = Arch(older, ptx=True), older
    if arch is None:
        cure = "Use an older CUDA: pip install '.[cuda12]'"
        raise DeviceError(f"NVRTC no longer supports compute capability {capability(gpu)}. {cure}")
    if not source.archs:
        return source.best_for(arch)
    suited = [each for each in with_fallback(source.archs) if not each.obstacle(gpu)]
    if not suited:
        archs = ", ".join(map(str, source.archs))
        raise DeviceError(f"{source} is declared for {archs}, and this GPU is {capability(gpu)}")
    return Arch(arch.number, by_preference(suited)[0].suffix, arch.ptx)


@functools.cache
def _older_gpu() -> int | None:
    if (name := os.environ.get(AS_GPU, "")) not in ("", *OLDER_GPUS):
        raise DeviceError(f"{AS_GPU} is {name!r}. Set it to {' or '.join(OLDER_GPUS)}, or unset it")
    return OLDER_GPUS.get(name)


@functools.cache
def _own_bundle() -> str | None:
    """Read once, so that all of a process's ops have code from one place."""
    path = os.environ.get("CUKERN_BUNDLE")
    return os.path.abspath(os.path.expanduser(path)) if path else None


@functools.cache
def _from_bundle(kernel: Declaration, device: int) -> Loaded | None:
    if not (found := find_in_bundle(kernel)):
        return None
    loaded = found[0].load(found[1])
    find_in_bundle(kernel)  # a build from other sources may have replaced it meanwhile
    return loaded


@functools.cache
def _compiler_archs() -> list[int]:
    """From CuPy's binding, which has NVRTC loaded anyway; the other takes a while to import."""
    cuda = import_extra("cupy").cuda
    try:
        return list(cuda.nvrtc.getSupportedArchs())
    except (OSError, RuntimeError) as error:
        raise nvrtc.did_not_load(error, ", or set CUKERN_BUNDLE") from error


def _compile(variant: Variant, gpu: int) -> Any:
    """Compile the variant, or take it from CuPy's disk cache."""
    cupy, program = import_extra("cupy"), variant.program()
    arch, (expression,) = arch_to_compile(variant.kernel.source, gpu), program.name_expressions
    if os.environ.get(LINE_INFO):
        program = dataclasses.replace(program, options=(*program.options, "-lineinfo"))
    if arch.number != gpu:  # CuPy would ask for an architecture that NVRTC does not know
        compiled = nvrtc.compile_program(program, arch)
        path = as_file(compiled.code_for(arch), arch.kind)
        return cupy.RawModule(path=str(path)).get_function(compiled.symbols[expression].lowered)
    options = (*program.options, f"-arch={arch}") if arch.suffix else program.options
    if variant.kernel not in BUILT_IN:  # cukern's own need no crt/ headers, so skip the search
        options += tuple(f"-I{folder}" for folder in nvrtc.crt_headers())
    module = cupy.RawModule(code=program.code, options=options, name_expressions=[expression])
    try:
        return module.get_function(expression)
    except cupy.cuda.compiler.CompileException as error:
        raise failure(str(variant), str(error), nvrtc=True) from None
    except UnicodeDecodeError:  # CuPy cannot show a message that quotes a line in another encoding
        nvrtc.compile_program(program, arch)
        raise
    except OSError as error:
        raise CompileError(f"{variant} could not be cached: {error}. {CACHE_CURE}") from error
