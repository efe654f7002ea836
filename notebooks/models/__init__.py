"""Models on cukern and CuPy, with no PyTorch. They are examples to copy, not API."""
