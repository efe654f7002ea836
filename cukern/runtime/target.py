"""What a plan may know about its GPU, and about the code that will run there."""

from typing import NamedTuple

AMPERE, HOPPER = 80, 90
LIMITS = {
    # compute capability: a multiprocessor's threads; the KB of shared memory in it, and in a block
    75: (1024, 64, 64),
    80: (2048, 164, 163),
    86: (1536, 100, 99),
    89: (1536, 100, 99),
    90: (2048, 228, 227),
    100: (2048, 228, 227),
    120: (1536, 100, 99),
}
"""For planning as a GPU that is not at hand. The driver gives those of one that is."""


class Rates(NamedTuple):
    """Of one multiprocessor, in one clock. Products are of 16-bit values, summed in float32."""

    mma_flops: float
    """By mma.sync."""
    peak_flops: float
    """By the GPU's newest instructions, which cuBLAS has."""
    memory_bytes: float


_RATES = {  # by compute capability
    75: Rates(1024, 1024, 5.0),  # T4
    80: Rates(2048, 2048, 13),  # A100
    86: Rates(512, 512, 6.7),  # RTX 3090
    89: Rates(512, 512, 3.1),  # RTX 4090
    90: Rates(2730, 4096, 13),  # H100
    100: Rates(2730, 8192, 28),  # B200, taking its mma.sync for Hopper's
    120: Rates(512, 512, 4.4),  # RTX 5090
}
"""From the data sheets, for weighing one plan against another."""


class Target(NamedTuple):
    arch: int
    """The compute capability that the code was built for, which may be older than the GPU's."""
    has_wgmma: bool
    """Whether the code was built for sm_90a."""
    processors: int
    """The GPU's multiprocessors."""
    processor_threads: int
    processor_shared_bytes: int
    block_shared_bytes: int
    """Static and dynamic together."""
    gpu: int
    """The GPU's own compute capability."""
    emulated: bool = False

    @classmethod
    def typical(cls, arch: int, processors: int) -> "Target":
        """A GPU of that compute capability, running its own code."""
        threads, shared, block_shared = LIMITS[arch]
        limits = (threads, 1024 * shared, 1024 * block_shared)
        return cls(arch, arch == HOPPER, processors, *limits, gpu=arch)

    @property
    def has_mma(self) -> bool:
        return self.arch >= AMPERE

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= HOPPER

    @property
    def rates(self) -> Rates:
        """Those of the GPU, or of the last one before it that is known."""
        return _RATES[max((gpu for gpu in _RATES if gpu <= self.gpu), default=min(_RATES))]

    @property
    def cluster_blocks(self) -> int:
        """The largest portable cluster. Code from before Hopper has none, on any GPU."""
        return 8 if self.arch >= HOPPER else 1

    def usable_processors(self, cluster: int) -> int:
        """A cluster lies within one group of multiprocessors, so large ones leave some out."""
        if cluster <= 2:
            return self.processors
        return max(int(0.9 * self.processors) // cluster, 1) * cluster
