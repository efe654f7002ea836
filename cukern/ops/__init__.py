"""One module an op: its own checks, and its choice of launch."""
