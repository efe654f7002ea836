"""A kernel's parameter types, as NVRTC spells them."""

import contextlib
import re
from collections.abc import Sequence

from cukern.toolchain import nvrtc
from cukern.toolchain.architectures import Arch
from cukern.toolchain.files import cache_folder, fingerprint
from cukern.toolchain.source import Snapshot, declaration_marker, type_includes
from cukern.toolchain.store import Store

_USUAL_ARCH = Arch(90)
# __PRETTY_FUNCTION__ lists a template's arguments, with typedefs resolved. decltype instantiates
# no kernel's body, so this is quick, and a variant that does not compile still has its types.
_SPELL = """template <int N, class F>
__device__ const char* cukern_spell() { return __PRETTY_FUNCTION__; }"""
_SPELLED = re.compile(rb"cukern_spell\(\) \[with \D*(\d+)[^=]*= void \(\*\)\(([^\0]*)\)")
_NEEDLESS = re.compile(  # all but the last are namespaces that the compiler or a release names
    r"<unnamed>::|(?<=std::)__\w+::|(?<=thrust::)\w+::(?=complex)|\bsigned (?!char)"
)


def signatures(snapshot: Snapshot, expressions: Sequence[str]) -> list[str]:
    """For each instance, such as "fill<float>", its types with commas between them."""
    spelled = [_NEEDLESS.sub("", each) for each in _cached(snapshot, expressions)]
    if "complex" in snapshot.headers.names:  # only NVRTC's std::complex is libcu++'s
        return [each.replace("cuda::std::complex", "std::complex") for each in spelled]
    return spelled


def _cached(snapshot: Snapshot, expressions: Sequence[str]) -> list[str]:
    store = Store(cache_folder() / "cukern-signatures")
    key = fingerprint(snapshot.cache_key(), snapshot.source.archs, expressions)
    if found := store.get(key):
        return list(found[1])
    spelled = _ask_the_compiler(snapshot, expressions)
    if snapshot.source.read().digest == snapshot.digest:  # or a header was edited meanwhile
        with contextlib.suppress(OSError):  # a build needs no cache that can be written
            store.put(key, b"", spelled)
    return spelled


def _ask_the_compiler(snapshot: Snapshot, expressions: Sequence[str]) -> list[str]:
    lines = [*type_includes(expressions), _SPELL]
    lines.append("__global__ void cukern_signatures(const char** spelled) {")
    for n, each in enumerate(expressions):
        lines += [
            declaration_marker(each),
            f"spelled[{n}] = cukern_spell<{n}, decltype(&{each})>();",
        ]
    program = snapshot.program([], "\n".join([*lines, "}\n"]))
    cubin = nvrtc.compile_program(program, max(snapshot.source.archs, default=_USUAL_ARCH)).cubin
    found = {int(n): types.decode() for n, types in _SPELLED.findall(cubin)}
    return [found[n] for n in range(len(expressions))]
