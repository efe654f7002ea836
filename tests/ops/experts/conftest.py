"""As QuantizedLinear's tests do, these put layers through each of the two tiled kernels."""

from tests.ops.quantized_linear.conftest import kernel, new_layers_take_that_kernel, xp

__all__ = ["kernel", "new_layers_take_that_kernel", "xp"]
