"""One module an op: its own checks, and its choice of launch."""

# These declare their kernels, so that a bundle of cukern's has them too.
from cukern.ops import copy as copy
from cukern.ops import probes as probes
