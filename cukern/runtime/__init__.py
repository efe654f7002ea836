"""From arrays to a launch: typed kernels, layouts, streams, and the promises of every op."""
