"""cukern beside its peers, on the GPU. See docs/performance.md."""
