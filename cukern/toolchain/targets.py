"""Which architectures a build is for."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence

from cukern.errors import BuildError, wrong_value
from cukern.toolchain.architectures import Arch, ArchList, capability, parse, parse_list
from cukern.toolchain.compiler import Compiler

# A cubin also runs on the later GPUs of its major version, so these cover sm_86, sm_89 and others.
DEFAULT = (75, 80, 90, 100, 120)


class Targets:
    """The architectures of one build, each checked against its compiler."""

    def __init__(self, compiler: Compiler, arch: ArchList | None, ptx: ArchList | None) -> None:
        self._compiler = compiler
        self.notes: list[str] = []
        archs = self._asked("arch", arch, "CUKERN_CUDA_ARCHES", "CUDA_COMPUTE_CAP")
        if archs is None:
            archs = self._for_present_gpus() or [Arch(n) for n in DEFAULT if n in compiler.archs]
        fallback = self._asked("ptx", ptx, "CUKERN_PTX_ARCH")
        self._wants_ptx = fallback != []
        if fallback is None:
            archs = with_fallback(archs)
        self.common = sorted({*archs, *(each.as_ptx() for each in fallback or ())})
        if not self.common:
            raise wrong_value("arch", "at least one architecture, here or in ptx", "none")

    def instead(self, name: str, override: ArchList) -> list[Arch]:
        """For a file with architectures of its own. The common PTX may be too old for it."""
        archs = self._checked(name, override)
        if not archs:
            raise wrong_value(name, "at least one architecture", "none")
        return sorted(with_fallback(archs) if self._wants_ptx else archs)

    def _asked(self, name: str, given: ArchList | None, *variables: str) -> list[Arch] | None:
        if given is not None:
            return self._checked(name, given)
        variable = next((each for each in variables if os.environ.get(each, "").strip()), None)
        return None if variable is None else self._checked(variable, os.environ[variable])

    def _checked(self, name: str, given: ArchList) -> list[Arch]:
        archs = parse_list(name, given)
        for arch in archs:
            if arch.number not in self._compiler.archs:
                known = ", ".join(map(str, sorted(self._compiler.archs)))
                expected = f"an architecture that {self._compiler.version} supports ({known})"
                raise wrong_value(
                    name, expected, f"{arch}. A newer GPU runs the PTX of an older one"
                )
        return archs

    def _for_present_gpus(self) -> list[Arch]:
        archs, gpus = [], present_gpus()
        for gpu in gpus:
            arch = nearest(gpu, self._compiler.archs)
            if arch != Arch(gpu):
                unknown = f"{self._compiler.version} does not know this {capability(gpu)} GPU"
                self.notes.append(f"{unknown}: building {arch or 'nothing'} for it")
            archs += [arch] if arch else []
        if gpus and not archs:
            raise BuildError(f"{self.notes[0]}. Name the architectures, or use an older CUDA")
        return archs


def with_fallback(archs: Sequence[Arch]) -> list[Arch]:
    """`archs`, with the PTX of the oldest unless they have PTX that old already.

    Nothing older is safe to assume: a kernel may compile there to an empty `#if`.
    """
    if not archs:
        return []
    oldest = min(archs, key=lambda arch: (arch.suffix != "", arch.number))
    return list(dict.fromkeys([*archs, oldest.as_ptx()]))


def nearest(gpu: int, supported: Collection[int]) -> Arch | None:
    """The best code for a GPU from a compiler that may be older than it."""
    number = max((each for each in supported if each <= gpu), default=None)
    return None if number is None else Arch(number, ptx=number // 10 != gpu // 10)


def present_gpus() -> list[int]:
    """Their compute capabilities. Asking the driver would start CUDA in the building process."""
    command = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    found = re.findall(r"^\s*(\d+\.\d)\s*$", listed.decode(errors="replace"), re.MULTILINE)
    return sorted({parse("nvidia-smi", each).number for each in found})
