"""One module an op: its own checks, and its choice of launch."""

from cukern.ops import copy as copy  # declares its kernel, so that a bundle of cukern's has it too
