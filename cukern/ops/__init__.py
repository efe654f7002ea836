"""A module or a folder for each op: its own checks, and its choice of launch."""

# No op imports these kernels, but a bundle of cukern's must have them too.
from cukern.ops import probes as probes
