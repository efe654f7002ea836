"""The kernels that cukern.testing runs before the one under test. They are no ops."""

from cukern.runtime.declaration import built_in

STALL = built_in("probes.cu", "stall", {"cycles": "i64"})
POISON_SHARED = built_in(
    "probes.cu", "poison_shared", {"word": "u32", "words": "u32", "cycles": "i64"}
)
