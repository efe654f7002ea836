"""The kernels of cukern.testing: its yardstick, and those that it runs before one under test."""

from cukern.runtime.declaration import built_in

COPY = built_in("copy.cu", "copy", "const float* source; float* target; i64 size", overlaps=False)
STALL = built_in("probes.cu", "stall", "i64 cycles", overlaps=False)
POISON = built_in("probes.cu", "poison_shared", "u32 word, words; i64 cycles", overlaps=False)
